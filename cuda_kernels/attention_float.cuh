// Attention's two products for float, in plain FMAs, since the matrix units would round to TF32.
// A lane holds the same elements as in attention_mma.cuh, so the rest of the kernel is shared.
#pragma once

#include "tiles.cuh"

namespace fl {

// dots += q k'
template <int N, int Queries, int Keys, int Size>
FL_INLINE void add_dots(Accumulator (&dots)[N], Tile<float, Queries, Size>& q, int query,
                        Tile<float, Keys, Size>& k, int key) {
  query += threadIdx.x % 32 / 4;
  key += threadIdx.x % 4 * 2;
#pragma unroll 2
  for (int d = 0; d < Size; d += 4) {
    const Lanes<float, 4> upper = load_lanes<4>(q.at(query, d));
    const Lanes<float, 4> lower = load_lanes<4>(q.at(query + 8, d));
#pragma unroll
    for (int j = 0; j < 2 * N; ++j) {
      const Lanes<float, 4> right = load_lanes<4>(k.at(key + j / 2 * 8 + j % 2, d));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        dots[j / 2][j % 2] = fmaf(upper[i], right[i], dots[j / 2][j % 2]);
        dots[j / 2][j % 2 + 2] = fmaf(lower[i], right[i], dots[j / 2][j % 2 + 2]);
      }
    }
  }
}

// sums += weights v
template <int D, int N, int Keys, int Size>
FL_INLINE void add_values(Accumulator (&sums)[D], const Accumulator (&weights)[N],
                          Tile<float, Keys, Size>& v, int key) {
  // A query's weights are spread over four lanes, which take turns to share theirs.
#pragma unroll 1
  for (int owner = 0; owner < 4; ++owner) {
#pragma unroll
    for (int j = 0; j < 2 * N; ++j) {
      const float upper = __shfl_sync(0xffffffff, weights[j / 2][j % 2], owner, 4);
      const float lower = __shfl_sync(0xffffffff, weights[j / 2][j % 2 + 2], owner, 4);
      const float* row = v.at(key + 2 * owner + j / 2 * 8 + j % 2, threadIdx.x % 4 * 2);
#pragma unroll
      for (int d = 0; d < D; ++d) {
        const Lanes<float, 2> right = load_lanes<2>(row + 8 * d);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sums[d][i] = fmaf(i < 2 ? upper : lower, right[i % 2], sums[d][i]);
      }
    }
  }
}

}  // namespace fl
