// Each instruction set's way to multiply integer codes by 16-bit activations. The sums are exact,
// so all ways give the same bits.
//
// A lane of a vector of weights is a word of one column: four consecutive int8 codes, or eight
// nibbles. A run is multiplied in steps. Each takes a `part` of such a vector and one word of
// activations, which stands for two of them:
//   part<Bits>(row, step)     what to multiply by, where row(n) is the run's vector number n
//   add(sums, part, a)        adds the products with the activations in the word at `a`
//   first(part, a)            the same, to sums of zero
//   arrange<Bits>(x)          eight consecutive activations, in the order of their steps
//   in_bytes                  whether a run has all high bytes first, and then the low ones, for
//                             which the steps start again
#pragma once

#include "tile.hpp"

#if defined(__aarch64__) && defined(__linux__)
extern "C" unsigned long getauxval(unsigned long) noexcept;
#endif

namespace fl {

using Shorts = Vector<int16_t, 2 * float_lanes>;
using EightShorts = Vector<int16_t, 8>;

// A step has a code from each half of a word, widened to 16 bits.
struct PairDot {
  static constexpr bool in_bytes = false;

  template <int Bits, class Row>
  static FL_INLINE Integers part(Row row, int step) {
    using Unsigned = Vector<uint16_t, 2 * float_lanes>;
    const int first = Bits == 6 ? step / 8 * 3 + step / 4 % 2 : step / (16 / Bits);
    const auto halves = reinterpret_cast<Unsigned>(row(first));
    Shorts x;
    if constexpr (Bits == 8) {
      x = reinterpret_cast<Shorts>(step % 2 == 0 ? halves << 8 : halves) >> 8;
    } else {
      x = reinterpret_cast<Shorts>(step % 4 == 3 ? halves >> 12 : halves >> step % 4 * 4 & 15);
    }
    if constexpr (Bits == 6) {
      const auto high = reinterpret_cast<Unsigned>(row(step / 8 * 3 + 2));
      const int place = step / 2 % 2 * 8 + step / 4 % 2 * 4 + step % 2 * 2;
      x |= reinterpret_cast<Shorts>((place < 4 ? high << (4 - place) : high >> (place - 4)) & 48);
    }
#if defined(__aarch64__) && FL_LANES == 4
    x = __builtin_shufflevector(x, x, 0, 2, 4, 6, 1, 3, 5, 7);
#endif
    return reinterpret_cast<Integers>(x);
  }

  template <int Bits>
  static FL_INLINE EightShorts arrange(EightShorts x) {
    if constexpr (Bits == 8) return __builtin_shufflevector(x, x, 0, 2, 1, 3, 4, 6, 5, 7);
    return __builtin_shufflevector(x, x, 0, 4, 1, 5, 2, 6, 3, 7);
  }

  // These are assembly, or a compiler would reorder the sums and run out of registers.
  static FL_INLINE Integers add(Integers sums, Integers part, const int32_t* a) {
#if defined(__AVX2__) && FL_LANES <= FL_REGISTER_LANES
    Integers products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(part), "v"(*a + Integers{}));
#elif defined(__x86_64__) && FL_LANES == 4
    asm("pmaddwd %2, %1\n\tpaddd %1, %0" : "+x"(sums), "+&x"(part) : "x"(*a + Integers{}));
#elif defined(__aarch64__) && FL_LANES == 4
    asm("smlal %0.4s, %1.4h, %2.h[0]\n\tsmlal2 %0.4s, %1.8h, %2.h[1]"
        : "+&w"(sums)
        : "w"(part), "x"(Integers{*a}));
#else
    sums += (part << 16 >> 16) * static_cast<int16_t>(*a) + (part >> 16) * (*a >> 16);
#endif
    return sums;
  }

  static FL_INLINE Integers first(Integers part, const int32_t* a) {
#if defined(__AVX2__) && FL_LANES <= FL_REGISTER_LANES
    asm("vpmaddwd %2, %1, %0" : "=v"(part) : "v"(part), "v"(*a + Integers{}));
    return part;
#else
    return add(Integers{}, part, a);
#endif
  }

  static bool is_supported() { return true; }
};

// `FastDot` needs an extension that no `arch` promises, so a module asks for it when it is loaded.
#if defined(__AVX2__) && FL_LANES <= FL_REGISTER_LANES

// VNNI, in the encoding of AVX-512 where the module is built for that, and otherwise of AVX.
struct FastDot : PairDot {
  static FL_INLINE Integers add(Integers sums, Integers part, const int32_t* a) {
#if defined(__AVX512F__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(part), "v"(*a + Integers{}));
#else
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(part), "x"(*a + Integers{}));
#endif
    return sums;
  }

  static bool is_supported() {
    uint32_t eax, ebx, ecx, edx;
    asm("cpuid" : "=a"(eax), "=b"(ebx), "=c"(ecx), "=d"(edx) : "a"(7), "c"(0));
#if defined(__AVX512F__)
    return (ecx >> 11 & 1) != 0;
#else
    if (eax == 0) return false;  // the last subleaf
    asm("cpuid" : "=a"(eax), "=b"(ebx), "=c"(ecx), "=d"(edx) : "a"(7), "c"(1));
    return (eax >> 4 & 1) != 0;
#endif
  }
};

#elif defined(__aarch64__) && FL_LANES == 4

// Arm's dotprod. A step has four codes, and one byte of each of their activations.
struct FastDot {
  static constexpr bool in_bytes = true;

  template <int Bits, class Row>
  static FL_INLINE Integers part(Row row, int step) {
    using Bytes = Vector<uint8_t, 16>;
    if constexpr (Bits == 8) return row(step);
    const auto bytes = reinterpret_cast<Bytes>(row(step / 2 + (Bits == 6 ? step / 4 : 0)));
    Bytes x = step % 2 == 0 ? bytes & 15 : bytes >> 4;
    if constexpr (Bits == 6) {
      x |= (reinterpret_cast<Bytes>(row(step / 4 * 3 + 2)) >> step % 4 * 2 & 3) << 4;
    }
    return reinterpret_cast<Integers>(x);
  }

  template <int Bits>
  static FL_INLINE EightShorts arrange(EightShorts x) {
    return Bits == 8 ? x : __builtin_shufflevector(x, x, 0, 2, 4, 6, 1, 3, 5, 7);
  }

  static FL_INLINE Integers add(Integers sums, Integers part, const int32_t* a) {
    asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.4b[0]"
        : "+w"(sums)
        : "w"(part), "w"(Integers{*a}));
    return sums;
  }

  static FL_INLINE Integers first(Integers part, const int32_t* a) {
    return add(Integers{}, part, a);
  }

  static bool is_supported() {
#if defined(__linux__)
    return (getauxval(16) >> 20 & 1) != 0;  // AT_HWCAP and HWCAP_ASIMDDP
#else
    return true;  // Every Mac with such a processor has it.
#endif
  }
};

#else

using FastDot = PairDot;

#endif

static bool uses_fast_dot = FastDot::is_supported();

}  // namespace fl
