// A warp's part of the tile of gemm.cuh, for each type of its first operand.
#pragma once

#include "scaled_codes.cuh"

namespace fl {

// A warp's M x N accumulators. `add` takes 64 bytes of the depth from `k`, where `b(n, k)` gives
// the weights' fragments.
template <class T, int M, int N>
struct WarpSums {
  Accumulator c[M][N] = {};

  template <class A, class B>
  FL_INLINE void add(A& a, int row, B b, int k) {
    const uint32_t lane = threadIdx.x % 32;
    Fragment right[N];
#pragma unroll
    for (int n = 0; n < N; ++n) right[n] = b(n, k);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
#pragma unroll
      for (int m = 0; m < M; ++m) {
        const Fragment left =
            load_fragment(a.at(row + lane % 16, k + 16 * h + lane / 16 * 8) + 16 * m * a.pitch);
#pragma unroll
        for (int n = 0; n < N; ++n) mma<T>(c[m][n], left, right[n][2 * h], right[n][2 * h + 1]);
      }
    }
  }

  FL_INLINE Accumulator total(int m, int n) const { return c[m][n]; }
};

// A float is the 11 bits that the matrix units read, plus a rest. Of the four products of these,
// that of the rests is below float's precision. The units round toward zero, so the leading
// products are added up outside them, and apart from the small corrections.
template <int M, int N>
struct WarpSums<float, M, N> {
  // Lifts the last bit of a subnormal into those that the units read. See `sums_by_definition`.
  static constexpr float scale = 0x1p13f;

  Accumulator leading[M][N] = {}, corrections[M][N] = {};

  // Leaves the leading parts in `x`. The factor makes cutting them off round to about the nearest,
  // so that the errors have no bias.
  static FL_INLINE Fragment split(Fragment& x) {
    Fragment rest;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float whole = __uint_as_float(x[i]);
      x[i] = __float_as_uint(whole * (scale * (1 + 0x1.6p-12f))) & 0xffffe000;
      rest[i] = __float_as_uint(fmaf(whole, scale, -__uint_as_float(x[i])));
    }
    return rest;
  }

  template <class A, class B>
  FL_INLINE void add(A& a, int row, B b, int k) {
    const uint32_t lane = threadIdx.x % 32;
    Fragment right[N], right_rest[N];
#pragma unroll
    for (int n = 0; n < N; ++n) right_rest[n] = split(right[n] = b(n, k));
#pragma unroll
    for (int m = 0; m < M; ++m) {
      Accumulator part[N] = {};
#pragma unroll
      for (int h = 0; h < 4; h += 2) {
        Fragment left =
            load_fragment(a.at(row + lane % 16, k + 4 * h + lane / 16 * 4) + 16 * m * a.pitch);
        const Fragment left_rest = split(left);
#pragma unroll
        for (int n = 0; n < N; ++n) {
          mma_tf32(corrections[m][n], left_rest, right[n][h], right[n][h + 1]);
          mma_tf32(part[n], left, right[n][h], right[n][h + 1]);
          mma_tf32(corrections[m][n], left, right_rest[n][h], right_rest[n][h + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) leading[m][i / 4][i % 4] += part[i / 4][i % 4];
    }
  }

  FL_INLINE Accumulator total(int m, int n) const {
    Accumulator x = leading[m][n];
#pragma unroll
    for (int e = 0; e < 4; ++e) x[e] = (x[e] + corrections[m][n][e]) * (1 / scale / scale);
    return x;
  }
};

// It takes a whole group of columns, and scales their sums.
template <int M, int N>
struct WarpSums<uint8_t, M, N> {
  Accumulator c[M][N] = {};

  template <class A, int Words>
  FL_INLINE void add(A& a, int row, const uint32_t (*groups)[Words]) {
    const uint32_t lane = threadIdx.x % 32;
    Fragment right[N][2];
    float scales[N][2];
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      right[i / 2][i % 2] = Fp8Group{groups[i / 2]}.fragment(i % 2);
      scales[i / 2][i % 2] = Fp8Group{groups[i / 2]}.scale(lane % 4 * 2 + i % 2);
    }
#pragma unroll
    for (int m = 0; m < M; ++m) {
      Accumulator part[N] = {};
#pragma unroll
      for (int h = 0; h < 4; ++h) {
        const Fragment left =
            load_fragment(a.at(row + 16 * m + lane % 16, 32 * h + lane / 16 * 16));
#pragma unroll
        for (int n = 0; n < N; ++n) {
          mma_e4m3(part[n], left, right[n][h / 2][h % 2 * 2], right[n][h / 2][h % 2 * 2 + 1]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 * N; ++i) {
        c[m][i / 4][i % 4] = fmaf(part[i / 4][i % 4], scales[i / 4][i % 2], c[m][i / 4][i % 4]);
      }
    }
  }

  FL_INLINE Accumulator total(int m, int n) const { return c[m][n]; }
};

}  // namespace fl
