// Weights under the float GEMM whose codes are small floats. A panel is
// codes[depth * bits / 8][width]. Where two codes share a byte, the even k is in the low nibble.
//
// A few rows of A are multiplied by the codes themselves, and each run's sums are scaled once.
// Many rows repay turning the codes into floats first.
#pragma once

#include "formats.hpp"

namespace fl {

// `number(at, i)` is code i of each byte of a vector, in `unit`s.
template <int Bits>
struct Code;

// e2m1
template <>
struct Code<4> {
  static constexpr float unit = 1;

  static FL_INLINE Floats number(const uint8_t* at, int i) {
    const Integers bytes = to_vector(load_lanes<float_lanes>(at)) >> 4 * i;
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

// e4m3. At the low end of a half's exponent, its bits are its value over 256.
template <>
struct Code<8> {
  static constexpr float unit = 256;

  static FL_INLINE Floats number(const uint8_t* at, int /*i*/) {
    Vector<int16_t, float_lanes> wide;
#if defined(__AVX2__) && FL_LANES >= 8 && FL_LANES <= FL_REGISTER_LANES
    Floats x;
    asm("vpmovsxbw %1, %0" : "=v"(wide) : "m"(*reinterpret_cast<const char (*)[float_lanes]>(at)));
    asm("vcvtph2ps %1, %0" : "=v"(x) : "v"(wide << 7 & ~0x4000));
    return x;
#else
    wide = __builtin_convertvector(read_vector<int8_t, float_lanes>(at), decltype(wide));
    return finite_halves(__builtin_convertvector(wide, Integers) * (1 << 23) & ~0x40000000);
#endif
  }
};

// A position in a panel of NV vectors, at the start of a run.
template <class F, int NV, class S>
struct Codes {
  static constexpr int width = NV * float_lanes, run = least(F::group, 64), per_byte = 8 / F::bits;
  static_assert(!F::has_offsets);

  const uint8_t* codes;
  Scales<F, width, S> scales;
  int64_t start;

  // Writes the next `length` k as floats[length][width].
  __attribute__((noinline)) void dequantize(int64_t length, float* floats) const {
    for (int64_t k = start; k < start + length; k += run) {
      prefetch_scales(k);
      Floats own[NV];
      FL_UNROLL for (int v = 0; v < NV; ++v) own[v] = scale(k, v * float_lanes);
      const uint8_t* row = row_of(k);
      for (int j = 0; j < run; j += per_byte, row += width, floats += per_byte * width) {
        prefetch<width>(row + lookahead);
        FL_UNROLL for (int v = 0; v < NV; ++v) {
          FL_UNROLL for (int i = 0; i < per_byte; ++i) {
            const Floats number = Code<F::bits>::number(row + v * float_lanes, i);
            store_floats(floats + i * width + v * float_lanes, number * own[v]);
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
    for (int64_t k = 0; k < length; k += run) {
      const float* rows[Height];
      FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] = a[m] + k;
      prefetch_scales(start + k);
      add_scaled(start + k, rows, sums);
    }
  }

 private:
  FL_INLINE const uint8_t* row_of(uint64_t k) const { return codes + k / per_byte * width; }
  FL_INLINE Floats scale(int64_t k, int n) const {
    return scales.scale(k, n) * Code<F::bits>::unit;
  }

  FL_INLINE void prefetch_scales(int64_t k) const {
    scales.prefetch(k + round_up(lookahead / width * per_byte, F::group));
  }

  template <int Height>
  FL_INLINE void add_scaled(int64_t k, const float* (&a)[Height], float* sums) const {
    Tile<Height, NV> tile;
    const uint8_t* row = row_of(k);
    for (int j = 0; j < run; j += per_byte, row += width) {
      prefetch<width>(row + lookahead);
      FL_UNROLL for (int i = 0; i < per_byte; ++i) {
        Floats numbers[NV];
        FL_UNROLL for (int v = 0; v < NV; ++v) {
          numbers[v] = Code<F::bits>::number(row + v * float_lanes, i);
        }
        tile.add([&](int m) { return a[m][j + i]; }, numbers);
      }
    }
    tile.each([&](Floats& sum, int m, int n) {
      float* const total = sums + m * width + n;
      store_floats(total, multiply_add(sum, scale(k, n), load_floats(total)));
    });
  }
};

template <class F, int NV, class S>
FL_INLINE Codes<F, NV, S> codes_at(const uint8_t* codes, const S* scales, int64_t k) {
  return {codes, {scales}, k};
}

}  // namespace fl
