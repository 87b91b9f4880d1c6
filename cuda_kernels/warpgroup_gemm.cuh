// C = A B' for half and bfloat on sm_90, where B is a weight packed in advance.
//
// A block makes a tile of Height x BN, or one after another if it `Persists`.
// Its warpgroups each have one job:
// - `Loaders` fill a ring of `Stages` slabs of depth 64, A by its hooks and B by the copy engine.
//   The ring runs on from tile to tile, so no tile starts cold.
// - `Teams` take the tiles in turn, so that one's epilogue hides behind the next one's products. A
//   team has `Groups` warpgroups, each multiplying `Stack` x 64 rows straight from shared memory.
//
// Time goes by the bytes that a multiprocessor reads, so a tile may be lower than its team's
// products. The rest of their rows are whatever follows in the ring, and are never stored.
// A cluster of `Split` blocks may share the depth of a tile.
//
// Op provides what gemm.cuh asks of it for plain weights, except for:
//   b(batch, slab, band)    a band of warpgroup_sums.cuh over 64 of the depth, as blocks of 8 x 8
//                           padded with zeros. A slab's bands are contiguous.
//   scattered               whether A's rows come in pieces that straddle sectors
//   rows_first              whether tiles go down the rows first, so that B is read once
#pragma once

#include "packed_gemm.cuh"
#include "warpgroups.cuh"

