// Attention's two products for half and bfloat, on the matrix units. Each is the work of one warp,
// on 16 queries from `query` and 8N keys from `key`.
#pragma once

#include "tiles.cuh"

namespace fl {

// dots += q k'
template <int N, class T, int Queries, int Keys, int Size>
FL_INLINE void add_dots(Accumulator (&dots)[N], Tile<T, Queries, Size>& q, int query,
                        Tile<T, Keys, Size>& k, int key) {
  const uint32_t lane = threadIdx.x % 32;
#pragma unroll
  for (int d = 0; d < Size; d += 16) {
    const Fragment left = load_fragment(q.at(query + lane % 16, d + lane / 16 * 8));
    const T* first = k.at(key + lane / 16 * 8 + lane % 8, d + (lane & 8));
#pragma unroll
    for (int n = 0; n < N; n += 2) {
      const Fragment right = load_fragment(first + 8 * n * k.pitch);
      mma<T>(dots[n], left, right[0], right[1]);
      mma<T>(dots[n + 1], left, right[2], right[3]);
    }
  }
}

// sums += weights v
template <int D, int N, class T, int Keys, int Size>
FL_INLINE void add_values(Accumulator (&sums)[D], const Accumulator (&weights)[N],
                          Tile<T, Keys, Size>& v, int key) {
  const uint32_t lane = threadIdx.x % 32;
#pragma unroll
  for (int n = 0; n < N; n += 2) {
    // Two accumulators side by side already have the layout of a left operand.
    const Accumulator &a = weights[n], &b = weights[n + 1];
    const Fragment left{narrow_pair<T>(a[0], a[1]), narrow_pair<T>(a[2], a[3]),
                        narrow_pair<T>(b[0], b[1]), narrow_pair<T>(b[2], b[3])};
#pragma unroll
    for (int d = 0; d < D; d += 2) {
      const T* first = v.at(key + lane % 16, 8 * d + lane / 16 * 8);
      const Fragment right = load_fragment_transposed(first + 8 * n * v.pitch);
      mma<T>(sums[d], left, right[0], right[1]);
      mma<T>(sums[d + 1], left, right[2], right[3]);
    }
  }
}

}  // namespace fl
