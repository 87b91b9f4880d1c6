// Attention of one query per head, such as over the filled part of a cache.
//
// Each key and value is used once, so they go from device memory straight to registers and no
// matrix instruction would help. A team of `Members` takes a row, with 8 columns each, and four
// rows at a step, so that their reads overlap and share one rescaling. Each team keeps a running
// softmax of its own, and they meet once, in threadgroup memory.
//
// There are fewer heads than a large GPU has cores, so `Splits` threadgroups take turns at the
// steps of a long cache. Metal has no way for them to meet. Each stores its own result, and
// then its peak and its total as two more columns, for the next dispatch to merge.
#pragma once

#include "softmax.metal"

namespace fl {

// The grid is heads x Splits x batches, so that heads which share their keys read them at the same
// time. `store` takes one column, and the split in place of a query.
template <class Op, int Threads, int Members, int Splits>
struct DecodeAttention {
  FL_CONSTANT int teams = Threads / Members;
  FL_CONSTANT int rows = 4;
  static_assert(8 * Members >= Op::head_size && 8 * Members >= Op::value_size,
                "a team spans a row");
  static_assert(Threads >= Op::value_size, "a thread finishes a column");

  using Word = float;
  FL_CONSTANT int words = 8 * Threads + 2 * teams;

  static void run(thread const Op& op, threadgroup Word* shared, uint3 block, int worker) {
    const int h = int(block.x), split = int(block.y), b = int(block.z);
    const int team = worker / Members, column = worker % Members * 8;
    const int end = minimum(op.visible(b, 0), op.keys());
    const HeadRows<Op, false> keys{op, b, h, end};
    const HeadRows<Op, true> values{op, b, h, end};
    const Chunk q = query_chunk(op, b, h, 0, column);

    Softmax softmax = first_softmax(op, h, team == 0 && split == 0);
    Chunk sums = splat<8>(0.0f);
    // Whole rounds before a window are skipped, so that each split keeps its own keys.
    const int skipped = op.first(b, 0) / (Splits * rows * teams) * Splits;
    for (int first = (skipped + split) * rows * teams; first < end;
         first += Splits * rows * teams) {
      Lanes<float, rows> weights;
      FL_UNROLL for (int r = 0; r < rows; ++r) {
        weights[r] = dot(q, keys.chunk(first + r * teams + team, column));
      }
      FL_UNROLL for (int r = 0; r < rows; ++r) {
        const int j = first + r * teams + team;
        const float product = team_reduce<Members>(weights[r], Sum{});
        weights[r] = j < end ? op.score(b, h, 0, j, product) : -infinity<float>();
      }
      const float decay = softmax.advance<1>(weights);
      FL_UNROLL for (int l = 0; l < 8; ++l) sums[l] *= decay;
      FL_UNROLL for (int r = 0; r < rows; ++r) {
        const Chunk v = values.chunk(first + r * teams + team, column);
        FL_UNROLL for (int l = 0; l < 8; ++l) sums[l] = metal::fma(weights[r], v[l], sums[l]);
      }
    }

    threadgroup float* peaks = shared + 8 * Threads;
    threadgroup float* totals = peaks + teams;
    store_lanes<8>(shared + worker * 8, sums);
    if (column == 0) {
      peaks[team] = softmax.peak;
      totals[team] = softmax.total;
    }
    sync_threadgroup();
    if (worker >= Op::value_size) return;

    Softmax all{-infinity<float>(), 0.0f};
    for (int t = 0; t < teams; ++t) all.peak = maximum(all.peak, load(peaks + t));
    float sum = 0.0f;
    for (int t = 0; t < teams; ++t) {
      const float weight = all.weight(peaks[t]);
      all.total = metal::fma(weight, load(totals + t), all.total);
      sum = metal::fma(weight, load(shared + t * Members * 8 + worker), sum);
    }
    Lanes<float, 1> result = splat<1>(sum * share_of(all.total));
    if (!is_finite(sum) && all.total > 0.0f) {
      result = attend_directly<1, rows * teams, Splits>(op, b, h, 0, worker, end, split);
    }
    op.store(b, h, split, worker, result);
    if (Splits > 1 && worker < 2) {
      op.store(b, h, split, Op::value_size + worker, splat<1>(worker == 0 ? all.peak : all.total));
    }
  }
};

}  // namespace fl