namespace fl {

// Unless they are 0, threads that multiply get `Many` registers, and the others `Few`.
template <class Op, int Height, int BN, int Stack, int Groups, int Teams, int Loaders, int Stages,
          int Split, bool Persists, int Few, int Many, int Ahead>
FL_INLINE void warpgroup_gemm(const Op& op) {
  using T = typename Op::T;
  constexpr int band = 4 * Op::store_lanes;
  static_assert(BN % band == 0 && 64 * Stack * Groups <= Height + BN);
  static_assert(Persists ? Split == 1 : Teams == 1);
  static_assert(Teams == 1 || Loaders == 1);
  using Shares = ClusterSums<Op, Height, BN, 4 * Groups, Split>;

  // backends/cuda/warpgroup_tiling.py adds up the same sizes.
  struct Shared {
    struct {
      Tile<T, Height, 64> a;
      T b[BN][64];
    } ring[Stages];
    typename Shares::Inbox inbox;
    Barrier full[Stages], empty[Stages], turns[Teams], ready[1];
  };
  Shared& shared = *static_cast<Shared*>(swizzle_aligned_shared());

  launch_dependents();
  const uint32_t column_tiles = ceil_div(op.columns(), BN), row_tiles = ceil_div(op.rows(), Height);
  const uint32_t tiles = op.batches() * row_tiles * column_tiles;
  const uint32_t rank = blockIdx.x % Split, own = blockIdx.x / Split, clusters = gridDim.x / Split;
  const auto corner = [&](uint32_t tile) {
    const int row = (Op::rows_first ? tile : tile / column_tiles) % row_tiles * Height;
    return Corner{int(tile / column_tiles / row_tiles),
                  int((Op::rows_first ? tile / row_tiles : tile) % column_tiles * BN),
                  {row, min(row + Height, op.rows())},
                  Height == 64 * Stack * Groups && op.rows() % Height == 0,
                  op.columns() % BN == 0};
  };
  const uint32_t all_slabs = ceil_div(op.depth(), 64), first_slab = rank * all_slabs / Split;
  const uint32_t slabs = (rank + 1) * all_slabs / Split - first_slab;
  const uint32_t warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

  // Columns past the last keep whatever was there. Their sums are never stored.
  const auto fill_b = [&](const Corner& at, uint32_t slab, uint32_t slot) {
    const int bytes = 128 * band * min(BN / band, ceil_div(op.columns() - at.column, band));
    shared.full[slot].arrive_expecting(bytes);
    shared.full[slot].template copy_bulk<false>(
        shared.ring[slot].b, op.b(at.batch, first_slab + slab, at.column / band), bytes);
  };
  const bool wraps = Persists || ceil_div(all_slabs, Split) > Stages;
  const uint32_t preloaded = wraps ? min(uint32_t(Stages), slabs) : slabs;
  if (threadIdx.x == 0) open_all(shared.full, 128 + 1);
  if (threadIdx.x == 32 && wraps) open_all(shared.empty, 4 * Groups);
  if (threadIdx.x == 64 && Teams > 1) open_all(shared.turns, 4 * Groups);
  if (threadIdx.x == 64 && Split > 1) {
    open_all(shared.ready, 1);
    shared.ready->arrive_expecting(Shares::bytes_for(rank));
  }
  Split > 1 ? sync_cluster() : __syncthreads();

  // A block's slabs are numbered by `step`, in the order that they are loaded.
  if (warp < 4 * Loaders) {
    if constexpr (Few > 0) release_registers<Few>();
    if (lane == 0) {
#pragma unroll 1
      for (uint32_t slab = warp; slab < preloaded; slab += 4 * Loaders) {
        fill_b(corner(own), slab, slab);
      }
    }
#pragma unroll 1
    for (uint32_t tile = own, first = 0, step = Loaders > 1 ? warp / 4 : 0;; first += slabs) {
      const Corner at = corner(tile);
#pragma unroll 1
      for (; step < first + slabs; step += Loaders) {
        const uint32_t slot = wraps ? step % Stages : step, slab = step - first;
        if (step < Loaders) wait_for_producer();  // Here, after all that can be hoisted.
        if (wraps && step >= preloaded) {
          if (step >= Stages) shared.empty[slot].wait(step / Stages - 1);
          if (lane == 0 && warp % 4 == step / Loaders % 4) fill_b(at, slab, slot);
        }
        shared.ring[slot].a.template fill<128, Op::scattered>(
            at.rows, {int(64 * (first_slab + slab)), op.depth()},
            [&](int m, int k) { return op.a(at.batch, m, k); },
            [&](int m, int k) { return !op.has(at.batch, m, k); });
        shared.full[slot].arrive_after_copies();
      }
      if (!Persists || (tile += clusters) >= tiles) break;
    }
    commit_copies();
    wait_for_copies<0>();
    return;
  }

  if constexpr (Many > 0) acquire_registers<Many>();
  const uint32_t team = (warp / 4 - Loaders) / Groups, group = (warp / 4 - Loaders) % Groups;
  wait_for_producer();
#pragma unroll 1
  for (uint32_t turn = Teams > 1 ? team : 0; !Persists || own + turn * clusters < tiles;
       turn += Teams) {
    const Corner at = corner(own + turn * clusters);
    auto sums = [&] {
      if constexpr (Split > 1) {
        return Shares(op, at, 4 * group + warp % 4, rank);
      } else {
        return OwnSums<Op, BN, Stack, Ahead>(op, at, 64 * Stack * group + 16 * (warp % 4));
      }
    }();
    Accumulator c[Stack][BN / 8] = {};
    pin(c);
    // A barrier tells only two phases apart, so a team must not look ahead of its turn.
    if (Teams > 1 && turn > 0) shared.turns[team].wait((turn - 1) / Teams);
    const uint32_t first = turn * slabs, end = first + slabs;
#pragma unroll 1
    for (uint32_t step = first; step < end; ++step) {
      const uint32_t slot = wraps ? step % Stages : step;
      auto& stage = shared.ring[slot];
      const auto a = Descriptor::swizzled(stage.a.data[64 * Stack * group]);
      const auto b = Descriptor::in_blocks(stage.b);
      shared.full[slot].wait(wraps ? step / Stages : 0);
      begin_products();
#pragma unroll
      for (int i = 0; i < 4 * Stack; ++i) {
        start_product<T>(c[i % Stack], a.at(i % Stack * 64, i / Stack * 16),
                         b.at(0, i / Stack * 16));
      }
      commit_products();
      if constexpr (Split == 1) {
        if (step == first + slabs / 2) sums.finish_moments();
      }
      if (!wraps) continue;
      wait_for_products<1>();
      if (lane == 0 && step > first) shared.empty[(step - 1) % Stages].arrive();
    }
    if (Teams > 1 && lane == 0) shared.turns[(team + 1) % Teams].arrive();
    wait_for_products<0>();
    pin(c);
    if (Persists && lane == 0) shared.empty[(end - 1) % Stages].arrive();
    if constexpr (Split > 1) {
      sums.store(c[0], shared.inbox, *shared.ready);
    } else {
      sums.store(c);
    }
    if (!Persists) break;
  }
}

}  // namespace fl
