// attention.cuh's product for half and bfloat on sm_90's warpgroups.
//
// One warpgroup fills rings of `Stages` tiles of keys and of values: by the copy engine if it is
// given tensor maps of q, k and v, and otherwise by their addresses. Each of `Groups` others takes
// 64 queries through all of them, with its weights in registers. The exponentials take about as
// long as the products, so the two must run side by side: in different groups, and within one that
// `Overlaps`, which finds one tile's weights while the last one's multiply the values. (It is
// slower to make the groups issue their products in turn.)
//
// Op provides what attention.cuh asks of it, and:
//   scale    positive if a score is only the dot product times that, and otherwise 0
//   q_start(b, h), k_start(b, h), v_start(b, h)    with maps: where a head's matrix begins
#pragma once

#include "attention.cuh"
#include "panels.cuh"

namespace fl {

// With a plain scale, peaks are kept in units of log 2, and a weight takes one instruction less.
template <class Op>
struct RunningSoftmax : Softmax {
  static constexpr float unit = Op::scale / Op::shrink * 1.44269504f;

  // Turns the scores of the upper or lower query into weights. Gives the decay of earlier ones.
  template <int N>
  FL_INLINE float advance(int lower, Accumulator (&scores)[N]) {
    const int e = 2 * lower;
    Lanes<float, 2> parts{scores[0][e], scores[0][e + 1]};
#pragma unroll
    for (int n = 2; n < 2 * N; ++n) parts[n % 2] = maximum(parts[n % 2], scores[n / 2][e + n % 2]);
    const float top = team_reduce<4>(across(parts, Max{}), Max{}), old = peak;
    peak = maximum(old, unit > 0 ? top * unit : top);
    const float base = peak == -infinity<float>() ? 0.0f : peak;
    const float decay = unit > 0 ? quick_exp2(old - base) : weight(old);
    parts = {total * decay, 0.0f};
#pragma unroll
    for (int n = 0; n < 2 * N; ++n) {
      float& x = scores[n / 2][e + n % 2];
      x = unit > 0 ? quick_exp2(fmaf(x, unit, -base)) : weight(x);
      parts[n % 2] += x;
    }
    total = across(parts, Sum{});
    return decay;
  }

  // Whether the rounding of a peak, or a product of queries that were not shrunk, may have shown.
  FL_INLINE bool is_doubtful() const {
    return (unit > 0 || Op::shrink > 1) &&
           (abs(peak) > 0x1p22f || (Op::shrink > 1 && peak != peak));
  }
};

// The queries that a block takes at one time, and their keys.
template <class Op, int BQ, int BK>
struct QueryTile {
  const Op& op;
  int b, h, first_query, begin, end;
  uint32_t steps;

  static FL_INLINE uint32_t count(const Op& op) {
    return op.batches() * op.heads() * ceil_div(op.queries(), BQ);
  }

  // Later queries go first, of several heads, if they take longer.
  FL_INLINE QueryTile(const Op& op, uint32_t number) : op(op) {
    const uint32_t tiles = ceil_div(op.queries(), BQ), heads = op.heads();
    const uint32_t lines = op.batches() * heads, share = Op::causal ? 16 : 1;
    const uint32_t start = number / (share * tiles) * share, within = number - start * tiles;
    const uint32_t abreast = min(share, lines - start), line = start + within % abreast;
    b = line / heads, h = line % heads, first_query = (tiles - 1 - within / abreast) * BQ;
    const int last = visible(BQ - 1);
    end = Op::causal ? min(ceil_div(last, causal_block) * causal_block, op.keys()) : last;
    begin = op.first(b, first_query) / BK * BK;
    steps = max(ceil_div(end - begin, BK), 1);
  }

