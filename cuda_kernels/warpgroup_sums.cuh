// The way from a warpgroup's accumulators to the epilogue.
//
// A thread's sums are two of every 8 columns. But the weight is packed with every band of
// 4 x store_lanes columns shuffled, so that they are runs of the result. They need no transpose.
#pragma once

#include "barriers.cuh"
#include "row_moments.cuh"

namespace fl {

struct Corner {
  int batch, column;
  Span rows;
  bool has_all_rows, has_all_columns;  // Where they are constants, the tests for edges go.
};

// A thread's sums in a band, for its upper or its lower row.
template <int N, int Strips>
FL_INLINE Lanes<float, N> run_of(const Accumulator (&c)[Strips], int band, int lower) {
  Lanes<float, N> run;
#pragma unroll
  for (int i = 0; i < N; ++i) run[i] = c[band * N / 2 + i / 2][2 * lower + i % 2];
  return run;
}

// For a group norm: the mean and the variance of each `Width` columns of a run, over the 8 rows
// that a warp has. Op is as row_moments.cuh says, with `patch_width`, and with a variance
// `patches` after its mean.
template <int Width, int N>
FL_INLINE Lanes<float, 2 * N / Width> patch_moments(const Lanes<float, N>& x) {
  const auto average = [](const Lanes<float, Width>& terms) {
    float total = across(terms, Sum{}) * (0.125f / Width);
#pragma unroll
    for (int step = 4; step < 32; step *= 2) total += __shfl_xor_sync(0xffffffff, total, step);
    return total;
  };
  Lanes<float, 2 * N / Width> moments;
#pragma unroll
  for (int patch = 0; patch < N / Width; ++patch) {
    Lanes<float, Width> own;
#pragma unroll
    for (int i = 0; i < Width; ++i) own[i] = x[patch * Width + i];
    const float mean = average(own);
#pragma unroll
    for (int i = 0; i < Width; ++i) own[i] = (own[i] - mean) * (own[i] - mean);
    moments[2 * patch] = mean, moments[2 * patch + 1] = average(own);
  }
  return moments;
}

// Where a run goes in the result.
template <class Op>
struct RunPlace {
  static constexpr int lanes = Op::store_lanes;

  const Op& op;
  const Corner& at;
  int row, band;  // The first is that of the warp's first lanes.

  FL_INLINE int m() const { return at.rows.begin + row + threadIdx.x % 32 / 4; }
  FL_INLINE int n() const { return at.column + (4 * band + threadIdx.x % 4) * lanes; }
  FL_INLINE bool is_stored() const {
    return (at.has_all_rows || m() < at.rows.end) && (at.has_all_columns || n() < op.columns());
  }
  FL_INLINE auto fetch() const {
    return op.fetch(at.batch, min(m(), at.rows.end - 1), min(n(), op.columns() - lanes));
  }

  // The whole warp must call.
  FL_INLINE void store(const auto& sums, const typename Op::Fetched& fetched) const {
    if constexpr (requires { op.measured(0, 0, 0); }) {
      Lanes<float, lanes> run{};
      if (is_stored()) run = op.store(at.batch, m(), n(), sums, fetched);
      if constexpr (requires { Op::patch_width; }) {
        // Each row's lane stores one of them.
        const auto moments = patch_moments<Op::patch_width>(run);
        const int own = threadIdx.x % 32 / 4, count = 2 * lanes / Op::patch_width;
        float moment = moments[0];
#pragma unroll
        for (int i = 1; i < count; ++i) moment = own == i ? moments[i] : moment;
        if (is_stored() && own < count) {
          op.measured(at.batch, m(), n() + own / 2 * Op::patch_width)[own % 2 * Op::patches] =
              moment;
        }
      } else {
        const Lanes<float, 2> moments = band_moments(run);
        if (is_stored() && threadIdx.x % 4 == 0) {
          store_lanes<2>(op.measured(at.batch, m(), n()), moments);
        }
      }
    } else if (is_stored()) {
      op.store(at.batch, m(), n(), sums, fetched);
    }
  }
};

// For a block that has the whole depth. Reads start `Ahead` bands early, the first of them before
// the products do.
template <class Op, int BN, int Stack, int Ahead>
struct OwnSums {
  static constexpr int lanes = Op::store_lanes, bands = BN / (4 * lanes), runs = 2 * Stack;

