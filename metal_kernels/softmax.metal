// What the two attention templates share: a running softmax, reading keys and values, and the
// definition that they fall back on.
//
// Their Op provides:
//   head_size, value_size           multiples of 8, up to 256
//   queries(), keys()
//   q(b, h, i), k(b, h, j), v(b, h, j)    the address of a contiguous row
//   visible(b, i)                   the first key hidden from query i; does not decrease with i
//   score(b, h, i, j, dot)          scales and masks
//   has_sinks, sink(h)              the score of a further key, whose value is zero; or -inf
//   safe                            a query with only -inf gives zeros, and not NaN
//   causal                          the hidden keys are real, unlike those past the end of a cache
//   shrink                          a power of two that divides the queries
//   store(b, h, i, d, sums)         the epilogue
#pragma once

#include "tiles.metal"

namespace fl {

// The softmax of one query so far: `total` is the sum of exp(score - peak).
struct Softmax {
  float peak, total;

  // Subtracts before it scales, or the lowest float, a common mask, would become -inf.
  float weight(float score) const {
    return exp2((score - (peak == -infinity<float>() ? 0.0f : peak)) * 1.44269504f);
  }

  // Turns scores into weights, and gives the factor for what came before them. `Threads` that share
  // a query agree on the peak, and each keeps its own part of the total.
  template <int Threads, int N>
  float advance(thread Lanes<float, N>& scores) {
    const float old_peak = peak;
    peak = maximum(peak, team_reduce<Threads>(across(scores, Max{}), Max{}));
    FL_UNROLL for (int l = 0; l < N; ++l) scores[l] = weight(scores[l]);
    const float decay = weight(old_peak);
    total = metal::fma(total, decay, across(scores, Sum{}));
    return decay;
  }
};

// Before any key. Of the threads that keep parts of a query's total, one `counts` its sink.
template <class Op>
inline Softmax first_softmax(thread const Op& op, int h, bool counts) {
  return Softmax{op.sink(h), Op::has_sinks && counts ? 1.0f : 0.0f};
}

// The peak alone weighs 1, so the floor only matters when every score is -inf.
inline float share_of(float total) { return 1.0f / maximum(total, 1.0f); }

// The keys or the values of one head, with zeros from row `end` on: a cache may hold anything
// there.
template <class Op, bool Values>
struct HeadRows {
  thread const Op& op;
  int b, h, end;

  Chunk chunk(int j, int d) const {
    if (j >= end || d >= (Values ? int(Op::value_size) : int(Op::head_size))) return splat<8>(0.0f);
    return load_lanes<8>((Values ? op.v(b, h, j) : op.k(b, h, j)) + d);
  }
};

// 8 columns of a query, with zeros past its end.
template <class Op>
inline Chunk query_chunk(thread const Op& op, int b, int h, int i, int d) {
  Chunk q = d < Op::head_size ? load_lanes<8>(op.q(b, h, i) + d) : splat<8>(0.0f);
  FL_UNROLL for (int l = 0; l < 8; ++l) q[l] *= 1.0f / float(Op::shrink);
  return q;
}

inline bool is_finite(float x) { return abs(x) < infinity<float>(); }

// N columns of one query's result by the definition, for when the online softmax gives no finite
// ones. Its sums may overflow before they are divided, and an infinite value gives NaN just where
// its final weight is zero. A model that writes attention out, which is not `safe`, has rounded
// that weight to T. Of `Splits` that take turns at `Run` keys, only those of `split` count.
template <int N, int Run = 1, int Splits = 1, class Op>
inline Lanes<float, N> attend_directly(thread const Op& op, int b, int h, int i, int column,
                                       int end, int split = 0) {
  using T = typename Op::T;
  const int visible = op.visible(b, i);
  Softmax softmax = first_softmax(op, h, split == 0);
  Lanes<float, N> sums = splat<N>(0.0f);
  for (int pass = 0; pass < 2; ++pass) {
    for (int j = 0; j < end; ++j) {
      if (j / Run % Splits != split) continue;
      float product = 0.0f;
      for (int d = 0; d < Op::head_size; d += 8) {
        product += dot(query_chunk(op, b, h, i, d), load_lanes<8>(op.k(b, h, j) + d));
      }
      const float score = j < visible ? op.score(b, h, i, j, product) : -infinity<float>();
      if (pass == 0) {
        Lanes<float, 1> scores = splat<1>(score);
        softmax.advance<1>(scores);
      } else {
        const float share = softmax.weight(score) / softmax.total;
        const float weight = Op::safe ? share : float(T(share));
        const Lanes<float, N> v = load_lanes<N>(op.v(b, h, j) + column);
        FL_UNROLL for (int l = 0; l < N; ++l) sums[l] = metal::fma(weight, v[l], sums[l]);
      }
    }
  }
  return sums;
}

}  // namespace fl
