// softmax(score(q k')) v in one pass over the keys, for half, bfloat and float.
//
// A block has QueryWarps x KeyWarps warps. Each takes 16 queries, and `WarpKeys` of the keys in
// every step, and keeps a running softmax of its own; those of one query are merged at the end.
// Large problems stack warps along the queries, to reuse K and V. Small ones spread them along the
// keys, which fills more multiprocessors and leaves each warp one short step. Where queries are
// few and keys many, a cluster of `Split` blocks shares the keys too.
//
// Op provides:
//   T, head_size, value_size        sizes are multiples of 8, up to 256
//   heads(), queries(), keys()
//   q(b, h, i), k(b, h, j), v(b, h, j)    the address of a contiguous row, aligned to 16 bytes
//   visible(b, i)                   the first key hidden from query i; does not decrease with i
//   first(b, i)                     `score` hides the keys before it; does not decrease either
//   score(b, h, i, j, dot)          scales and masks
//   has_sinks, sink(h)              the score of a further key, whose value is zero; or -inf
//   safe                            a query with only -inf gives zeros, and not NaN
//   causal                          the hidden keys are real, unlike those past the end of a cache
//   shrink                          a power of two that divides the queries
//   store(b, h, i, d, pair)         the epilogue, called once for every two columns
#pragma once

#include "attention_float.cuh"
#include "attention_mma.cuh"
#include "prelude.cuh"

namespace fl {

// The softmax of one query so far: `total` is the sum of exp(score - peak).
struct Softmax {
  float peak, total;

