// C = A B' for half, bfloat and float. A is read through a hook, so this is also the convolution.
//
// A block makes a BM x BN tile with WarpsM x WarpsN x WarpsK warps, from a ring of `Stages` slices
// of depth BK, and a cluster of `Split` blocks shares the tile's depth. It is meant for problems of
// about one wave, whose time is latency plus the bytes that one multiprocessor has to read. So
// tiles are small, the ring is deep, weights are asked for while the previous kernel still runs,
// and loops stay rolled, because every launch meets a cold instruction cache.
//
// Op provides:
//   T, constant_b, store_lanes    B may be read early if constant; store_lanes divides columns()
//   rows(), columns(), depth()    depth() is a multiple of 8
//   a(batch, m, k), b(batch, n, k)    the address of 16 aligned bytes
//   has(batch, m, k)              false where A is padding, and its address is not read. (A null
//                                 address will not do: ptxas 13.0 has mistimed the test for it.)
//   store(batch, m, n, sums)      the epilogue, called once for every store_lanes columns
//   fetch(batch, m, n)            optional: loads what the epilogue needs, early enough to hide
//                                 the latency; store takes the result as a fifth argument
//   filled(batch)                 optional: nothing reads the result from that row on
// For weights in strips, it has what `Strips` asks of it in place of b(). If they are e4m3, a() may
// give e4m3 too, as bytes.
#pragma once

#include "gemm_weights.cuh"
#include "prelude.cuh"
#include "tiles.cuh"
#include "warp_sums.cuh"

namespace fl {

// For a run of a float product whose split operands gave no finite sums: one was not finite, or
// too large to be scaled. Inlined, it would take registers from the main loop.
template <int N, class Weights, class Op>
__device__ __noinline__ Lanes<float, N> sums_by_definition(Op op, int batch, int m, int n) {
  Lanes<float, N> sums = {};
#pragma unroll 1
  for (int first = 0; first < op.depth(); first += 64) {
    Lanes<float, N> part = {};
#pragma unroll 2
    for (int k = first; k < min(first + 64, op.depth()); k += 4) {
      const Lanes<float, 4> a = load_lanes_if<4>(op.has(batch, m, k), op.a(batch, m, k));
#pragma unroll
      for (int l = 0; l < N; ++l) {
        const Lanes<float, 4> b = Weights::run(op, batch, n + l, k);
#pragma unroll
        for (int i = 0; i < 4; ++i) part[l] = fmaf(a[i], b[i], part[l]);
      }
    }
#pragma unroll
    for (int l = 0; l < N; ++l) sums[l] += part[l];
  }
  return sums;
}

// Hands a block's share of a finished tile to Op, in runs of store_lanes columns.
template <class Op, class Weights, int BM, int BN, int Threads, int Split>
struct GemmEpilogue {
  static constexpr int lanes = Op::store_lanes, runs_per_row = BN / lanes;
  static constexpr int share = BM * runs_per_row / Split, rounds = ceil_div(share, Threads);
  static constexpr bool fetches = requires(const Op& op) { op.fetch(0, 0, 0); };
  static constexpr bool early = rounds <= 4;  // More would take too many registers.
  static_assert(BM * runs_per_row % Split == 0);

  const Op& op;
  int batch, first_row, first_column, rank;

  struct Run {
    int row, column, m, n;
    bool stored;
  };

  FL_INLINE Run run(int round) const {
    const uint32_t mine = round * Threads + threadIdx.x, index = rank * share + mine;
    const int row = index / runs_per_row, column = index % runs_per_row * lanes;
    const int m = first_row + row, n = first_column + column;
    return {row, column, m, n, mine < share && m < op.rows() && n < op.columns()};
  }

  FL_INLINE auto fetch(const Run& r) const {
    if constexpr (fetches) {
      return op.fetch(batch, min(r.m, op.rows() - 1), min(r.n, op.columns() - lanes));
    } else {
      return 0;
    }
  }

  FL_INLINE auto fetch_early() const {
    Lanes<decltype(fetch(run(0))), early ? rounds : 1> fetched{};
    if constexpr (early) {
#pragma unroll
      for (int round = 0; round < rounds; ++round) fetched[round] = fetch(run(round));
    }
    return fetched;
  }

