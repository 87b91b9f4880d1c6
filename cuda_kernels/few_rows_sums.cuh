// A warp's sums of two strips of weights times a few rows of x, which lie in shared memory.
#pragma once

#include "prelude.cuh"
#include "scaled_codes.cuh"

namespace fl {

template <class T>
struct RowsOfX {
  const T* first;
  int pitch, rows, columns;  // Past these, shared memory may hold anything.
};

// The weights are the left operand, so that up to 8 rows cost what one does.
template <class T, int Rows, bool Ragged>
struct FewRowsSums {
  static constexpr int octets = ceil_div(Rows, 8);

  Accumulator c[octets][2] = {};

  // `read` gives the codes of a group of both strips.
  template <class Read>
  FL_INLINE void add(Read read, const RowsOfX<T>& x) {
    const uint32_t lane = threadIdx.x % 32;
    const auto right_of = [&](int octet, int part) {
      const int row = min(int(8 * octet + lane % 8), x.rows - 1);
      Fragment right = load_fragment(x.first + row * x.pitch + 32 * part + lane / 8 * 8);
#pragma unroll
      for (int i = 0; i < 4 * Ragged; ++i) right[i] = 32 * part + 8 * i < x.columns ? right[i] : 0;
      return right;
    };
    const Fragment early = right_of(0, 0);
    const auto pair = read();
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      Fragment right[octets];
#pragma unroll
      for (int octet = 0; octet < octets; ++octet) {
        right[octet] = octet + part == 0 ? early : right_of(octet, part);
      }
      add_part(pair, part, right);
    }
  }

  template <class Codes>
  FL_INLINE void add_part(const Lanes<Codes, 2>& pair, int part, const Fragment (&right)[octets]) {
    const Fragment above = pair[0].fragment(part), below = pair[1].fragment(part);
#pragma unroll
    for (int i = 0; i < 2 * octets; ++i) {
      const int octet = i / 2, h = i % 2;
      mma<T>(c[octet][h], stacked(above, below, h), right[octet][2 * h], right[octet][2 * h + 1]);
    }
  }

  // Scaling each weight would take longer than memory does to bring it, so the sums are scaled.
  template <class Codes>
    requires Codes::scales_sums
  FL_INLINE void add_part(const Lanes<Codes, 2>& pair, int part, const Fragment (&right)[octets]) {
    constexpr int runs = 32 / Codes::run;
    const Fragment above = pair[0].unscaled(part), below = pair[1].unscaled(part);
#pragma unroll
    for (int n = 0; n < octets * runs; ++n) {
      const int octet = n / runs, first = n % runs;
      Accumulator totals = {}, sums = {};
#pragma unroll
      for (int h = first; h < first + 2 / runs; ++h) {
        const uint32_t *x = &right[octet][2 * h], one = ones<T>;
        mma<T>(totals, stacked(above, below, h), x[0], x[1]);
        if constexpr (Codes::needs_sum) mma<T>(sums, {one, one, one, one}, x[0], x[1]);
      }
      Accumulator& own = c[octet][0];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        own[i] = pair[i / 2].scaled(32 * part + 16 * first, totals[i], sums[i], own[i]);
      }
    }
  }

  // Of this lane's, if they were scaled.
  FL_INLINE float total() const {
    float all = 0;
#pragma unroll
    for (int i = 0; i < 4 * octets; ++i) all += c[i / 4][0][i % 4];
    return all;
  }

  FL_INLINE void put(float (&to)[Rows][16], int rows) const {
#pragma unroll
    for (int i = 0; i < 4 * octets; ++i) {
      const int row = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const int column = threadIdx.x % 32 / 4 + i / 2 % 2 * 8;
      if (row < rows) to[row][column] = c[i / 4][0][i % 4] + c[i / 4][1][i % 4];
    }
  }
};

// Scaled sums make a NaN of an infinity in x. If a row's are not finite, this takes those `groups`
// again weight by weight, from global memory.
template <class Op>
__device__ __noinline__ void mend_sums(float (&sums)[16], Strips<Op> strips, int upper, int lower,
                                       Span groups, const typename Op::T* x) {
  const uint32_t lane = threadIdx.x % 32;
  if (!__any_sync(0xffffffff, !is_finite(Lanes<float, 1>{sums[lane % 16]}))) return;
#pragma unroll 1
  for (int half = 0; half < 2; ++half) {
    float sum = 0;
#pragma unroll 1
    for (int group = groups.begin; group < groups.end; ++group) {
      const auto codes = strips.read(strips.at(half ? lower : upper, group));
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int k = group * group_columns + 8 * i + lane % 4 * 2;
        float weights[2];
        widen_pair<typename Op::T>(codes.fragment(i / 4)[i % 4], weights[0], weights[1]);
        const auto own = load_lanes_if<2>(k < Op::depth, x + k);
        sum = fmaf(weights[0], own[0], fmaf(weights[1], own[1], sum));
      }
    }
    sum = team_reduce<4>(sum, Sum{});
    __syncwarp();
    if (lane % 4 == 0) sums[8 * half + lane / 4] = sum;
  }
}

// In plain FMAs: the matrix units would round to TF32.
template <int Rows, bool Ragged>
struct FewRowsSums<float, Rows, Ragged> {
  float sums[Rows][2] = {};

  template <class Read>
  FL_INLINE void add(Read read, const RowsOfX<float>& x) {
    const auto pair = read();
#pragma unroll
    for (int part = 0; part < 8; ++part) {
      const Fragment above = pair[0].fragment(part), below = pair[1].fragment(part);
#pragma unroll
      for (int row = 0; row < Rows; ++row) {
        const float* own = x.first + min(row, x.rows - 1) * x.pitch + threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int k = 16 * part + 4 * i;
          const float right = !Ragged || k < x.columns ? own[k] : 0.0f;
          sums[row][0] = fmaf(__uint_as_float(above[i]), right, sums[row][0]);
          sums[row][1] = fmaf(__uint_as_float(below[i]), right, sums[row][1]);
        }
      }
    }
  }

  FL_INLINE void put(float (&to)[Rows][16], int rows) const {
#pragma unroll
    for (int i = 0; i < 2 * Rows; ++i) {
      const float total = team_reduce<4>(sums[i / 2][i % 2], Sum{});
      if (threadIdx.x % 4 == 0 && i / 2 < rows) to[i / 2][threadIdx.x % 32 / 4 + i % 2 * 8] = total;
    }
  }
};

}  // namespace fl