  // Subtracts before it scales, or the lowest float, a common mask, would become -inf. The
  // subtraction must not fuse with the score's own product: the peak has to cancel exactly.
  FL_INLINE float weight(float score) const {
    return quick_exp2(__fsub_rn(score, peak == -infinity<float>() ? 0.0f : peak) * 1.44269504f);
  }
};

// Before any key. Of the warps that share a query, one `counts` its sink, and one lane of that.
template <class Op>
FL_INLINE Softmax first_softmax(const Op& op, int h, bool counts) {
  if (!Op::has_sinks || !counts) return {-infinity<float>(), 0.0f};
  return {op.sink(h), threadIdx.x % 4 == 0 ? 1.0f : 0.0f};
}

// Turns the scores of a lane's upper or lower query into weights, and rescales what came before.
// The four lanes of a query agree on the peak, and each keeps its own part of the total.
template <int N, int D>
FL_INLINE void advance_softmax(Softmax& softmax, int lower, Accumulator (&scores)[N],
                               Accumulator (&sums)[D]) {
  const int e = 2 * lower;
  Lanes<float, N> terms;
#pragma unroll
  for (int n = 0; n < N; ++n) terms[n] = maximum(scores[n][e], scores[n][e + 1]);
  const float old_peak = softmax.peak;
  softmax.peak = maximum(old_peak, team_reduce<4>(across(terms, Max{}), Max{}));
#pragma unroll
  for (int n = 0; n < N; ++n) {
    scores[n][e] = softmax.weight(scores[n][e]);
    scores[n][e + 1] = softmax.weight(scores[n][e + 1]);
    terms[n] = scores[n][e] + scores[n][e + 1];
  }
  const float decay = softmax.weight(old_peak);
  softmax.total = softmax.total * decay + across(terms, Sum{});
#pragma unroll
  for (int d = 0; d < D; ++d) sums[d][e] *= decay, sums[d][e + 1] *= decay;
}

// The softmax over the keys of all these.
template <int Parts>
FL_INLINE Softmax merged(const Softmax (&parts)[Parts]) {
  Softmax all{parts[0].peak, 0.0f};
#pragma unroll
  for (int i = 1; i < Parts; ++i) all.peak = maximum(all.peak, parts[i].peak);
#pragma unroll
  for (int i = 0; i < Parts; ++i) all.total += parts[i].total * all.weight(parts[i].peak);
  return all;
}

// The peak alone weighs 1, so the floor only matters when every score is -inf.
template <bool Safe>
FL_INLINE float divisor_of(const Softmax& all) {
  return Safe ? maximum(all.total, 1.0f) : all.total;
}

// Divides the queries that have just arrived.
template <int Threads, int Shrink, class T, int Rows, int Columns>
FL_INLINE void shrink_queries(Tile<T, Rows, Columns>& q) {
  if constexpr (Shrink > 1) {
    constexpr int chunk = 16 / sizeof(T), chunks = Columns / chunk;
    for (uint32_t index = threadIdx.x; index < Rows * chunks; index += Threads) {
      T* run = q.at(index / chunks, index % chunks * chunk);
      Lanes<float, chunk> x = load_lanes<chunk>(run);
#pragma unroll
      for (int i = 0; i < chunk; ++i) x[i] *= 1.0f / Shrink;
      store_lanes<chunk>(run, x);
    }
    __syncthreads();
  }
}

// N columns of one query's result by the definition, for when the online softmax gives no finite
// ones. Its sums may overflow before they are divided, and an infinite value gives NaN just where
// its final weight is zero. A model that writes attention out, which is not `safe`, has rounded
// that weight to T. The keys from `visible` to `end` weigh zero.
template <class Op, int N, class T, class Key, class Value, class Score>
FL_INLINE Lanes<float, N> attend_directly(const T* q, Key k, Value v, Score score, float sink,
                                          int visible, int end) {
  Softmax softmax{sink, Op::has_sinks ? 1.0f : 0.0f};
  Lanes<float, N> sums = {};
#pragma unroll 1
  for (int pass = 0; pass < 2; ++pass) {
#pragma unroll 1
    for (int j = 0; j < end; ++j) {
      float dot = 0.0f;
#pragma unroll 1
      for (int d = 0; d < Op::head_size; d += 4) {
        const Lanes<float, 4> left = load_lanes<4>(q + d), right = load_lanes<4>(k(j) + d);
#pragma unroll
        for (int i = 0; i < 4; ++i) dot = fmaf(left[i] * (1.0f / Op::shrink), right[i], dot);
      }
      const float scored = j < visible ? score(j, dot) : -infinity<float>();
      if (pass == 0) {
        const Softmax old = softmax;
        softmax.peak = maximum(old.peak, scored);
        softmax.total = fmaf(old.total, softmax.weight(old.peak), softmax.weight(scored));
      } else {
        const bool is_idle = Op::safe && softmax.total == 0;
        const float share = is_idle ? 0 : exp(scored - softmax.peak) * __fdividef(1, softmax.total);
        const float weight = Op::safe ? share : widen(narrow<T>(share));
        const Lanes<float, N> value = load_lanes<N>(v(j));
#pragma unroll
        for (int i = 0; i < N; ++i) sums[i] = fmaf(weight, value[i], sums[i]);
      }
    }
  }
  return sums;
}

// Under a causal mask, an infinity or a NaN in a hidden value gives NaN as far back as the start of
// its block of keys. The block is that of PyTorch's flash attention, whatever our tiles are.
constexpr int causal_block = 128;

// Whether this thread's part of the values from `begin` to `end`, within a block, is finite.
template <int Threads, class Op>
FL_INLINE bool has_finite_values(const Op& op, int b, int h, int begin, int end) {
  constexpr int chunks = Op::value_size / 8;
  bool finite = true;
#pragma unroll 8
  for (int first = 0; first < causal_block * chunks; first += Threads) {
    const uint32_t index = first + threadIdx.x % Threads;
    const int j = begin + index / chunks;
    finite &= is_finite(load_lanes_if<8>(j < end, op.v(b, h, j) + index % chunks * 8));
  }
  return finite;
}

// With NaN weights or none, sums are right as they are.
template <int Parts>
FL_INLINE bool has_weights(const Softmax (&parts)[Parts]) {
  float total = 0.0f;
  for (const Softmax& part : parts) total += part.total;
  return total > 0;
}

template <class Op>
__device__ __noinline__ Lanes<float, 2> redo_pair(Op op, int b, int h, int i, int d, int end) {
  return attend_directly<Op, 2>(
      op.q(b, h, i), [&](int j) { return op.k(b, h, j); }, [&](int j) { return op.v(b, h, j) + d; },
      [&](int j, float dot) { return op.score(b, h, i, j, dot); }, op.sink(h),
      min(op.visible(b, i), end), end);
}

// Replaces the partial sums of a block's queries. Inlined, it would change how the registers of the
// main loop are allocated.
template <class Op, int Queries, int Parts, class Sums>
__device__ __noinline__ void redo_queries(Op op, const Softmax (&softmaxes)[Queries][Parts],
                                          Sums& partials, int b, int h, int first, int reach) {
  constexpr int chunks = Op::value_size / 8;
#pragma unroll 1
  for (int index = threadIdx.x; index < Queries * chunks; index += 2 * Queries * Parts) {
    const int r = index / chunks, d = index % chunks * 8, i = first + r;
    if (i >= op.queries() || !has_weights(softmaxes[r])) continue;
    const int visible = min(op.visible(b, i), op.keys());
    const Lanes<float, 8> result = attend_directly<Op, 8>(
        op.q(b, h, i), [&](int j) { return op.k(b, h, j); },
        [&](int j) { return op.v(b, h, j) + d; },
        [&](int j, float dot) { return op.score(b, h, i, j, dot); }, op.sink(h), visible,
        Op::causal ? reach : visible);
    for (int part = 0; part < Parts; ++part) {
      store_lanes<8>(&partials.data[part][r][d], part == 0 ? result : splat<8>(0.0f));
    }
  }
}

struct FirstQuery {
  int b, h, i;
};

// A block adds up its own parts, and then takes an even share of the cluster's sums. Another
// block's memory is far, so all is asked of it at once.
template <int Threads, int Split, class Op, int Parts, int Queries, int Columns>
FL_INLINE void store_from_cluster(const Op& op, Partials<Parts, Queries, Columns>& partials,
                                  const Softmax (&softmaxes)[Queries], FirstQuery first) {
  constexpr int runs = Op::value_size / 4;
  const uint32_t count = min(Queries, op.queries() - first.i) * runs;
  if constexpr (Parts > 1) {
    __syncthreads();
#pragma unroll 4
    for (uint32_t n = threadIdx.x; n < count; n += Threads) {
      const int r = n / runs, d = n % runs * 4;
      store_lanes<4>(&partials.data[0][r][d], partials.template sum<4>(r, d));
    }
  }
  sync_cluster();
  const uint32_t share = ceil_div(count, Split), begin = blockIdx.x % Split * share;
#pragma unroll 1
  for (uint32_t n = begin + threadIdx.x; n < min(begin + share, count); n += Threads) {
    const int r = n / runs, i = first.i + r, d = n % runs * 4;
    Softmax parts[Split];
    Lanes<float, 4> terms[Split], sums = {};
#pragma unroll
    for (int block = 0; block < Split; ++block) {
      parts[block] = *in_block(&softmaxes[r], block);
      terms[block] = load_lanes<4>(in_block(&partials.data[0][r][d], block));
    }
    const Softmax all = merged(parts);
#pragma unroll
    for (int e = 0; e < 4 * Split; ++e) {
      sums[e % 4] = fmaf(terms[e / 4][e % 4], all.weight(parts[e / 4].peak), sums[e % 4]);
    }
    const float factor = __fdividef(1.0f, divisor_of<Op::safe>(all));
#pragma unroll
    for (int e = 0; e < 4; e += 2) {
      Lanes<float, 2> pair{sums[e] * factor, sums[e + 1] * factor};
      if (!is_finite(pair) && all.total > 0) {
        pair = redo_pair(op, first.b, first.h, i, d + e, min(op.visible(first.b, i), op.keys()));
      }
      op.store(first.b, first.h, i, d + e, pair);
    }
  }
  leave_cluster();
}

// The grid is one-dimensional: batches x heads x query tiles x Split, the last the fastest.
template <class Op, int QueryWarps, int KeyWarps, int WarpKeys, int Split>
FL_INLINE void attention(const Op& op) {
  using T = typename Op::T;
  constexpr int threads = 32 * QueryWarps * KeyWarps, BQ = 16 * QueryWarps,
                BK = KeyWarps * WarpKeys;
  constexpr int head = ceil_div(Op::head_size, 16) * 16, value = ceil_div(Op::value_size, 16) * 16;
  static_assert(Split == 1 || !Op::causal);
  static_assert(WarpKeys % 16 == 0 && Op::head_size % 8 == 0 && Op::value_size % 8 == 0);

  struct Shared {
    Softmax softmaxes[BQ][KeyWarps], block[BQ];
    union {
      struct {
        Tile<T, BQ, head> q;
        Tile<T, BK, head> k;
        Tile<T, BK, value> v;
      } tiles;
      Partials<KeyWarps, BQ, value> partials;
    };
  };
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());