  const Op& op;
  const Corner& at;
  int row;
  typename Op::Fetched fetched[Ahead][runs];
  RowMoments<Op> parts[runs];
  Moments moments[runs] = {};

  FL_INLINE OwnSums(const Op& op, const Corner& at, int row) : op(op), at(at), row(row) {
#pragma unroll
    for (int band = 0; band < Ahead; ++band) fetch(band);
#pragma unroll
    for (int run = 0; run < runs; ++run) {
      parts[run].fetch(op, at.batch, min(place(0, run).m(), at.rows.end - 1));
    }
  }

  // For when the products are under way, and wait for memory.
  FL_INLINE void finish_moments() {
#pragma unroll
    for (int run = 0; run < runs; ++run) moments[run] = parts[run].whole();
  }

  FL_INLINE RunPlace<Op> place(int band, int run) const {
    return {op, at, row + run / 2 * 64 + run % 2 * 8, band};
  }

  FL_INLINE void fetch(int band) {
#pragma unroll
    for (int run = 0; run < runs; ++run) fetched[band % Ahead][run] = place(band, run).fetch();
  }

  FL_INLINE void store(const Accumulator (&c)[Stack][BN / 8]) {
#pragma unroll
    for (int band = 0; band < bands; ++band) {
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        const Normalised<lanes> sums{run_of<lanes>(c[run / 2], band, run % 2), moments[run]};
        place(band, run).store(sums, fetched[band % Ahead][run]);
      }
      if (band + Ahead < bands) fetch(band + Ahead);
    }
  }
};

// For a cluster. An item is one run of each lane of a warp, and the blocks take the items in turn.
// Each sends its sums to their owner, which is a shorter wait than to publish them and be read.
template <class Op, int Height, int BN, int Warps, int Split>
struct ClusterSums {
  static constexpr int lanes = Op::store_lanes, piece = lanes < 4 ? lanes : 4;
  static constexpr int senders = ceil_div(Height, 16), runs = BN / (2 * lanes);
  static constexpr int items = runs * senders, share = ceil_div(items, Split);
  static constexpr int rounds = ceil_div(share, Warps);

  struct alignas(16) Inbox {
    float sums[Split > 1 ? share * Split * lanes / piece : 1][Split > 1 ? 32 : 1][piece];

    FL_INLINE float* at(uint32_t local, uint32_t from, int i) {
      return sums[(local * Split + from) * (lanes / piece) + i / piece][threadIdx.x % 32];
    }
  };

  static FL_INLINE int bytes_for(int rank) {
    return ceil_div(items - rank, Split) * Split * 32 * lanes * sizeof(float);
  }

  const Op& op;
  const Corner& at;
  uint32_t warp, rank;
  typename Op::Fetched fetched[rounds];

  FL_INLINE ClusterSums(const Op& op, const Corner& at, uint32_t warp, uint32_t rank)
      : op(op), at(at), warp(warp), rank(rank) {
#pragma unroll
    for (int round = 0; round < rounds; ++round) fetched[round] = place(round).fetch();
  }

  FL_INLINE uint32_t item(int round) const { return (round * Warps + warp) * Split + rank; }

  FL_INLINE RunPlace<Op> place(int round) const {
    const uint32_t run = item(round) / senders;
    return {op, at, int(item(round) % senders * 16 + run % 2 * 8), int(run / 2)};
  }

  FL_INLINE void store(const Accumulator (&c)[BN / 8], Inbox& inbox, Barrier& ready) {
    if (warp < senders) {
#pragma unroll
      for (int run = 0; run < runs; ++run) {
        const uint32_t sent = run * senders + warp;
        const Lanes<float, lanes> sums = run_of<lanes>(c, run / 2, run % 2);
#pragma unroll
        for (int i = 0; i < lanes; i += piece) {
          ready.template send<piece>(sent % Split, inbox.at(sent / Split, rank, i), &sums[i]);
        }
      }
    }
    ready.wait(0);
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      if (items % (Warps * Split) != 0 && item(round) >= items) break;
      Lanes<float, lanes> total;
#pragma unroll
      for (int i = 0; i < Split * lanes; i += piece) {
        const auto term = load_lanes<piece>(inbox.at(round * Warps + warp, i / lanes, i % lanes));
#pragma unroll
        for (int l = 0; l < piece; ++l) {
          total[i % lanes + l] = i < lanes ? term[l] : total[i % lanes + l] + term[l];
        }
      }
      place(round).store(total, fetched[round]);
    }
  }
};

}  // namespace fl