  FL_INLINE int query(int r) const { return min(first_query + r, op.queries() - 1); }
  FL_INLINE int visible(int r) const { return min(op.visible(b, query(r)), op.keys()); }
  FL_INLINE int first_key(uint32_t step) const { return begin + int(step * BK); }
};

// backends/cuda/attention_tiling.py adds up the same sizes. `Width` is a width of the product that
// holds value_size.
template <class Op, int Groups, int BK, int Stages, int Width>
struct AttentionRings {
  static constexpr int head = ceil_div(Op::head_size, 16) * 16;

  Panels<typename Op::T, 64, Op::head_size, head> q[Groups];
  Panels<typename Op::T, BK, Op::head_size, head> k[Stages];
  Panels<typename Op::T, BK, Op::value_size, Width> v[Stages];
  Barrier q_full[Groups], k_full[Stages], v_full[Stages];
  Barrier q_empty[Groups], k_empty[Stages], v_empty[Stages];
};

// From q, k or v, by its number.
template <int Which, class Tile, class Target, class... Maps>
FL_INLINE void load_rows(const Tile& tile, Target& panels, Barrier& full, Span rows,
                         const Maps&... maps) {
  const auto& op = tile.op;
  const int b = tile.b, h = tile.h;
  if constexpr (sizeof...(maps) > 0) {
    const TensorMap* each[] = {&maps...};
    const int starts[] = {op.q_start(b, h), op.k_start(b, h), op.v_start(b, h)};
    panels.fill(full, rows, *each[Which], starts[Which]);
  } else {
    panels.fill(full, rows, [&](int j, int d) {
      return (Which == 0 ? op.q(b, h, j) : Which == 1 ? op.k(b, h, j) : op.v(b, h, j)) + d;
    });
  }
}

// A block's `round` counts its tiles, and `past` their steps so far.
template <bool Overlaps, class Op, int BQ, int BK, int Groups, int Stages, int Width, class... Maps>
FL_INLINE void load_tile(AttentionRings<Op, Groups, BK, Stages, Width>& shared,
                         const QueryTile<Op, BQ, BK>& tile, uint32_t round, uint32_t past,
                         const Maps&... maps) {
  // Keys are one step ahead of values, if they are needed so.
#pragma unroll 1
  for (uint32_t step = 0; step <= tile.steps; ++step) {
    if (const uint32_t n = past + step, slot = n % Stages; step < tile.steps) {
      if (n >= Stages) shared.k_empty[slot].wait(n / Stages - 1);
      load_rows<1>(tile, shared.k[slot], shared.k_full[slot], {tile.first_key(step), tile.end},
                   maps...);
    }
#pragma unroll 1
    for (int group = 0; group < Groups && step == 0; ++group) {
      if (round > 0) shared.q_empty[group].wait(round - 1);
      load_rows<0>(tile, shared.q[group], shared.q_full[group],
                   {tile.first_query + 64 * group, tile.op.queries()}, maps...);
    }
    if (const uint32_t own = step - Overlaps, n = past + own, slot = n % Stages; own < tile.steps) {
      if (n >= Stages) shared.v_empty[slot].wait(n / Stages - 1);
      load_rows<2>(tile, shared.v[slot], shared.v_full[slot], {tile.first_key(own), tile.end},
                   maps...);
    }
  }
}

template <bool Overlaps, bool Mapped, class Op, int BQ, int BK, int Groups, int Stages, int Width>
FL_INLINE void attend_tile(AttentionRings<Op, Groups, BK, Stages, Width>& shared,
                           const QueryTile<Op, BQ, BK>& tile, uint32_t warp, uint32_t round,
                           uint32_t past) {
  using T = typename Op::T;
  const Op& op = tile.op;
  const uint32_t group = warp / 4, lane = threadIdx.x % 32, steps = uniform(tile.steps);
  const int b = tile.b, h = tile.h, row = 16 * warp + lane / 4;
  const int ends[2] = {tile.visible(row), tile.visible(row + 8)},
            all_see = uniform(tile.visible(16 * warp));
  RunningSoftmax<Op> start{first_softmax(op, h, true)};
  if (start.unit > 0) start.peak *= 1.44269504f;
  RunningSoftmax<Op> softmax[2] = {start, start};
  Accumulator sums[Width / 8] = {}, scores[BK / 8] = {};
  Fragment weights[BK / 16];
  float decay[2];

  const auto await_keys = [&](uint32_t step) {
    if (step < steps) shared.k_full[(past + step) % Stages].wait((past + step) / Stages);
  };
  const auto start_scores = [&](uint32_t step) {
    auto& keys = shared.k[(past + step) % Stages];
    pin(scores);
    begin_products<Mapped>();
#pragma unroll
    for (int d = 0; d < shared.head; d += 16) {
      start_product<T>(scores, shared.q[group].at(d), keys.at(d), d);
    }
    commit_products();
  };
  const auto weigh = [&](uint32_t step) {
    pin(scores);
    if (lane == 0) shared.k_empty[(past + step) % Stages].arrive();
    if (lane == 0 && step + 1 == steps) shared.q_empty[group].arrive();
    const auto apply_score = [&](bool edge) {
#pragma unroll
      for (int index = 0; index < BK / 2; ++index) {
        const int n = index / 4, e = index % 4,
                  j = tile.first_key(step) + lane % 4 * 2 + 8 * n + e % 2;
        float score = scores[n][e];
        if constexpr (Op::scale == 0) {
          score = op.score(b, h, tile.query(row + e / 2 * 8), edge ? min(j, op.keys() - 1) : j,
                           score * (1.0f / Op::shrink));
        }
        scores[n][e] = edge && j >= ends[e / 2] ? -infinity<float>() : score;
      }
    };
    tile.first_key(step + 1) <= all_see ? apply_score(false) : apply_score(true);
    decay[0] = softmax[0].advance(0, scores);
    decay[1] = softmax[1].advance(1, scores);
  };
  // Two accumulators side by side already have the layout of a left operand.
  const auto hold_weights = [&] {
#pragma unroll
    for (int i = 0; i < BK / 4; ++i) {
      const Accumulator& x = scores[i / 2];
      weights[i / 4][i % 4] = narrow_pair<T>(x[i % 2 * 2], x[i % 2 * 2 + 1]);
    }
  };
  const auto rescale = [&] {
    if (!__any_sync(0xffffffff, decay[0] != 1 || decay[1] != 1)) return;
#pragma unroll
    for (int i = 0; i < Width / 2; ++i) sums[i / 4][i % 4] *= decay[i / 2 % 2];
  };
  const auto start_sums = [&](uint32_t step) {
    const auto values = Descriptor::transposed(&shared.v[(past + step) % Stages], 128 * BK);
    shared.v_full[(past + step) % Stages].wait((past + step) / Stages);
    pin(sums), pin(weights);
    begin_products<Mapped>();
#pragma unroll
    for (int j = 0; j < BK; j += 16) start_product<T>(sums, weights[j / 16], values.at(0, j));
    commit_products();
  };
  const auto finish_sums = [&](uint32_t step) {
    wait_for_products<0>();
    pin(sums), pin(weights);
    if (lane == 0) shared.v_empty[(past + step) % Stages].arrive();
  };

  shared.q_full[group].wait(round);
  await_keys(0);
  if constexpr (Overlaps) {
    start_scores(0);
    wait_for_products<0>();
    weigh(0), hold_weights(), await_keys(1);
#pragma unroll 1
    for (uint32_t step = 1; step < steps; ++step) {
      start_scores(step), start_sums(step - 1);
      wait_for_products<1>();
      // The branch in the wait for keys keeps ptxas from moving the next wait above the softmax.
      weigh(step), pin(scores), await_keys(step + 1);
      finish_sums(step - 1), hold_weights(), rescale();
    }
    start_sums(steps - 1), finish_sums(steps - 1);
  } else {
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      start_scores(step);
      wait_for_products<0>();
      weigh(step), hold_weights(), rescale(), start_sums(step), await_keys(step + 1);
      finish_sums(step);
    }
  }