  launch_dependents();
  // Later queries go first: under a causal mask they take longest.
  const uint32_t tiles = ceil_div(op.queries(), BQ), heads = op.heads();
  const uint32_t tile = blockIdx.x / Split;
  const int b = tile / tiles / heads, h = tile / tiles % heads, rank = blockIdx.x % Split;
  const int first_query = (tiles - 1 - tile % tiles) * BQ;
  const int warp_q = threadIdx.x / 32 % QueryWarps,
            warp_k = threadIdx.x / 32 / QueryWarps % KeyWarps;
  const int row = 16 * warp_q + threadIdx.x % 32 / 4;
  const auto query = [&](int r) { return min(first_query + r, op.queries() - 1); };
  const auto visible = [&](int r) { return min(op.visible(b, query(r)), op.keys()); };
  wait_for_producer();

  const int end = visible(BQ - 1), ends[2] = {visible(row), visible(row + 8)};
  // Steps lie at fixed places, so that a query's bits do not depend on the others of its tile.
  const int lowest = min(op.first(b, first_query), max(end - 1, 0));
  const int begin = (lowest / (Split * BK) * Split + rank) * BK;
  const auto request_keys = [&](int key) {
    shared.tiles.k.template fill<threads>({key, end}, {0, Op::head_size},
                                          [&](int j, int d) { return op.k(b, h, j) + d; });
    commit_copies();
  };
  const auto request_values = [&](int key) {
    shared.tiles.v.template fill<threads>({key, end}, {0, Op::value_size},
                                          [&](int j, int d) { return op.v(b, h, j) + d; });
    commit_copies();
  };
  if (begin < end) {
    shared.tiles.q.template fill<threads>({first_query, op.queries()}, {0, Op::head_size},
                                          [&](int i, int d) { return op.q(b, h, i) + d; });
    request_keys(begin);
    request_values(begin);
  }