  template <class Sums, class Fetched>
  FL_INLINE void store(const Sums& partials, const Fetched& fetched) const {
#pragma unroll(early ? rounds : 1)
    for (int round = 0; round < rounds; ++round) {
      const Run r = run(round);
      if (!r.stored) continue;
      auto sums = partials.template sum<lanes, Split>(r.row, r.column);
      if constexpr (same<typename Op::T, float>) {
        if (!is_finite(sums)) sums = sums_by_definition<lanes, Weights>(op, batch, r.m, r.n);
      }
      if constexpr (fetches) {
        op.store(batch, r.m, r.n, sums, early ? fetched[round] : fetch(r));
      } else {
        op.store(batch, r.m, r.n, sums);
      }
    }
  }
};

template <class T>
FL_INLINE T element_of(const T* address);

template <class Op>
using RowElement = decltype(element_of(static_cast<const Op*>(nullptr)->a(0, 0, 0)));

// The grid is one-dimensional: batches x row tiles x column tiles x Split, the last the fastest.
template <class Op, int BM, int BN, int BK, int WarpsM, int WarpsN, int WarpsK, int Stages,
          int Split>
FL_INLINE void gemm(const Op& op) {
  using T = RowElement<Op>;
  constexpr int threads = 32 * WarpsM * WarpsN * WarpsK, WM = BM / WarpsM, WN = BN / WarpsN;
  static_assert(BM % (16 * WarpsM) == 0 && BN % (8 * WarpsN) == 0, "a warp makes 16 x 8 products");
  constexpr int step = 64 / sizeof(T);
  static_assert(BK % (2 * step) == 0 && BK % (step * WarpsK) == 0 && Stages >= 2);

  using Weights = WeightSlice<Op, BN, BK>;
  struct Stage {
    Tile<T, BM, BK> a;
    Weights b;
  };
  Stage* ring = reinterpret_cast<Stage*>(dynamic_shared());
  auto& partials = *reinterpret_cast<Partials<WarpsK, BM, BN>*>(dynamic_shared());

  launch_dependents();
  const uint32_t column_tiles = ceil_div(op.columns(), BN), row_tiles = ceil_div(op.rows(), BM);
  const uint32_t tile = blockIdx.x / Split;
  const int rank = blockIdx.x % Split, batch = tile / column_tiles / row_tiles;
  const Span rows{int(tile / column_tiles % row_tiles * BM), op.rows()};
  const Span columns{int(tile % column_tiles * BN), op.columns()};
  // A block's part of the depth starts on a cache line.
  const int part = ceil_div(op.depth(), 64 * Split) * 64, slices = ceil_div(part, BK);

  const auto depth = [&](int slice) {
    return Span{rank * part + slice * BK, min((rank + 1) * part, op.depth())};
  };
  const auto fill_a = [&](int slice, int slot) {
    ring[slot].a.template fill<threads>(
        rows, depth(slice), [&](int m, int k) { return op.a(batch, m, k); },
        [&](int m, int k) { return !op.has(batch, m, k); });
  };
  const auto fill_b = [&](int slice, int slot) {
    ring[slot].b.template fill<threads>(op, batch, columns, depth(slice));
  };

  constexpr int preloaded = Op::constant_b ? Stages : 0;
#pragma unroll 1
  for (int slice = 0; slice < min(preloaded, slices); ++slice) fill_b(slice, slice);
  wait_for_producer();
  if constexpr (requires { op.filled(0); }) {
    if (op.filled(batch) <= rows.begin) return;
  }

  // Commits a group even past the end, so that the count of pending groups names a slice.
  const auto request = [&](int slice, int slot) {
    if (slice < slices) {
      fill_a(slice, slot);
      if (slice >= preloaded) fill_b(slice, slot);
    }
    commit_copies();
  };
#pragma unroll 1
  for (int slice = 0; slice < Stages - 1; ++slice) request(slice, slice);

  const GemmEpilogue<Op, Weights, BM, BN, threads, Split> epilogue{op, batch, rows.begin,
                                                                   columns.begin, rank};
  const auto fetched = epilogue.fetch_early();

  const uint32_t warp = threadIdx.x / 32;
  const int row = warp / WarpsN % WarpsM * WM, column = warp % WarpsN * WN;
  const int warp_k = warp / (WarpsM * WarpsN) % WarpsK;
  WarpSums<T, WM / 16, WN / 8> sums;
#pragma unroll 1
  for (int slice = 0, slot = 0, spare = Stages - 1; slice < slices; ++slice) {
    wait_for_copies<Stages - 2>();
    __syncthreads();
    request(slice + Stages - 1, spare);
    if constexpr (same<T, uint8_t>) {
      sums.add(ring[slot].a, row, ring[slot].b.groups + column / 8);
    } else {
      const auto b = [&](int n, int k) { return ring[slot].b.fragment(op, column, n, k); };
#pragma unroll
      for (int k = 0; k < BK; k += step * WarpsK) sums.add(ring[slot].a, row, b, k + step * warp_k);
    }
    spare = slot;
    slot = slot == Stages - 1 ? 0 : slot + 1;
  }

  __syncthreads();  // The partial sums overwrite the ring.
#pragma unroll
  for (int m = 0; m < WM / 16; ++m) {
#pragma unroll
    for (int n = 0; n < WN / 8; ++n)
      partials.put(warp_k, row + 16 * m, column + 8 * n, sums.total(m, n));
  }
  sync_blocks<Split>();
  epilogue.store(partials, fetched);
  if constexpr (Split > 1) leave_cluster();
}

}  // namespace fl
