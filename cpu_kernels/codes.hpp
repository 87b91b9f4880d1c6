// Quantised weights under the GEMM. A panel of int8 is codes[depth][width] with a row of scales for
// every 64 k. One of int4 is codes[depth / 2][width], the even k in the low nibble, with a row of
// scales and a row of offsets for every 32 k. MXFP4 is like int4, with `Floating` codes and no
// offsets.
//
// A few rows of A are multiplied by the codes themselves, and each group's sums are scaled once.
// Many rows repay turning the codes into floats first.
#pragma once

#include "tile.hpp"

namespace fl {

using Integers = Vector<int32_t, float_lanes>;

FL_INLINE Floats to_floats(Integers x) { return __builtin_convertvector(x, Floats); }

FL_INLINE Floats low_nibbles(Integers bytes) {
#if defined(__AVX512F__) && FL_LANES == 16
  // A permutation reads only four bits of each index, so it masks and converts at once.
  const Floats table = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Floats x;
  asm("vpermps %2, %1, %0" : "=v"(x) : "v"(bytes), "v"(table));
  return x;
#else
  return to_floats(bytes & 15);
#endif
}

// The low nibbles as e2m1 numbers.
FL_INLINE Floats low_floats(Integers bytes) {
#if defined(__AVX512F__) && FL_LANES == 16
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

// A position in a panel of NV vectors, at the start of a group.
template <int Bits, int NV, class T, bool Floating = false>
struct Codes {
  static_assert(Bits == 8 || Bits == 4);
  static constexpr int width = NV * float_lanes;
  static constexpr int group = Bits == 8 ? 64 : 32;
  static constexpr bool has_offsets = Bits == 4 && !Floating;
  static constexpr int code_rows = group * Bits / 8, scale_rows = 1 + has_offsets;  // of a group

  const uint8_t* codes;
  const T* scales;

  FL_INLINE Codes after(int64_t k) const {
    return {codes + k / group * code_rows * width, scales + k / group * scale_rows * width};
  }

  // The bytes in `row` from column n. Reading a row also asks for one further on.
  FL_INLINE Integers bytes(int row, int n) const {
    const uint8_t* at = codes + row * width + n;
    if (n % cache_line == 0) __builtin_prefetch(at + lookahead);
    if constexpr (Bits == 8) {
      return to_vector(load_lanes<float_lanes>(reinterpret_cast<const int8_t*>(at)));
    } else {
      return to_vector(load_lanes<float_lanes>(at));
    }
  }

  FL_INLINE Floats scale(int n) const { return load_floats(scales + n); }
  FL_INLINE Floats offset(int n) const { return load_floats(scales + width + n); }

  FL_INLINE void prefetch_scales() const {
    prefetch<scale_rows * width>(after(round_up(lookahead / width * 8 / Bits, group)).scales);
  }

  // Writes the next `length` k as floats[length][width].
  __attribute__((noinline)) void dequantize(int64_t length, float* floats) const {
    for (int64_t k = 0; k < length; k += group) {
      const Codes b = after(k);
      b.prefetch_scales();
      Floats scale[NV], offset[NV];
      FL_UNROLL for (int v = 0; v < NV; ++v) {
        scale[v] = b.scale(v * float_lanes);
        if constexpr (has_offsets) offset[v] = b.offset(v * float_lanes);
      }
      for (int row = 0; row < code_rows; ++row, floats += 8 / Bits * width) {
        FL_UNROLL for (int v = 0; v < NV; ++v) {
          float* const to = floats + v * float_lanes;
          const Integers bytes = b.bytes(row, v * float_lanes);
          if constexpr (Bits == 8) {
            store_floats(to, to_floats(bytes) * scale[v]);
          } else if constexpr (Floating) {
            store_floats(to, low_floats(bytes) * scale[v]);
            store_floats(to + width, low_floats(bytes >> 4) * scale[v]);
          } else {
            store_floats(to, multiply_add(low_nibbles(bytes), scale[v], offset[v]));
            store_floats(to + width, multiply_add(to_floats(bytes >> 4), scale[v], offset[v]));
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
      if constexpr (!has_offsets) {
        after(k).add_scaled(rows, sums);
      } else {
        after(k).add_nibbles(rows, sums);
      }
    }
  }

 private:
  template <int Height>
  FL_INLINE void add_scaled(const float* (&a)[Height], float* sums) const {
    Tile<Height, NV> tile;
    for (int k = 0; k < group; ++k) {
      Floats row[NV];
      FL_UNROLL for (int v = 0; v < NV; ++v) {
        const Integers own = bytes(k * Bits / 8, v * float_lanes);
        row[v] = Floating ? low_floats(own >> k % 2 * 4) : to_floats(own);
      }
      tile.add([&](int m) { return a[m][k]; }, row);
    }
    tile.each([&](Floats& sum, int m, int n) {
      float* const total = sums + m * width + n;
      store_floats(total, multiply_add(sum, scale(n), load_floats(total)));
    });
  }

  // The high nibble is never extracted: x low + y high = (x - y / 16) low + y / 16 byte.
  template <int Height>
  FL_INLINE void add_nibbles(const float* (&a)[Height], float* sums) const {
    float of_low[Height][code_rows], of_byte[Height][code_rows], of_offset[Height];
    for (int m = 0; m < Height; ++m) {
      Floats all{};
      FL_UNROLL for (int i = 0; i < code_rows; i += float_lanes) {
        const Floats left = load_floats(a[m] + 2 * i);
        const Floats right = load_floats(a[m] + 2 * i + float_lanes);
        const Floats y = alternate<1>(left, right) * (1.0f / 16);
        store_floats(of_low[m] + i, alternate<0>(left, right) - y);
        store_floats(of_byte[m] + i, y);
        all += left + right;
      }
      FL_UNROLL for (int round = 0; round < __builtin_ctz(float_lanes); ++round) {
        all = alternate<0>(all, all) + alternate<1>(all, all);
      }
      of_offset[m] = all[0];
    }
    Tile<Height, NV> tile;
    _Pragma("GCC unroll 1") for (int i = 0; i < code_rows; ++i) {
      Integers pairs[NV];
      Floats row[NV];
      FL_UNROLL for (int v = 0; v < NV; ++v) {
        pairs[v] = bytes(i, v * float_lanes);
        row[v] = low_nibbles(pairs[v]);
      }
      tile.add([&](int m) { return of_low[m][i]; }, row);
      FL_UNROLL for (int v = 0; v < NV; ++v) row[v] = to_floats(pairs[v]);
      tile.add([&](int m) { return of_byte[m][i]; }, row);
    }
    tile.each([&](Floats& sum, int m, int n) {
      float* const total = sums + m * width + n;
      const Floats part = multiply_add(sum, scale(n), broadcast(of_offset[m]) * offset(n));
      store_floats(total, load_floats(total) + part);
    });
  }
};

}  // namespace fl
