// attention.cuh's product for half and bfloat on sm_90's warpgroups.
//
// One warpgroup fills rings of `Stages` tiles of keys and of values. Each of `Groups` others takes
// 64 queries through all of them, with its weights in registers. The exponentials take about as
// long as the products, so the two must run side by side: a group that `Overlaps` finds one tile's
// weights while the last one's multiply the values, and groups that take `Turns` issue their
// products one after another.
//
// Op provides what attention.cuh asks of it, and:
//   scale    positive if a score is only the dot product times that, and otherwise 0
#pragma once

#include "attention.cuh"
#include "warpgroups.cuh"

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

// Tiles of 64 columns side by side, which a warpgroup fills with zeros up to `Used` columns.
template <class T, int Rows, int Size, int Used>
struct Panels {
  Tile<T, Rows, 64> panel[ceil_div(Used, 64)];

  template <class Address>
  FL_INLINE void fill(Span rows, Address address) {
#pragma unroll
    for (int first = 0; first < Used; first += 64) {
      const int column = threadIdx.x % 8 * 8, row = threadIdx.x % 128 / 8;
      auto& tile = panel[first / 64];
      if (first + 64 > Used && first + column >= Used) continue;
      if (rows.begin + Rows > rows.end) {
        tile.template fill<128>(rows, {first, Size}, address);
        continue;
      }
#pragma unroll
      for (int r = 0; r < Rows; r += 16) {  // With no bounds to mind, offsets are constants.
        const T* from = address(rows.begin + row + r, min(first + column, Size - 8));
        copy_async(tile.at(row, column) + 64 * r, from, first + column >= Size);
      }
    }
  }

  FL_INLINE uint64_t at(int column) {
    return Descriptor::swizzled(panel).at(column / 64 * Rows, column % 64);
  }
};

// The grid is one-dimensional: batches x heads x query tiles. `Width` is a width of the product
// that holds value_size. Threads that multiply get `Many` registers and the others `Few`, if not 0.
template <class Op, int Groups, int BK, int Stages, int Width, bool Overlaps, bool Turns, int Few,
          int Many>
