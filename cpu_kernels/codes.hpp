// Weights under the float GEMM whose codes are small floats. A panel is
// codes[depth * Bits / 8][width], with a row of scales for each group of k. Where two codes share a
// byte, the even k is in the low nibble. `Code` says how a format's codes become numbers.
//
// A few rows of A are multiplied by the codes themselves, and each group's sums are scaled once.
// Many rows repay turning the codes into floats first.
#pragma once

#include "tile.hpp"

namespace fl {

template <int Bits>
struct Code;

// MXFP4
template <>
struct Code<4> {
  static constexpr int group = 32;

  // The low nibbles as e2m1 numbers.
  static FL_INLINE Floats number(Integers bytes) {
#if defined(__AVX512F__) && FL_LANES == 16
    // A permutation reads only four bits of each index, so it masks and converts at once.
    const Floats table = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    Floats x;
    asm("vpermps %2, %1, %0" : "=v"(x) : "v"(bytes), "v"(table));
    return x;
#else
    const Integers code = bytes & 7, negative = (bytes & 8) != 0;  // A comparison gives -1.
    const Integers halves = code + ((code > 4) & (code - 4)) + ((code == 7) & 2);
    return to_floats((halves ^ negative) - negative) * 0.5f;
#endif
  }
};

// A position in a panel of NV vectors, at the start of a group.
template <int Bits, int NV, class S>
struct Codes {
  static constexpr int width = NV * float_lanes, group = Code<Bits>::group;
  static constexpr int per_byte = 8 / Bits, code_rows = group / per_byte;

  const uint8_t* codes;
  const S* scales;

  FL_INLINE Codes after(int64_t k) const {
    return {codes + k / group * code_rows * width, scales + k / group * width};
  }

  // The bytes in `row` from column n. Reading a row also asks for one further on.
  FL_INLINE Integers bytes(int row, int n) const {
    const uint8_t* at = codes + row * width + n;
    if (n % cache_line == 0) __builtin_prefetch(at + lookahead);
    return to_vector(load_lanes<float_lanes>(at));
  }

  FL_INLINE Floats scale(int n) const { return load_floats(scales + n); }

  FL_INLINE void prefetch_scales() const {
    prefetch<width>(after(round_up(lookahead / width * per_byte, group)).scales);
  }

  // Writes the next `length` k as floats[length][width].
  __attribute__((noinline)) void dequantize(int64_t length, float* floats) const {
    for (int64_t k = 0; k < length; k += group) {
      const Codes b = after(k);
      b.prefetch_scales();
      Floats scale[NV];
      FL_UNROLL for (int v = 0; v < NV; ++v) scale[v] = b.scale(v * float_lanes);
      for (int row = 0; row < code_rows; ++row, floats += per_byte * width) {
        FL_UNROLL for (int v = 0; v < NV; ++v) {
          const Integers bytes = b.bytes(row, v * float_lanes);
          FL_UNROLL for (int i = 0; i < per_byte; ++i) {
            const Floats number = Code<Bits>::number(bytes >> i * Bits);
            store_floats(floats + i * width + v * float_lanes, number * scale[v]);
          }
        }
      }
    }
  }

  // Sets or adds to sums[Height][width] the product of `length` floats from each a[m] and the
  // panel.
  template <int Height>
  __attribute__((noinline)) void multiply(const float* const* a, int64_t length, float* sums,
                                          bool first) const {
    for (int i = 0; first && i < Height * width; i += float_lanes) store_floats(sums + i, Floats{});
    for (int64_t k = 0; k < length; k += group) {
      const float* rows[Height];
      FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] = a[m] + k;
      after(k).prefetch_scales();
      after(k).add_scaled(rows, sums);
    }
  }

 private:
  template <int Height>
  FL_INLINE void add_scaled(const float* (&a)[Height], float* sums) const {
    Tile<Height, NV> tile;
    for (int k = 0; k < group; ++k) {
      Floats row[NV];
      FL_UNROLL for (int v = 0; v < NV; ++v) {
        row[v] = Code<Bits>::number(bytes(k / per_byte, v * float_lanes) >> k % per_byte * Bits);
      }
      tile.add([&](int m) { return a[m][k]; }, row);
    }
    tile.each([&](Floats& sum, int m, int n) {
      float* const total = sums + m * width + n;
      store_floats(total, multiply_add(sum, scale(n), load_floats(total)));
    });
  }
};

template <int Bits, int NV, class S>
FL_INLINE Codes<Bits, NV, S> codes_at(const uint8_t* codes, const S* scales) {
  return {codes, scales};
}

}  // namespace fl
