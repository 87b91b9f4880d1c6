// A warp's dot products of x with a few rows of weights, all in shared memory. In each step a lane
// takes eight consecutive columns, so rows need no padding and arrive as plain runs of bytes.
//
// For half and bfloat, the matrix units save widening every element. When each lane gives them its
// own columns of a row and of x, the diagonal of the product holds the dot product of each quad of
// lanes. The rest of the product is wasted, which costs nothing at the speed of memory.
#pragma once

#include "instructions.cuh"
#include "prelude.cuh"

namespace fl {

// The sizes of a run of columns. Eight-bit codes have a scale for every 64, and four-bit codes a
// scale and an offset for every 32.
template <class T, int Bits>
struct Format {
  static FL_INLINE constexpr int bytes(uint32_t columns) {
    return columns / 8 * (Bits == 0 ? 8 * sizeof(T) : Bits);
  }
  static FL_INLINE constexpr int scale_bytes(uint32_t columns) {
    return (Bits == 8 ? columns / 64 : Bits == 4 ? columns / 32 * 2 : 0) * sizeof(T);
  }
};

struct WeightRow {
  const char *weights, *scales;
};

// Zeros past the end of a row, where shared memory may hold anything.
template <int Bytes>
FL_INLINE Lanes<uint32_t, Bytes / 4> load_words(const void* p, bool inside) {
  if (!inside) return {};
  return load_lanes<Bytes / 4>(static_cast<const uint32_t*>(p));
}

// The scale and the offset of a column's group.
template <class T, int Bits>
FL_INLINE Lanes<float, 2> load_scale(WeightRow row, uint32_t column, bool inside) {
  if (!inside) return {};
  const T* p = reinterpret_cast<const T*>(row.scales + Format<T, Bits>::scale_bytes(column));
  if constexpr (Bits == 4) return load_lanes<2>(p);
  return {load(p), 0.0f};
}

// In plain FMAs: the matrix units would round float to TF32.
template <int Bits, int Rows>
FL_INLINE Lanes<float, Rows> float_dots(const float* x, const WeightRow (&rows)[Rows], int width) {
  using F = Format<float, Bits>;
  Lanes<float, Rows> sums{};
#pragma unroll 2
  for (int k = threadIdx.x % 32 * 8; k < width; k += 256) {
    const Lanes<float, 8> right = load_lanes<8>(x + k);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const auto words = load_words<F::bytes(8)>(rows[r].weights + F::bytes(k), true);
      const Lanes<float, 2> scale = load_scale<float, Bits>(rows[r], k, Bits != 0);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float weight;
        if constexpr (Bits == 0) weight = __uint_as_float(words[i]);
        if constexpr (Bits == 8) weight = int8_t(words[i / 4] >> i % 4 * 8) * scale[0];
        if constexpr (Bits == 4) weight = fmaf(words[0] >> 4 * i & 15, scale[0], scale[1]);
        sums[r] = fmaf(weight, right[i], sums[r]);
      }
    }
  }
  return sums;
}

// A quad's entry on the diagonal of a product's upper or lower half, if this lane holds it.
FL_INLINE float diagonal(const Accumulator& c, bool lower) {
  return threadIdx.x / 4 % 2 ? c[2 * lower + 1] : c[2 * lower];
}

FL_INLINE bool on_diagonal() { return threadIdx.x % 4 == threadIdx.x % 32 / 8; }

// The two halves of the left operand are a lane's even pairs of one row, and its odd pairs.
template <int Columns, int Rows, class T>
FL_INLINE Lanes<float, Rows> plain_dots(const T* x, const WeightRow (&rows)[Rows], int width) {
  Accumulator uppers[Rows] = {}, lowers[Rows] = {};
#pragma unroll
  for (int first = 0; first < Columns; first += 256) {
    const uint32_t k = first + threadIdx.x % 32 * 8;
    const Fragment right = load_words<16>(x + k, k < width);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const Fragment left = load_words<16>(rows[r].weights + k * sizeof(T), k < width);
      mma<T>(uppers[r], left, right[0], right[2]);
      mma<T>(lowers[r], left, right[1], right[3]);
    }
  }
  Lanes<float, Rows> sums;
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    sums[r] = on_diagonal() ? diagonal(uppers[r], false) + diagonal(lowers[r], true) : 0.0f;
  }
  return sums;
}