  bool redoes[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const float total = team_reduce<4>(softmax[r].total, Sum{});
    float all = 0.0f;
#pragma unroll
    for (int d = 0; d < Op::value_size / 8; ++d) all += sums[d][2 * r] + sums[d][2 * r + 1];
    const int i = tile.first_query + row + 8 * r;
    // With NaN weights or none, the sums are right.
    redoes[r] = softmax[r].is_doubtful() || (total > 0 && !(abs(all) < infinity<float>()));
    const float share = __fdividef(1.0f, Op::safe && total == 0 ? 1.0f : total);
    if (i >= op.queries() || redoes[r]) continue;
#pragma unroll
    for (int d = 0; d < Op::value_size / 8; ++d) {
      op.store(b, h, i, 8 * d + lane % 4 * 2, {sums[d][2 * r] * share, sums[d][2 * r + 1] * share});
    }
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int i = tile.first_query + row + 8 * r;
    if (!redoes[r] || i >= op.queries()) continue;
#pragma unroll 1
    for (int d = lane % 4 * 2; d < Op::value_size; d += 8) {
      op.store(b, h, i, d, redo_pair(op, b, h, i, d, Op::causal ? tile.end : ends[r]));
    }
  }
}

template <class Tile, bool Persists, class Op, class Visit>
FL_INLINE void for_each_tile(const Op& op, Visit visit) {
#pragma unroll 1
  for (uint32_t number = blockIdx.x, round = 0, past = 0;; ++round) {
    const Tile tile(op, number);
    visit(tile, round, past);
    if (!Persists || (number += gridDim.x) >= Tile::count(op)) break;
    past += tile.steps;
  }
}

