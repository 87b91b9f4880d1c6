// Rounds activations to 16-bit integers, for a product with weights of integer codes.
//
// Each run is rounded to multiples of its `step`: the least power of two, from 2^-126 on, of
// which its largest magnitude is less than 127 * 256. So both bytes of an integer can be signed.
// The step of a run that holds an infinity or a NaN is NaN. It then has the signs of its infinities
// and otherwise zeros, and its sum is NaN if it holds one.
//
// Op has:
//   bits, size            of the weights' codes, and of a run
//   batches, rows, depth  the sizes; depth is a multiple of 64
//   a(batch, m)           a contiguous row
//   rounded()             where the runs go, row after row
#pragma once

#include "dot.hpp"

namespace fl {

template <int Size>
struct RoundedRun {
  int32_t words[Size / 2];  // as dot.hpp arranges them
  float step;
  float sum;  // of the integers, which the weights' offsets are multiplied by
};

namespace detail {

template <class Combine>
FL_INLINE int32_t combined(Vector<int32_t, 8> x, Combine combine) {
  x = combine(x, __builtin_shufflevector(x, x, 4, 5, 6, 7, 0, 1, 2, 3));
  x = combine(x, __builtin_shufflevector(x, x, 2, 3, 0, 1, 6, 7, 4, 5));
  return combine(x, __builtin_shufflevector(x, x, 1, 0, 3, 2, 5, 4, 7, 6))[0];
}

template <class Dot, int Bits, int Size>
FL_INLINE void put_eight(RoundedRun<Size>* to, int v, Vector<int32_t, 8> integers) {
  char* const bytes = reinterpret_cast<char*>(to->words);
  const auto own = Dot::template arrange<Bits>(__builtin_convertvector(integers, EightShorts));
  if constexpr (Dot::in_bytes) {
    using Bytes = Vector<int8_t, 8>;
    write_vector<int8_t, 8>(bytes + 8 * v, __builtin_convertvector((own + 128) >> 8, Bytes));
    write_vector<int8_t, 8>(bytes + Size + 8 * v, __builtin_convertvector(own, Bytes));
  } else {
    write_vector<int16_t, 8>(bytes + 16 * v, own);
  }
}

template <class Dot, int Bits, int Size, class T>
__attribute__((noinline)) void round_row(const T* from, int64_t runs, RoundedRun<Size>* to) {
  using Eight = Vector<int32_t, 8>;
  constexpr int vectors = Size / 8;
  constexpr int32_t infinite = 0x7f800000, one = 127 << 23;
  constexpr float rounder = 0x1.8p23f;  // A sum with it has an integer in its last bits.
  const auto greater = [](Eight a, Eight b) { return a > b ? a : b; };

  for (const T* end = from + runs * Size; from != end; from += Size, ++to) {
    Vector<float, 8> x[vectors];
    Eight sizes{}, sum{};
    FL_UNROLL for (int v = 0; v < vectors; ++v) {
      x[v] = to_vector(load_lanes<8>(from + 8 * v));
      sizes = greater(sizes, reinterpret_cast<Eight>(x[v]) & 0x7fffffff);
    }
    const int32_t largest = combined(sizes, greater);
    if (__builtin_expect(largest >= infinite, false)) {
      FL_UNROLL for (int v = 0; v < vectors; ++v) {  // A comparison gives -1.
        put_eight<Dot, Bits>(to, v, (x[v] == -__builtin_inff()) - (x[v] == __builtin_inff()));
      }
      to->step = __builtin_nanf("");
      to->sum = largest > infinite ? to->step : 0;
      continue;
    }
    // From 127/64 of a power of two on, the addition carries into the exponent.
    const int32_t exponent = ((largest + (1 << 17)) >> 23) - 14;
    const int32_t step = (exponent < 1 ? 1 : exponent) << 23;
    FL_UNROLL for (int v = 0; v < vectors; ++v) {
      const auto shifted = x[v] * from_bits(one - step + one) + rounder;
      const Eight integers = reinterpret_cast<Eight>(shifted) << 16 >> 16;
      put_eight<Dot, Bits>(to, v, integers);
      sum += integers;
    }
    to->step = from_bits(step);
    to->sum = static_cast<float>(combined(sum, [](Eight a, Eight b) { return a + b; }));
  }
}

}  // namespace detail

// A task is `Rows` rows.
template <class Op, int Rows>
FL_INLINE void round_rows(const Op& op, int64_t begin, int64_t end, void* /*scratch*/) {
  const int64_t runs = op.depth() / Op::size;
  for (int64_t row = begin * Rows; row < least(end * Rows, op.batches() * op.rows()); ++row) {
    const auto* from = op.a(row / op.rows(), row % op.rows());
    auto* const to = reinterpret_cast<RoundedRun<Op::size>*>(op.rounded()) + row * runs;
    if (FastDot::in_bytes && uses_fast_dot) {
      detail::round_row<FastDot, Op::bits>(from, runs, to);
    } else {
      detail::round_row<PairDot, Op::bits>(from, runs, to);
    }
  }
}

}  // namespace fl
