// softmax(score(q k')) v in one pass over the keys, for half, bfloat and float.
//
// Four SIMD groups hold 8 queries each in registers, and share steps of 32 keys. Keys and values
// pass through one tile, 64 columns at a time, so every head size takes the same 13 KB and a core
// has room for several threadgroups.
//
// Each SIMD group has a strip of 8 x 32 floats through which matrices reach threads: four threads
// to a query, with 8 columns each. The scores go through it, and so does each step's share of the
// result. Rescaling the result by a diagonal matrix would spare that, but would spread a NaN from
// one query to the seven beside it.
#pragma once

#include "softmax.metal"

namespace fl {

// The grid is query tiles x heads x batches. `store` takes 8 columns.
template <class Op>
struct Attention {
  FL_CONSTANT int head = Op::head_size;
  FL_CONSTANT int value = Op::value_size;
  FL_CONSTANT int width = head > 32 || value > 32 ? 64 : 32;
  using Keys = Tile<32, width>;
  using Strip = Tile<8, 32>;

  using Word = float;
  FL_CONSTANT int words = Keys::floats + 4 * Strip::floats;

  template <class Source>
  static void stage(Keys tile, Source source, int key, int column, int worker) {
    sync_threadgroup();
    tile.template fill<128>(source, key, column, worker);
    sync_threadgroup();
  }

  // Puts four matrices side by side in the strip, and gives a thread its part of them.
  static Chunk spread(thread Matrix* matrices, Strip strip, threadgroup const float* own) {
    sync_simdgroup();
    FL_UNROLL for (int n = 0; n < 4; ++n) {
      metal::simdgroup_store(matrices[n], strip.data + 8 * n, Strip::pitch);
    }
    sync_simdgroup();
    return load_lanes<8>(own);
  }

  // The reverse.
  static void collect(thread Matrix* matrices, Strip strip, threadgroup float* own, Chunk part) {
    sync_simdgroup();
    store_lanes<8>(own, part);
    sync_simdgroup();
    FL_UNROLL for (int n = 0; n < 4; ++n) strip.template load<false>(matrices[n], 0, 8 * n);
  }

  // Under a causal mask, an infinity or a NaN in a hidden value gives NaN as far back as the start
  // of its block of keys. The block is that of PyTorch's flash attention.
  FL_CONSTANT int causal_block = 128;

  // The sum of the values from `begin` on, which is finite only if they are.
  static float sum_of(HeadRows<Op, true> values, int begin, threadgroup float* shared, int worker) {
    float sum = 0.0f;
    for (int d = begin * value + 8 * worker; d < values.end * value; d += 8 * 128) {
      sum += across(values.chunk(d / value, d % value), Sum{});
    }
    sum = team_reduce<32>(sum, Sum{});
    if (worker % 32 == 0) shared[worker / 32] = sum;
    sync_threadgroup();
    return across(load_lanes<4>(shared), Sum{});
  }

  static void run(thread const Op& op, threadgroup Word* shared, uint3 block, int worker) {
    // Later queries go first: under a causal mask they take longest.
    const int first_query = (ceil_div(op.queries(), 32) - 1 - int(block.x)) * 32;
    const int b = int(block.z), h = int(block.y), last = op.queries() - 1;
    const int i = minimum(first_query + worker / 4, last), column = worker % 4 * 8;
    const int visible = minimum(op.visible(b, i), op.keys());
    const int end = minimum(op.visible(b, minimum(first_query + 31, last)), op.keys());
    const Keys tile{shared};
    const Strip strip{shared + Keys::floats + worker / 32 * Strip::floats};
    threadgroup float* own = shared + Keys::floats + worker / 4 * Strip::pitch + column;

    const int reach = minimum(ceil_div(end, causal_block) * causal_block, op.keys());
    float all = 0.0f;  // Of the hidden values and the results: it tells whether they are finite.
    if (Op::causal) all = sum_of(HeadRows<Op, true>{op, b, h, reach}, end, shared, worker);

    Matrix q[ceil_div(head, 32) * 4];
    FL_UNROLL for (int d = 0; d < head; d += 32) {
      collect(q + d / 8, strip, own, query_chunk(op, b, h, i, d + column));
    }

    Softmax softmax = first_softmax(op, h, column == 0);
    Chunk sums[ceil_div(value, 32)];
    FL_UNROLL for (int d = 0; d < value; d += 32) sums[d / 32] = splat<8>(0.0f);

    for (int key = op.first(b, first_query) / 32 * 32; key < end; key += 32) {
      Matrix scores[4], operand;
      FL_UNROLL for (int n = 0; n < 4; ++n) scores[n] = zero_matrix();
      FL_UNROLL for (int d = 0; d < head; d += 8) {
        if (d % width == 0) stage(tile, HeadRows<Op, false>{op, b, h, end}, key, d, worker);
        FL_UNROLL for (int n = 0; n < 4; ++n) {
          tile.template load<true>(operand, 8 * n, d % width);
          metal::simdgroup_multiply_accumulate(scores[n], q[d / 8], operand, scores[n]);
        }
      }

      Chunk weights = spread(scores, strip, own);
      FL_UNROLL for (int l = 0; l < 8; ++l) {
        const int j = key + column + l;
        weights[l] = j < visible ? op.score(b, h, i, j, weights[l]) : -infinity<float>();
      }
      const float decay = softmax.advance<4>(weights);
      collect(scores, strip, own, weights);

      FL_UNROLL for (int d = 0; d < value; d += 32) {
        if (d % width == 0) stage(tile, HeadRows<Op, true>{op, b, h, end}, key, d, worker);
        Matrix mixed[4];
        FL_UNROLL for (int c = 0; c < 4; ++c) {
          mixed[c] = zero_matrix();
          if (d + 8 * c >= value) continue;
          FL_UNROLL for (int n = 0; n < 4; ++n) {
            tile.template load<false>(operand, 8 * n, d % width + 8 * c);
            metal::simdgroup_multiply_accumulate(mixed[c], scores[n], operand, mixed[c]);
          }
        }
        const Chunk added = spread(mixed, strip, own);
        thread Chunk& sum = sums[d / 32];
        FL_UNROLL for (int l = 0; l < 8; ++l) sum[l] = metal::fma(sum[l], decay, added[l]);
      }
    }

    const float total = team_reduce<4>(softmax.total, Sum{});
    const float share = Op::safe ? share_of(total) : 1.0f / total;
    if (first_query + worker / 4 > last) return;
    FL_UNROLL for (int d = 0; d < value; d += 32) all += across(sums[d / 32], Sum{});
    if (!is_finite(all) && total > 0.0f) {
      for (int d = column; d < value; d += 32) {
        op.store(b, h, i, d, attend_directly<8>(op, b, h, i, d, Op::causal ? reach : visible));
      }
      return;
    }
    FL_UNROLL for (int d = 0; d < value; d += 32) {
      FL_UNROLL for (int l = 0; l < 8; ++l) sums[d / 32][l] *= share;
      if (d + column < value) op.store(b, h, i, d + column, sums[d / 32]);
    }
  }
};

}  // namespace fl