// The grid is one-dimensional, and its blocks take the tiles in turn if it `Persists`. Threads that
// multiply get `Many` registers and the others `Few`, if not 0.
template <class Op, int Groups, int BK, int Stages, int Width, bool Overlaps, bool Persists,
          int Few, int Many, class... Maps>
FL_INLINE void warpgroup_attention(const Op& op, const Maps&... maps) {
  using Tile = QueryTile<Op, 64 * Groups, BK>;
  constexpr bool mapped = sizeof...(maps) > 0;
  constexpr int loaders = mapped ? 1 : 128;
  static_assert(!Op::causal || causal_block % (64 * Groups) == 0);
  auto& shared =
      *static_cast<AttentionRings<Op, Groups, BK, Stages, Width>*>(swizzle_aligned_shared());

  launch_dependents();
  if (threadIdx.x == 0) open_all(shared.k_full, loaders), open_all(shared.v_full, loaders);
  if (threadIdx.x == 32) open_all(shared.k_empty, 4 * Groups), open_all(shared.v_empty, 4 * Groups);
  if (threadIdx.x == 64) open_all(shared.q_full, loaders), open_all(shared.q_empty, 4);
  if (threadIdx.x == 96) (maps.prefetch(), ...);
  __syncthreads();
  wait_for_producer();

  if (const uint32_t warp = uniform(threadIdx.x / 32); warp < 4) {
    if constexpr (Few > 0) release_registers<Few>();
    if (mapped && (warp > 0 || !is_elected())) return;
    for_each_tile<Tile, Persists>(op, [&](const Tile& tile, uint32_t round, uint32_t past) {
      load_tile<Overlaps>(shared, tile, round, past, maps...);
    });
    if constexpr (!mapped) commit_copies(), wait_for_copies<0>();
  } else {
    if constexpr (Many > 0) acquire_registers<Many>();
    for_each_tile<Tile, Persists>(op, [&](const Tile& tile, uint32_t round, uint32_t past) {
      attend_tile<Overlaps, mapped>(shared, tile, warp - 4, round, past);
    });
  }
}

}  // namespace fl
