// Quantised weights in strips. compiler/ops/weight_formats.py defines the formats.
//
// A word has the codes of its even weights in its low half, and the odd ones in its high half.
// Codes of 6 bits are four such words of nibbles, and two of their high bits. A header is the
// scales of its 128 columns, as S.
#pragma once

#include "strips.cuh"

namespace fl {

enum class Shift { none, offset, zero };

template <int Bits, bool IsFloat, int Group, Shift How, int Zero, bool Factors>
struct Format {
  static constexpr int bits = Bits, group = Group, zero = Zero;
  static constexpr bool is_float = IsFloat, has_factors = Factors;
  static constexpr Shift shift = How;
  static constexpr bool has_offsets = How != Shift::none || Zero != 0;
  static constexpr int per_group = How == Shift::none ? 1 : 2;
  static constexpr int scales = group_columns / Group * per_group;
  static constexpr int header = Factors ? 1 + (scales + 3) / 4 : scales;
};

template <class T, class S, class F>
struct ScaledCodes : GroupWords<F::bits, F::header * sizeof(S) / 4> {
  static constexpr bool is_unsigned = !F::is_float && F::bits < 8;
  // Whether an FMA in T makes a pair of weights with one rounding.
  static constexpr bool is_native = same<S, T> && (is_unsigned || !F::has_offsets);

  using ScaledCodes::GroupWords::GroupWords;

  FL_INLINE Fragment fragment(int part) const {
    Fragment words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = same<T, float> ? __float_as_uint(single(4 * part + i)) : pair(8 * part + 2 * i);
    }
    return words;
  }

  // In 16 bits, the scale can wait until a `run` of columns has been summed. An unsigned code is
  // then on top of `bias`, at which the mantissa counts in ones, so that it is only masked in. A
  // half has an e4m3 in units of 256.
  static constexpr bool scales_sums = is_unsigned || !is_native;
  static constexpr bool needs_sum = is_unsigned || F::has_offsets;
  static constexpr int run = F::group < 32 ? F::group : 32;