  const int reach = Op::causal ? min(ceil_div(end, causal_block) * causal_block, op.keys()) : end;
  const bool hides_finite = end == reach || has_finite_values<threads>(op, b, h, end, reach);

  const Softmax start = first_softmax(op, h, warp_k == 0 && rank == 0);
  Softmax softmax[2] = {start, start};
  Accumulator sums[value / 8] = {};
  // Values arrive while the keys are in use, and the next keys while the values are.
#pragma unroll 1
  for (int key = begin; key < end; key += Split * BK) {
    key == begin ? wait_for_copies<1>() : wait_for_copies<0>();
    __syncthreads();
    key > begin ? request_values(key) : shrink_queries<threads, Op::shrink>(shared.tiles.q);

    Accumulator scores[WarpKeys / 8] = {};
    add_dots(scores, shared.tiles.q, 16 * warp_q, shared.tiles.k, warp_k * WarpKeys);
    const int first_key = key + warp_k * WarpKeys;
    const auto apply_score = [&](bool edge) {
#pragma unroll
      for (int index = 0; index < WarpKeys / 2; ++index) {
        const int n = index / 4, e = index % 4, j = first_key + threadIdx.x % 4 * 2 + 8 * n + e % 2;
        const float score =
            op.score(b, h, query(row + e / 2 * 8), edge ? min(j, end - 1) : j, scores[n][e]);
        scores[n][e] = edge && j >= ends[e / 2] ? -infinity<float>() : score;
      }
    };
    first_key + WarpKeys <= ends[0] ? apply_score(false) : apply_score(true);

    wait_for_copies<0>();
    __syncthreads();
    if (key + Split * BK < end) request_keys(key + Split * BK);
    advance_softmax(softmax[0], 0, scores, sums);
    advance_softmax(softmax[1], 1, scores, sums);
    add_values(sums, scores, shared.tiles.v, warp_k * WarpKeys);
  }

#pragma unroll
  for (int r = 0; r < 2; ++r) {
    softmax[r].total = team_reduce<4>(softmax[r].total, Sum{});
    if (threadIdx.x % 4 == 0) shared.softmaxes[row + 8 * r][warp_k] = softmax[r];
  }
  __syncthreads();  // Also frees the tiles, which the partial sums overwrite.
  // What makes this warp's sums its share of the result or, in a cluster, of the block's sums.
  const auto factor_of = [&](int r) {
    const Softmax block = merged(shared.softmaxes[row + 8 * r]);
    if (Split > 1 && warp_k == 0 && threadIdx.x % 4 == 0) shared.block[row + 8 * r] = block;
    const float weight = block.weight(softmax[r].peak);
    return Split > 1 ? weight : __fdividef(weight, divisor_of<Op::safe>(block));
  };
  const float upper = factor_of(0), lower = factor_of(1);
  Accumulator all = {};
#pragma unroll
  for (int d = 0; d < Op::value_size / 8; ++d) {
    const Accumulator& c = sums[d];
#pragma unroll
    for (int e = 0; e < 4; ++e) all[e] = d == 0 ? c[e] : all[e] + c[e];
    shared.partials.put(warp_k, 16 * warp_q, 8 * d,
                        {c[0] * upper, c[1] * upper, c[2] * lower, c[3] * lower});
  }
  if constexpr (Split > 1) {
    return store_from_cluster<threads, Split>(op, shared.partials, shared.block,
                                              {b, h, first_query});
  } else if (__syncthreads_or(!hides_finite || !is_finite(all))) {
    redo_queries(op, shared.softmaxes, shared.partials, b, h, first_query, reach);
    __syncthreads();
  }

  // A team of threads stores one query, at least a 32-byte sector at a time.
  constexpr int team = KeyWarps < 4 ? 8 : 2 * KeyWarps;
#pragma unroll 1
  for (int r = threadIdx.x / team; r < min(BQ, op.queries() - first_query); r += threads / team) {
#pragma unroll
    for (int first = 0; first < Op::value_size; first += 2 * team) {
      const int d = first + threadIdx.x % team * 2;
      if (first + 2 * team <= Op::value_size || d < Op::value_size) {
        op.store(b, h, first_query + r, d, shared.partials.template sum<2>(r, d));
      }
    }
  }
}

}  // namespace fl