FL_INLINE void warpgroup_attention(const Op& op) {
  using T = typename Op::T;
  constexpr int BQ = 64 * Groups, head = ceil_div(Op::head_size, 16) * 16;
  static_assert(!Op::causal || causal_block % BQ == 0);

  // backends/cuda/attention_tiling.py adds up the same sizes.
  struct Shared {
    Panels<T, 64, Op::head_size, head> q[Groups];
    Panels<T, BK, Op::head_size, head> k[Stages];
    Panels<T, BK, Op::value_size, Width> v[Stages];
    Barrier k_full[Stages], v_full[Stages], k_empty[Stages], v_empty[Stages], turns[Groups];
  };
  Shared& shared = *static_cast<Shared*>(swizzle_aligned_shared());

  launch_dependents();
  // Later queries go first, of all heads, if they take longer.
  const uint32_t tiles = ceil_div(op.queries(), BQ), heads = op.heads();
  const uint32_t lines = op.batches() * heads, share = Op::causal ? 16 : 1;
  const uint32_t start = blockIdx.x / (share * tiles) * share, within = blockIdx.x - start * tiles;
  const uint32_t abreast = min(share, lines - start), line = start + within % abreast;
  const int b = line / heads, h = line % heads, first_query = (tiles - 1 - within / abreast) * BQ;
  const uint32_t warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) open_all(shared.k_full, 128), open_all(shared.v_full, 128);
  if (threadIdx.x == 32) open_all(shared.k_empty, 4 * Groups), open_all(shared.v_empty, 4 * Groups);
  if (threadIdx.x == 64 && Turns) open_all(shared.turns, 4);
  __syncthreads();
  wait_for_producer();

  const auto query = [&](int r) { return min(first_query + r, op.queries() - 1); };
  const auto visible = [&](int r) { return min(op.visible(b, query(r)), op.keys()); };
  const int last = visible(BQ - 1);
  const int end = Op::causal ? min(ceil_div(last, causal_block) * causal_block, op.keys()) : last;
  const int begin = op.first(b, first_query);
  const uint32_t steps = uniform(max(ceil_div(end - begin, BK), 1));
  const auto first_key = [&](uint32_t step) { return begin + int(step * BK); };

  if (warp < 4) {
    if constexpr (Few > 0) release_registers<Few>();
#pragma unroll 1
    for (int group = 0; group < Groups; ++group) {
      shared.q[group].fill({first_query + 64 * group, op.queries()},
                           [&](int i, int d) { return op.q(b, h, i) + d; });
    }
    // Keys are one step ahead of values, as they are needed.
#pragma unroll 1
    for (uint32_t step = 0; step <= steps; ++step) {
      if (const uint32_t slot = step % Stages; step < steps) {
        if (step >= Stages) shared.k_empty[slot].wait(step / Stages - 1);
        shared.k[slot].fill({first_key(step), end},
                            [&](int j, int d) { return op.k(b, h, j) + d; });
        shared.k_full[slot].arrive_after_copies();
      }
      if (const uint32_t own = step - Overlaps, slot = own % Stages; own < steps) {
        if (own >= Stages) shared.v_empty[slot].wait(own / Stages - 1);
        shared.v[slot].fill({first_key(own), end}, [&](int j, int d) { return op.v(b, h, j) + d; });
        shared.v_full[slot].arrive_after_copies();
      }
    }
    commit_copies();
    wait_for_copies<0>();
    return;
  }

  if constexpr (Many > 0) acquire_registers<Many>();
  const uint32_t group = warp / 4 - 1;
  const int top = 16 * (warp - 4), row = top + lane / 4;
  const int ends[2] = {visible(row), visible(row + 8)}, all_see = uniform(visible(top));
  RunningSoftmax<Op> softmax[2] = {{{-infinity<float>(), 0.0f}}, {{-infinity<float>(), 0.0f}}};
  Accumulator sums[Width / 8] = {}, scores[BK / 8] = {};
  Fragment weights[BK / 16];
  float decay[2];

  const auto await_keys = [&](uint32_t step) {
    if (step < steps) shared.k_full[step % Stages].wait(step / Stages);
  };
  const auto start_scores = [&](uint32_t step) {
    auto& keys = shared.k[step % Stages];
    if (Turns && step + group > 0) shared.turns[group].wait(step - (group == 0));
    pin(scores);
    begin_products();
#pragma unroll
    for (int d = 0; d < head; d += 16) {
      start_product<T>(scores, shared.q[group].at(d), keys.at(d), d);
    }
    commit_products();
  };
  const auto pass_turn = [&] {
    if (Turns && lane == 0) shared.turns[(group + 1) % Groups].arrive();
  };
  const auto weigh = [&](uint32_t step) {
    pin(scores);
    if (lane == 0) shared.k_empty[step % Stages].arrive();
    const auto apply_score = [&](bool edge) {
#pragma unroll
      for (int index = 0; index < BK / 2; ++index) {
        const int n = index / 4, e = index % 4, j = first_key(step) + lane % 4 * 2 + 8 * n + e % 2;
        float score = scores[n][e];
        if constexpr (Op::scale == 0) {
          score = op.score(b, h, query(row + e / 2 * 8), edge ? min(j, op.keys() - 1) : j,
                           score * (1.0f / Op::shrink));
        }
        scores[n][e] = edge && j >= ends[e / 2] ? -infinity<float>() : score;
      }
    };
    first_key(step + 1) <= all_see ? apply_score(false) : apply_score(true);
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
    const auto values = Descriptor::transposed(&shared.v[step % Stages], 128 * BK);
    shared.v_full[step % Stages].wait(step / Stages);
    pin(sums), pin(weights);
    begin_products();
#pragma unroll
    for (int j = 0; j < BK; j += 16) start_product<T>(sums, weights[j / 16], values.at(0, j));
    commit_products();
  };
  const auto finish_sums = [&](uint32_t step) {
    wait_for_products<0>();
    pin(sums), pin(weights);
    if (lane == 0) shared.v_empty[step % Stages].arrive();
  };

  await_keys(0);
  if constexpr (Overlaps) {
    start_scores(0), pass_turn();
    wait_for_products<0>();
    weigh(0), hold_weights(), await_keys(1);
#pragma unroll 1
    for (uint32_t step = 1; step < steps; ++step) {
      start_scores(step), start_sums(step - 1), pass_turn();
      wait_for_products<1>();
      // The branch in the wait for keys keeps ptxas from moving the next wait above the softmax.
      weigh(step), pin(scores), await_keys(step + 1);
      finish_sums(step - 1), hold_weights(), rescale();
    }
    start_sums(steps - 1), finish_sums(steps - 1);
  } else {
#pragma unroll 1
    for (uint32_t step = 0; step < steps; ++step) {
      start_scores(step), pass_turn();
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
    const int i = first_query + row + 8 * r;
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
    const int i = first_query + row + 8 * r;
    if (!redoes[r] || i >= op.queries()) continue;
#pragma unroll 1
    for (int d = lane % 4 * 2; d < Op::value_size; d += 8) {
      op.store(b, h, i, d, redo_pair(op, b, h, i, d, Op::causal ? end : ends[r]));
    }
  }
}

}  // namespace fl
