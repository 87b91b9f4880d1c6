// A recurrent layer over all its steps, for one row of the batch.
//
// Eight threads share a unit, and each holds its part of that unit's weights in registers. A
// cluster of `Blocks` takes 32 units a block, and meets once a step to read the others' outputs.
// Without clusters, one block takes them in `Rounds`, and reads its weights again for each.
//
// Op provides:
//   steps(), gates, width, parts, reverse    `parts` of the state, of which the first is the output
//   input(step, row, gate, unit), weight(gate, unit, k), bias(gate, unit), initial(part, row, unit)
//   advance(inputs, sums, state)             the next state
//   store(step, row, unit, x)                the last of a second part goes after the last step
#pragma once

#include "instructions.cuh"
#include "prelude.cuh"

namespace fl {

template <class Op, int Blocks, int Rounds>
FL_INLINE void recurrence(const Op& op) {
  constexpr int gates = Op::gates, bands = Blocks * Rounds;
  using Gates = Lanes<float, gates>;
  __shared__ __align__(16) float outputs[2][32 * Rounds];

  launch_dependents();
  const int row = blockIdx.x / Blocks, rank = blockIdx.x % Blocks;
  const int own = threadIdx.x / 8, part = threadIdx.x % 8;
  const auto unit = [&](int round) { return 32 * (rank + round) + own; };
  const auto nearest = [&](int round) { return min(unit(round), Op::width - 1); };
  const auto position = [&](int turn) { return Op::reverse ? op.steps() - 1 - turn : turn; };
  const auto inputs = [&](int turn, int round) {
    Gates x;
#pragma unroll
    for (int g = 0; g < gates; ++g) {
      x[g] = op.input(position(min(turn, op.steps() - 1)), row, g, nearest(round));
    }
    return x;
  };
  Gates weights[4 * bands], bias;
  const auto fetch_weights = [&](int round) {
#pragma unroll
    for (int g = 0; g < gates; ++g) {
      bias[g] = op.bias(g, nearest(round));
#pragma unroll
      for (int i = 0; i < 4 * bands; ++i) {
        const int k = i / 4 * 32 + 4 * part + i % 4;
        weights[i][g] = k < Op::width ? op.weight(g, nearest(round), k) : 0.0f;
      }
    }
  };
  wait_for_producer();

  Lanes<float, Op::parts> state[Rounds];
  const auto publish = [&](int turn, int round) {
    if (part == 0)
      outputs[turn % 2][32 * round + own] = unit(round) < Op::width ? state[round][0] : 0;
  };
#pragma unroll
  for (int i = 0; i < Rounds * Op::parts; ++i) {
    state[i / Op::parts][i % Op::parts] = op.initial(i % Op::parts, row, nearest(i / Op::parts));
    publish(0, i / Op::parts);
  }
  if (op.steps() == 0) return;
  if (Rounds == 1) fetch_weights(0);
  Gates next = inputs(0, 0);

#pragma unroll 1
  for (int turn = 0; turn < op.steps(); ++turn) {
    sync_blocks<Blocks>();
#pragma unroll 1
    for (int round = 0; round < Rounds; ++round) {
      const Gates x = next;
      next = inputs(turn + (round + 1) / Rounds, (round + 1) % Rounds);
      if (Rounds > 1) fetch_weights(round);
      Gates sums = {};
#pragma unroll
      for (int band = 0; band < bands; ++band) {
        const float* from = &outputs[turn % 2][32 * (band % Rounds) + 4 * part];
        if constexpr (Blocks > 1) from = in_block(from, band);
        const Lanes<float, 4> h = load_lanes<4>(from);
#pragma unroll
        for (int i = 0; i < 4 * gates; ++i) {
          sums[i % gates] =
              fmaf(weights[4 * band + i / gates][i % gates], h[i / gates], sums[i % gates]);
        }
      }
#pragma unroll
      for (int g = 0; g < gates; ++g) sums[g] = team_reduce<8>(sums[g], Sum{}) + bias[g];
      state[round] = op.advance(x, sums, state[round]);
      publish(turn + 1, round);
      if (unit(round) >= Op::width) continue;
      if (part == 1) op.store(position(turn), row, unit(round), state[round][0]);
      if (Op::parts > 1 && part == 2 && turn == op.steps() - 1) {
        op.store(op.steps(), row, unit(round), state[round][Op::parts - 1]);
      }
    }
  }
  if constexpr (Blocks > 1) leave_cluster();
}

}  // namespace fl
