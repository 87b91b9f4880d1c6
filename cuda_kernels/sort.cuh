// A bitonic sort of tiles of `Width` words. Each thread of a team holds four that are neighbours in
// the order, so that the shortest exchanges stay in registers and the next ones in a warp.
//
// Op provides rows(), length(), tiles(), word(row, j), and store(row, tile, j, word) for the least
// kept() words of each tile.
#pragma once

#include "prelude.cuh"

namespace fl {

FL_INLINE void order(int64_t& a, int64_t& b, bool ascending) {
  const int64_t first = a, second = b;
  const bool stays = first < second == ascending;
  a = stays ? first : second;
  b = stays ? second : first;
}

template <class Op, int Width, int Threads>
FL_INLINE void sort(const Op& op) {
  constexpr int held = 4, team = Width / held;
  constexpr int64_t padding = 0x7ffffffffffffffe;
  __shared__ int64_t shared[held][team > 32 ? Threads : 1];

  launch_dependents();
  const uint32_t member = threadIdx.x % team, tiles = op.tiles();
  const uint32_t unit = blockIdx.x * (Threads / team) + threadIdx.x / team;
  const int row = unit / tiles, tile = unit % tiles;
  const bool exists = row < op.rows();
  wait_for_producer();

  Lanes<int64_t, held> x;
#pragma unroll
  for (int e = 0; e < held; ++e) {
    const int j = tile * Width + e * team + member;
    x[e] = exists && j < op.length() ? op.word(row, j) : padding;
  }
  order(x[0], x[1], true);
  order(x[2], x[3], false);
#pragma unroll 1
  for (int span = 1; span <= team; span *= 2) {
    const bool ascending = (member & span) == 0;
#pragma unroll 1
    for (int step = span / 2; step > 0; step /= 2) {
      Lanes<int64_t, held> other;
      if (team > 32 && step >= 32) {
        __syncthreads();
#pragma unroll
        for (int e = 0; e < held; ++e) shared[e][threadIdx.x] = x[e];
        __syncthreads();
#pragma unroll
        for (int e = 0; e < held; ++e) other[e] = shared[e][threadIdx.x ^ step];
      } else {
#pragma unroll
        for (int e = 0; e < held; ++e) other[e] = __shfl_xor_sync(0xffffffff, x[e], step);
      }
      const bool takes_less = ((member & step) == 0) == ascending;
#pragma unroll
      for (int e = 0; e < held; ++e) x[e] = x[e] < other[e] == takes_less ? x[e] : other[e];
    }
    order(x[0], x[2], ascending);
    order(x[1], x[3], ascending);
    order(x[0], x[1], ascending);
    order(x[2], x[3], ascending);
  }
#pragma unroll
  for (int e = 0; e < held; ++e) {
    const int j = member * held + e;
    if (exists && j < op.kept()) op.store(row, tile, j, x[e]);
  }
}

}  // namespace fl
