// An instruction whose lanes are independent is a lambda. Its signature gives the operands.
#pragma once

#include <immintrin.h>

#include <cmath>
#include <tuple>

#include "machine/warp.h"
#include "ptx/decoder.h"

namespace emulator {

// How a register holds a T.
template <class T>
using Slot = std::conditional_t<std::is_floating_point_v<T>, T,
                                std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>>;

// All lanes are computed, which vectorises, so the lambda must be harmless on any bits.
template <class F, class Result, class... Args, size_t... N>
Handler handler_of(Result (F::*)(Args...) const, std::index_sequence<N...>) {
  return [](Warp& w, const Instruction& i, Mask mask) {
    Slot<Result> results[32];
    [&](const Slot<Args>*... args) {
      for (int lane = 0; lane < 32; ++lane) results[lane] = F{}(Args(args[lane])...);
    }(w.lanes<Slot<Args>>(i.operands[N + 1])...);
    w.write(i.operands[0], results, mask);
  };
}

template <class F, class Result, class... Args>
void bind(Decoder& d, Result (F::*method)(Args...) const) {
  d.out(sizeof(Slot<Result>));
  (d.in(sizeof(Slot<Args>)), ...);
  d.instruction.run = handler_of(method, std::index_sequence_for<Args...>{});
}

template <class F>
void lanewise(Decoder& d, F) {
  emulator::bind(d, &F::operator());
}

// Calls `f` with a value of the C++ type, of at least `Least` bytes.
template <int Least = 2, class F>
void with_integer(Decoder& d, Type type, F f) {
  if (type.kind > Type::Signed || type.bytes < Least) d.refuse();
  const bool is_signed = type.kind == Type::Signed;
  if (type.bytes == 8) return is_signed ? f(int64_t{}) : f(uint64_t{});
  if (type.bytes == 4) return is_signed ? f(int32_t{}) : f(uint32_t{});
  if constexpr (Least <= 2) {
    if (type.bytes == 2) return is_signed ? f(int16_t{}) : f(uint16_t{});
  }
  if constexpr (Least == 1) is_signed ? f(int8_t{}) : f(uint8_t{});
}

template <class F>
void with_float(Decoder& d, Type type, F f) {
  if (type.kind != Type::Float) d.refuse();
  type.bytes == 8 ? f(double{}) : f(float{});
}

// Wraps the instruction so that it rounds as `rounding` says (nearest, down, up, to zero), and
// obeys .ftz and .sat.
void set_rounding(Decoder& d, int rounding);

// False, with nothing taken, unless the sum takes or leaves a carry.
bool decode_carry(Decoder& d);

struct Half {
  static float widen(uint16_t bits) { return _cvtsh_ss(bits); }
  static uint16_t narrow(float x) {
    return x != x ? 0x7fff : _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT);
  }
};

struct Bfloat {
  static float widen(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static uint16_t narrow(float x) {
    const auto bits = std::bit_cast<uint32_t>(x);
    return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

struct E4m3 {
  static float widen(uint8_t bits) {
    if ((bits & 127) == 127) return NAN;
    const int exponent = bits >> 3 & 15, mantissa = bits & 7;
    const float size = exponent ? std::ldexp(8.0f + mantissa, exponent - 10) : mantissa / 512.0f;
    return bits & 128 ? -size : size;
  }

  // It saturates, and a tie goes to the even code.
  static uint8_t narrow(float x) {
    if (x != x) return 127;
    const float size = std::min(std::abs(x), 448.0f);
    const int exponent = std::ilogb(std::max(size, 0x1p-6f));
    const int steps = std::lrint(std::ldexp(size, 3 - exponent));
    return (exponent + 6) * 8 + steps + (std::signbit(x) ? 128 : 0);
  }
};

template <class F>
void with_half(Decoder& d, Type type, F f) {
  if (type.kind < Type::Half) d.refuse();
  type.kind == Type::Half ? f(Half{}) : f(Bfloat{});
}

// Rounds to odd, so that a further rounding to 16 bits is that of `x` itself.
inline float sticky(double x) {
  const float near = x;
  if (near == x || x != x) return near;
  return std::bit_cast<float>((std::bit_cast<uint32_t>(near) - (std::abs(near) > std::abs(x))) | 1);
}

}  // namespace emulator
