// One pass of a stable sort by `Bits` bits of each word, from bit `Shift` up. A block takes `Span`
// words of a row. A first launch counts their digits, and a second one `Moves` them.
//
// Op provides length(), tiles() and word(row, j). For counting, it has store(row, tile, digit, n).
// For moving, it has count(row, tile, digit) and store(row, j, word).
#pragma once

#include "prelude.cuh"

namespace fl {

template <class Op, int Shift, int Bits, int Span, int Threads>
struct RadixPass {
  static constexpr int digits = 1 << Bits, warps = Threads / 32, held = 4;
  static_assert(digits >= 32 && digits <= Threads && Span % (held * Threads) == 0);

  const Op& op;
  const int row = blockIdx.x / op.tiles(), tile = blockIdx.x % op.tiles();
  const int begin = tile * Span, end = min(begin + Span, op.length());
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;

  static FL_INLINE uint32_t digit(int64_t word) {
    return (uint64_t(word) ^ 1ull << 63) >> Shift & (digits - 1);
  }

  // A warp takes words that are neighbours, so that the warps' order is theirs.
  FL_INLINE int place(int first, int e) const { return first + (warp * held + e) * 32 + lane; }

  FL_INLINE Lanes<int64_t, held> words(int first) const {
    Lanes<int64_t, held> x;
#pragma unroll
    for (int e = 0; e < held; ++e) x[e] = op.word(row, min(place(first, e), end - 1));
    return x;
  }

  FL_INLINE void count() const {
    __shared__ int counts[digits];
    if (threadIdx.x < digits) counts[threadIdx.x] = 0;
    __syncthreads();
    wait_for_producer();
    for (int first = begin; first < end; first += held * Threads) {
      const Lanes<int64_t, held> x = words(first);
#pragma unroll
      for (int e = 0; e < held; ++e) {
        if (place(first, e) < end) atomicAdd(&counts[digit(x[e])], 1);
      }
    }
    __syncthreads();
    if (threadIdx.x < digits) op.store(row, tile, threadIdx.x, counts[threadIdx.x]);
  }

  // Where the tile's first word with this thread's digit goes: after all the lesser digits, and
  // after the same one in earlier tiles. Each `digits` threads add up some of the tiles.
  FL_INLINE int first_place() const {
    __shared__ int starts[digits], totals[digits / 32];
    const uint32_t own = threadIdx.x % digits;
    if (threadIdx.x < digits) starts[own] = 0;
    if (threadIdx.x < digits / 32) totals[own] = 0;
    int all = 0, earlier = 0;
#pragma unroll 16
    for (int first = 0; first < op.tiles(); first += Threads / digits) {
      const int other = first + threadIdx.x / digits;
      const int n = op.count(row, min(other, op.tiles() - 1), own);
      all += other < op.tiles() ? n : 0, earlier += other < tile ? n : 0;
    }
    int running = all;
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int before = __shfl_up_sync(0xffffffff, running, step);
      running += lane >= step ? before : 0;
    }
    __syncthreads();
    atomicAdd(&starts[own], running - all + earlier);
    if (lane == 31) atomicAdd(&totals[own / 32], running);
    __syncthreads();
    int start = starts[own];
#pragma unroll
    for (int n = 0; n + 1 < digits / 32; ++n) start += n < own / 32 ? totals[n] : 0;
    return start;
  }

  // How many of the warp's words before this one have its digit.
  FL_INLINE int rank(uint32_t own, bool exists, int (&counts)[digits]) const {
    uint32_t alike = __ballot_sync(0xffffffff, exists);
#pragma unroll
    for (int bit = 0; bit < Bits; ++bit) {
      const uint32_t set = __ballot_sync(0xffffffff, own >> bit & 1);
      alike &= own >> bit & 1 ? set : ~set;
    }
    const int before = counts[own] + __popc(alike & ((1u << lane) - 1));
    __syncwarp();
    if (alike >> lane == 1) counts[own] = before + 1;
    __syncwarp();
    return before;
  }

  FL_INLINE void move() const {
    __shared__ int counts[warps][digits];
    wait_for_producer();
    Lanes<int64_t, held> x = words(begin);
    int next = first_place();
    for (int first = begin; first < end; first += held * Threads) {
      if (first > begin) x = words(first);
      for (int n = lane; n < digits; n += 32) counts[warp][n] = 0;
      __syncwarp();
      Lanes<int, held> ranks;
#pragma unroll
      for (int e = 0; e < held; ++e)
        ranks[e] = rank(digit(x[e]), place(first, e) < end, counts[warp]);
      __syncthreads();
      if (threadIdx.x < digits) {
#pragma unroll
        for (int w = 0; w < warps; ++w) {
          const int n = counts[w][threadIdx.x];
          counts[w][threadIdx.x] = next, next += n;
        }
      }
      __syncthreads();
#pragma unroll
      for (int e = 0; e < held; ++e) {
        if (place(first, e) < end) op.store(row, counts[warp][digit(x[e])] + ranks[e], x[e]);
      }
      __syncwarp();
    }
  }
};

template <class Op, int Shift, int Bits, int Span, int Threads, bool Moves>
FL_INLINE void radix_sort(const Op& op) {
  launch_dependents();
  const RadixPass<Op, Shift, Bits, Span, Threads> pass{op};
  if constexpr (Moves) {
    pass.move();
  } else {
    pass.count();
  }
}

}  // namespace fl
