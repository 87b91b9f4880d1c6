// The portable form of warpgroup_gemm.cuh: the same Op and the same packed weights, by mma.sync.
//
// A block is four warps, and makes a tile of `Stack` x 64 rows by BN. They hold its sums as a
// warpgroup would, so the epilogue is the same too.
#pragma once

#include "warpgroup_sums.cuh"

namespace fl {

// The grid is one-dimensional: batches x row tiles x column tiles, the last the fastest.
template <class Op, int Stack, int BN, int Stages>
FL_INLINE void packed_gemm(const Op& op) {
  using T = typename Op::T;
  constexpr int threads = 128, BM = 64 * Stack, band = 4 * Op::store_lanes;
  static_assert(BN % band == 0 && Stages >= 2);

  // backends/cuda/warpgroup_tiling.py adds up the same sizes.
  struct Stage {
    Tile<T, BM, 64> a;
    T b[BN * 64];
  };
  Stage* ring = reinterpret_cast<Stage*>(dynamic_shared());

  launch_dependents();
  const uint32_t column_tiles = ceil_div(op.columns(), BN), row_tiles = ceil_div(op.rows(), BM);
  const Corner at{int(blockIdx.x / column_tiles / row_tiles),
                  int(blockIdx.x % column_tiles * BN),
                  {int(blockIdx.x / column_tiles % row_tiles * BM), op.rows()},
                  op.rows() % BM == 0,
                  op.columns() % BN == 0};
  const int slabs = ceil_div(op.depth(), 64);
  const int packed = 64 * band * ceil_div(op.columns() - at.column, band);  // to the slab's end
  const auto request = [&](int slab) {
    if (slab < slabs) {
      Stage& stage = ring[slab % Stages];
      stage.a.template fill<threads, Op::scattered>(
          at.rows, {64 * slab, op.depth()}, [&](int m, int k) { return op.a(at.batch, m, k); },
          [&](int m, int k) { return !op.has(at.batch, m, k); });
      const T* b = op.b(at.batch, slab, at.column / band);
#pragma unroll
      for (int first = 0; first < 64 * BN; first += 8 * threads) {
        const int i = first + 8 * threadIdx.x;
        copy_async(stage.b + i, b + min(i, packed - 8), i >= packed);
      }
    }
    commit_copies();
  };
  wait_for_producer();
#pragma unroll 1
  for (int slab = 0; slab < Stages - 1; ++slab) request(slab);

  const uint32_t row = threadIdx.x / 32 * 16, lane = threadIdx.x % 32;
  OwnSums<Op, BN, Stack, 1> sums(op, at, row);
  sums.finish_moments();
  Accumulator c[Stack][BN / 8] = {};
#pragma unroll 1
  for (int slab = 0; slab < slabs; ++slab) {
    wait_for_copies<Stages - 2>();
    __syncthreads();
    request(slab + Stages - 1);
    Stage& stage = ring[slab % Stages];
#pragma unroll
    for (int k = 0; k < 64; k += 32) {
      Fragment left[Stack][2];
#pragma unroll
      for (int i = 0; i < 2 * Stack; ++i) {
        const uint32_t m = i / 2 * 64 + row + lane % 16;
        left[i / 2][i % 2] = load_fragment(stage.a.at(m, k + i % 2 * 16 + lane / 16 * 8));
      }
#pragma unroll
      for (int n = 0; n < BN / 8; ++n) {
        const Fragment right = load_fragment(stage.b + 8 * (64 * n + k + lane));  // four blocks
#pragma unroll
        for (int i = 0; i < 2 * Stack; ++i) {
          const int m = i % Stack, h = i / Stack;
          mma<T>(c[m][n], left[m][h], right[2 * h], right[2 * h + 1]);
        }
      }
    }
  }
  sums.store(c);
}

}  // namespace fl