  FL_INLINE Fragment unscaled(int part) const {
    Fragment words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int weight = 8 * part + 2 * i;
      words[i] = is_unsigned || unit != 1 ? placed(weight) : numbers(weight);
    }
    return words;
  }

  // What `total` times those and `sum` times ones come to, for the run at `column`, plus `rest`.
  FL_INLINE float scaled(int column, float total, float sum, float rest) const {
    const float own = scale(column / 4), product = fmaf(own * unit, total, rest);
    if constexpr (!needs_sum) return product;
    return fmaf(is_unsigned ? fmaf(-bias, own, offset(column / 4)) : offset(column / 4), sum,
                product);
  }

 private:
  static constexpr bool is_half = same<T, half>;
  static constexpr float bias = is_half ? 1024 : 128;
  static constexpr float unit = is_half && F::is_float && F::bits == 8 ? 256 : 1;
  static constexpr uint32_t biases = is_half ? 0x64006400 : 0x43004300, sign = 0x80008000;

  // These take a weight's number among the lane's 32.
  static FL_INLINE int first_scale(int weight) { return weight / (F::group / 4) * F::per_group; }

  FL_INLINE float stored(int i) const {
    if constexpr (F::has_factors) {
      const half factor{uint16_t(this->header[0] >> i % F::per_group * 16)};
      return widen(factor) * int8_t(this->header[1 + i / 4] >> i % 4 * 8);
    } else if constexpr (same<S, float>) {
      return __uint_as_float(this->header[i]);
    } else {
      return widen(S{uint16_t(this->header[i / 2] >> i % 2 * 16)});
    }
  }

  FL_INLINE float scale(int weight) const { return stored(first_scale(weight)); }

  FL_INLINE float offset(int weight) const {
    if constexpr (F::shift == Shift::none) return -F::zero * scale(weight);
    const float second = stored(first_scale(weight) + 1);
    return F::shift == Shift::offset ? second : -second * scale(weight);
  }

  FL_INLINE float weight_of(float number, int weight) const {
    return F::has_offsets ? fmaf(number, scale(weight), offset(weight)) : number * scale(weight);
  }

  // Its code is in the lowest bits, and if it is even the next one's is 16 bits up.
  template <int Bits = F::bits == 6 ? 4 : F::bits, int First = 0>
  FL_INLINE uint32_t from(int weight) const {
    constexpr int per_word = 32 / Bits;
    return this->codes[First + weight / per_word] >>
           (weight % per_word / 2 * Bits + weight % 2 * 16);
  }

  FL_INLINE uint32_t unsigned_into(int weight, uint32_t rest) const {
    if constexpr (F::bits == 6) rest = mask_into(from<2, 4>(weight) << 4, 0x00300030, rest);
    return mask_into(from(weight), 0x000f000f, rest);
  }

  // The bits of a small float, at the low end of a wider exponent, are its value over a power of 2.
  FL_INLINE float single(int weight) const {
    constexpr int top = 1 << F::bits - 1, mantissa = F::bits / 2 - 1;
    const uint32_t x = from(weight);
    if constexpr (is_unsigned) return weight_of(unsigned_into(weight, 0) & 63, weight);
    if constexpr (!F::is_float) return weight_of(int8_t(x), weight);
    const float small = __uint_as_float((x & top) << 32 - F::bits | (x & top - 1) << 23 - mantissa);
    return weight_of(small * (F::bits == 8 ? 0x1p120f : 0x1p126f), weight);
  }

  // A pair of codes, each in the bits of a T.
  FL_INLINE uint32_t placed(int weight) const {
    if constexpr (is_unsigned) return unsigned_into(weight, biases);
    constexpr int place = (is_half ? 10 : 7) - (F::bits / 2 - 1);
    constexpr uint32_t sizes = 0x00010001 * ((1 << F::bits - 1) - 1);
    const uint32_t x = from(weight);
    return mask_into(x << place, sizes << place, x << 16 - F::bits & sign);
  }

  // Their numbers, less a constant zero if they are native.
  FL_INLINE uint32_t numbers(int weight) const {
    if constexpr (is_unsigned) {
      constexpr uint32_t least = biases + (is_native ? 0x00010001 * F::zero : 0);
      return fma_pair<T>(placed(weight), ones<T>, least | sign);
    } else if constexpr (F::is_float) {
      constexpr uint32_t e2m1 = is_half ? 0x7400 : 0x7e80, e4m3 = is_half ? 0x5c00 : 0x7b80;
      return fma_pair<T>(placed(weight), 0x00010001 * (F::bits == 8 ? e4m3 : e2m1), sign);
    } else {  // A bfloat has room for seven bits. The eighth is worth -128.
      const uint32_t x = from(weight), top = mask_into(x, 0x00800080, biases | sign);
      return fma_pair<T>(mask_into(x, 0x007f007f, biases), ones<T>, top);
    }
  }

  FL_INLINE uint32_t pair(int weight) const {
    if constexpr (same<T, float>) {
      return 0;
    } else if constexpr (is_native) {
      const auto twice = [&](int which) {
        const int i = first_scale(weight) + which;
        return __byte_perm(this->header[i / 2], 0, i % 2 ? 0x3232 : 0x1010);
      };
      uint32_t x = numbers(weight);
      if constexpr (F::shift == Shift::zero) x = fma_pair<T>(twice(1), ones<T> | sign, x);
      return fma_pair<T>(x, twice(0), F::shift == Shift::offset ? twice(1) : sign);
    } else {
      float low, high;
      widen_pair<T>(numbers(weight), low, high);
      return narrow_pair<T>(weight_of(low, weight), weight_of(high, weight));
    }
  }
};

// A group of e4m3 with one float for a scale, as the operand of a product in FP8.
struct Fp8Group {
  const uint32_t* words;

  // The lane's word of every 16 bytes in that half of its row. Two other lanes have their halves.
  FL_INLINE Fragment fragment(int half) const {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t* first = words + 128 * half + lane / 4 * 16 + lane % 2 * 8;
    const uint32_t swap = lane / 8 % 2;  // Rows that are two apart are in the same banks.
    const Fragment one = load_lanes<4>(first + 4 * swap),
                   other = load_lanes<4>(first + 4 - 4 * swap);
    const uint32_t picks = (lane & 2 ? 0x7531 : 0x6420) ^ swap * 0x4444;
    Fragment bytes;
#pragma unroll
    for (int i = 0; i < 4; ++i) bytes[i] = __byte_perm(one[i], other[i], picks);
    return bytes;
  }

  FL_INLINE float scale(uint32_t row) const { return __uint_as_float(words[256 + row]); }
};

}  // namespace fl