// The number whose last place is worth 1: a code in its low bits is added to it exactly.
template <class T>
constexpr float code_bias = same<T, half> ? 1024.0f : 128.0f;
template <class T>
constexpr uint32_t code_bias_pair = same<T, half> ? 0x64006400 : 0x43004300;

// code_bias plus the bits that `mask` picks from each half of the word, in one instruction.
template <class T>
FL_INLINE uint32_t biased_pair(uint32_t word, uint32_t mask) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask * 0x10001), "r"(code_bias_pair<T>));
  return word;
}

template <class T>
FL_INLINE uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  if constexpr (same<T, half>) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80));  // b * -1 + a
  }
  return a;
}

// Eight codes as pairs of T. Those of four bits keep their bias.
template <class T, int Bits, int Words>
FL_INLINE Fragment code_pairs(const Lanes<uint32_t, Words>& words) {
  Fragment pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (Bits == 4) pairs[i] = biased_pair<T>(words[0] >> 4 * i, 0xf);
    if constexpr (Bits == 8) {
      // A bfloat has room for seven bits, and the eighth is worth -128.
      const uint32_t word = words[i / 2] >> i % 2 * 8;
      pairs[i] = subtract_pairs<T>(biased_pair<T>(word, 0x7f), biased_pair<T>(word, 0x80));
    }
  }
  return pairs;
}

// Eight elements of x paired as code_pairs pairs codes: those that lie 16 bits apart.
template <int Bits>
FL_INLINE Fragment matching_pairs(const Fragment& x) {
  Fragment pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int first = Bits == 8 ? i / 2 * 2 : i / 2, second = first + (Bits == 8 ? 1 : 2);
    pairs[i] = __byte_perm(x[first], x[second], i % 2 ? 0x7632 : 0x5410);
  }
  return pairs;
}

// The two halves of the left operand are two rows of codes. A quad lies within one group, so its
// sum takes the scale, and the codes stay exact.
template <int Bits, int Columns, int Rows, class T>
FL_INLINE Lanes<float, Rows> code_dots(const T* x, const WeightRow (&rows)[Rows], int width) {
  using F = Format<T, Bits>;
  static_assert(Rows % 2 == 0);
  Lanes<float, Rows> sums{};
#pragma unroll
  for (int first = 0; first < Columns; first += 256) {
    const uint32_t k = first + threadIdx.x % 32 * 8;
    const bool inside = k < width;
    const Fragment right = matching_pairs<Bits>(load_words<16>(x + k, inside));
    const auto add = [&](Accumulator c, const Fragment& upper, const Fragment& lower) {
      mma<T>(c, {upper[0], lower[0], upper[1], lower[1]}, right[0], right[1]);
      mma<T>(c, {upper[2], lower[2], upper[3], lower[3]}, right[2], right[3]);
      return c;
    };
    const auto codes = [&](int r) {
      return code_pairs<T, Bits>(load_words<F::bytes(8)>(rows[r].weights + F::bytes(k), inside));
    };
    // -code_bias times the sum of x both cancels the codes' bias and serves their offset.
    const Fragment negated = splat<4>(code_bias_pair<T> | 0x80008000);
    const Accumulator start = Bits == 4 ? add({}, negated, negated) : Accumulator{};
    const float total = diagonal(start, false) * (-1.0f / code_bias<T>);
    Accumulator product;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if (r % 2 == 0) product = add(start, codes(r), codes(r + 1));
      const Lanes<float, 2> scale = load_scale<T, Bits>(rows[r], k, inside);
      sums[r] = fmaf(diagonal(product, r % 2), scale[0], sums[r]);
      if constexpr (Bits == 4) sums[r] = fmaf(total, scale[1], sums[r]);
    }
  }
  return on_diagonal() ? sums : Lanes<float, Rows>{};
}

// This lane's share of the dot products over the first `width` of `Columns`.
template <int Bits, int Columns, int Rows, class T>
FL_INLINE Lanes<float, Rows> lane_dots(const T* x, const WeightRow (&rows)[Rows], int width) {
  if constexpr (same<T, float>) {
    return float_dots<Bits>(x, rows, width);
  } else if constexpr (Bits == 0) {
    return plain_dots<Columns>(x, rows, width);
  } else {
    return code_dots<Bits, Columns>(x, rows, width);
  }
}

}  // namespace fl
