// Attention with an online softmax, so that scores exist for one register tile at a time.
//
// A task is up to `Queries` queries of one head. It takes `Keys` keys at a time, packs them
// transposed and their values as floats, and passes tiles of MR queries over them. With MR = 1, for
// decoding, a key is used too few times to repay its transposition and is read where it lies.
//
// Op has:
//   T, head_size, value_size       the storage of q, k and v, and the lengths of their rows
//   batches, heads, queries, keys  the sizes
//   q, k, v (batch, head, index)   a contiguous row
//   visible(batch, i)              keys from here on are hidden from query i; it never decreases
//   first(batch, i)                `score` hides the keys before it; it never decreases either
//   score<N>(batch, head, i, j, dots)   scales and masks; N is float_lanes or 1
//   has_sinks, sink(head)          the score of a further key, whose value is zero; or -inf
//   store<N>(batch, head, i, d, result)
//   safe                           a query whose scores are all -inf gives zeros, and not NaN
//   causal                         an infinity or a NaN among the hidden values gives NaN, as far
//                                  back as the start of its block of keys
//   shrink                         a power of two that divides the queries
#pragma once

#include "math.hpp"
#include "tile.hpp"

namespace fl {
namespace detail {

inline constexpr int64_t causal_block = 512;  // that of PyTorch's flash attention on the CPU

// Sets or adds to c the product of MR rows of a and NV vectors of b, over the steps `from` to `to`.
template <int MR, int NV, bool Add, int A, int B, int C>
__attribute__((noinline)) void product(const float (*a)[A], const float (*b)[B], float (*c)[C],
                                       int64_t column, int64_t from, int64_t to) {
  const float* rows[MR];
  FL_UNROLL for (int m = 0; m < MR; ++m) rows[m] = a[m];
  Tile<MR, NV> tile;
  // A sum goes on from c, so its bits do not depend on where the steps are cut.
  if (Add) tile.each([&](Floats& sum, int m, int n) { sum = load_floats(c[m] + column + n); });
  for (int64_t k = from; k < to; ++k) tile.add(rows, k, b[k] + column);
  tile.each([&](Floats& sum, int m, int n) { store_floats(c[m] + column + n, sum); });
}

// exp(x) for x <= 0. Denormal weights would slow the products and change no sum, so they are zero.
FL_INLINE float weight(float x) {
  const bool vanishes = x < -87.0f;
  return vanishes ? 0.0f : exp_normal(vanishes ? 0.0f : x);
}

// One task's workspace, and the steps that work on it.
template <class Op, int MR, int NV, int Queries, int Keys>
struct Attention {
  static constexpr int lanes = float_lanes;
  static constexpr int head_size = Op::head_size, value_size = Op::value_size;
  static constexpr int head_width = round_up(head_size, lanes);
  // Values go through the register tile in equal parts.
  static constexpr int value_parts = ceil_div(value_size, NV* lanes);
  static constexpr int part_vectors = ceil_div(value_size, value_parts* lanes);
  static constexpr int value_width = value_parts * part_vectors * lanes;

  float queries[Queries][head_width];
  float keys[head_width][Keys + lanes];  // padded so that its rows fall in different cache sets
  float values[Keys][value_width];
  float scores[MR][Keys];
  float outputs[Queries][value_width];
  float totals[Queries][lanes];  // of the weights so far
  float maxima[Queries];

  template <int Size, int Width, class T>
  static FL_INLINE void pack(float (&to)[Width], T* row, float factor = 1) {
    FL_UNROLL for (int d = 0; d < Width; d += lanes)
        store_floats(to + d, load_padded<Size>(row, d) * factor);
  }

  FL_INLINE void pack_keys(const Op& op, int64_t b, int64_t h, int64_t first, int64_t count) {
    for (int64_t j = 0; j < count; j += lanes) {
      const typename Op::T* rows[lanes];
      for (int l = 0; l < lanes; ++l) rows[l] = op.k(b, h, first + least(j + l, count - 1));
      for (int d = 0; d < head_size; d += lanes) {
        Floats x[lanes];
        FL_UNROLL for (int l = 0; l < lanes; ++l) x[l] = load_padded<head_size>(rows[l], d);
        transpose(x);
        FL_UNROLL for (int l = 0; l < lanes; ++l) store_floats(keys[d + l] + j, x[l]);
      }
    }
  }

  // The lanes that add up to the product of a query and a key.
  FL_INLINE Floats terms(int64_t row, const typename Op::T* key) const {
    Floats sum{};
    FL_UNROLL for (int d = 0; d < head_size; d += lanes) {
      sum = multiply_add(load_floats(queries[row] + d), load_padded<head_size>(key, d), sum);
    }
    return sum;
  }

  // Sets `scores` to the products of the tile at `row` and `count` keys.
  FL_INLINE void dot(const Op& op, int64_t b, int64_t h, int64_t row, int64_t first,
                     int64_t count) {
    int64_t j = 0;
    if constexpr (MR == 1) {
      for (; j < count; j += lanes) {
        Floats sums[lanes];
        for (int l = 0; l < lanes; ++l) {
          sums[l] = terms(row, op.k(b, h, first + least(j + l, count - 1)));
        }
        store_floats(scores[0] + j, sum_each(sums));
      }
    } else {
      for (; j + (NV - 1) * lanes < count; j += NV * lanes) {
        product<MR, NV, false>(queries + row, keys, scores, j, 0, head_size);
      }
      for (; j < count; j += lanes) {
        product<MR, 1, false>(queries + row, keys, scores, j, 0, head_size);
      }
    }
  }

  // Turns query i's `count` products into scores, and the rest of their last vector into -inf.
  static FL_INLINE void score(const Op& op, int64_t b, int64_t h, int64_t i, int64_t first,
                              int64_t count, float* x) {
    const int64_t whole = least(round_up(count, lanes), (op.keys() - first) / lanes * lanes);
    for (int64_t j = 0; j < whole; j += lanes) {
      store_lanes<lanes>(x + j,
                         op.template score<lanes>(b, h, i, first + j, load_lanes<lanes>(x + j)));
    }
    for (int64_t j = whole; j < count; ++j) {
      store_lanes<1>(x + j, op.template score<1>(b, h, i, first + j, load_lanes<1>(x + j)));
    }
    for (int64_t j = count; j % lanes != 0; ++j) x[j] = -infinity<float>();
  }

  // Turns scores into weights, and rescales what the row holds to their new maximum.
  FL_INLINE void softmax(int64_t row, int64_t count, float* x) {
    // A NaN is passed over here, and reaches the output through its weight.
    Floats top = broadcast(maxima[row]);
    for (int64_t j = 0; j < count; j += lanes) top = larger(load_floats(x + j), top);
    FL_UNROLL for (int round = 0; round < __builtin_ctz(lanes); ++round) {
      top = larger(alternate<0>(top, top), alternate<1>(top, top));
    }
    const float base = top[0] == -infinity<float>() ? 0.0f : top[0];
    const float factor = weight(maxima[row] - base);
    maxima[row] = top[0];

    Floats total = load_floats(totals[row]) * factor;
    for (int64_t j = 0; j < count; j += lanes) {
      auto weights = load_lanes<lanes>(x + j);
      for (int l = 0; l < lanes; ++l) weights[l] = weight(weights[l] - base);
      store_lanes<lanes>(x + j, weights);
      total += to_vector(weights);
    }
    store_floats(totals[row], total);
    for (int d = 0; d < value_width; d += lanes) {
      store_floats(outputs[row] + d, load_floats(outputs[row] + d) * factor);
    }
  }

  // Adds the weighted values `from` to `to` to `Height` outputs, starting at row m of the tile.
  template <int Height>
  FL_INLINE void weigh(int64_t row, int m, int64_t from, int64_t to) {
    for (int d = 0; d < value_width && from < to; d += part_vectors * lanes) {
      product<Height, part_vectors, true>(scores + m, values, outputs + row + m, d, from, to);
    }
  }

  // One query's result by the definition. Sums that wait for their divisor may overflow, and an
  // infinite value gives NaN just where its final weight is zero. A model that writes attention
  // out, which is not `safe`, has rounded that weight to T.
  __attribute__((noinline, cold)) void directly(const Op& op, int64_t b, int64_t h, int64_t i,
                                                int64_t row) {
    const int64_t end = least(op.visible(b, i), op.keys());
    const auto score_of = [&](int64_t j) -> float {
      const float dot = across(to_lanes<float, lanes>(terms(row, op.k(b, h, j))), Sum{});
      return op.template score<1>(b, h, i, j, splat<1>(dot))[0];
    };
    float peak = op.sink(h);
    for (int64_t j = 0; j < end; ++j) peak = maximum(peak, score_of(j));
    double total = exp(op.sink(h) - peak);
    for (int64_t j = 0; j < end; ++j) total += exp(score_of(j) - peak);
    for (float& sum : outputs[row]) sum = 0;
    for (int64_t j = 0; j < end; ++j) {
      float share = exp(score_of(j) - peak) / static_cast<float>(total);
      if (typename Op::T rounded; !Op::safe) store(&rounded, share), share = load(&rounded);
      const auto* value = op.v(b, h, j);
      for (int d = 0; d < value_size; ++d) outputs[row][d] += share * load(value + d);
    }
  }

  // `hidden` is the sum of the values that the query does not see, each times zero.
  FL_INLINE void finish(const Op& op, int64_t b, int64_t h, int64_t i, int64_t row,
                        const Floats* hidden) {
    constexpr int whole = value_size / lanes * lanes;
    const float total = across(load_lanes<lanes>(totals[row]), Sum{});
    const float divisor = Op::safe && total == 0 ? 1 : total;
    Floats zeros{};
    for (int d = 0; d < value_width; d += lanes) {
      const Floats result = load_floats(outputs[row] + d) / divisor;
      store_floats(outputs[row] + d, result);
      zeros = multiply_add(result, Floats{}, zeros);
    }
    if (across(to_lanes<float, lanes>(zeros), Sum{}) != 0 && total > 0) directly(op, b, h, i, row);
    for (int d = 0; Op::causal && d < value_size; d += lanes) {
      store_floats(outputs[row] + d, load_floats(outputs[row] + d) + hidden[d / lanes]);
    }
    for (int d = 0; d < whole; d += lanes) {
      op.template store<lanes>(b, h, i, d, load_lanes<lanes>(outputs[row] + d));
    }
    for (int d = whole; d < value_size; ++d) {
      op.template store<1>(b, h, i, d, load_lanes<1>(outputs[row] + d));
    }
  }

  // Attends with `rows` queries, from query `start` on.
  FL_INLINE void run(const Op& op, int64_t b, int64_t h, int64_t start, int64_t rows) {
    for (int64_t row = 0; row < round_up(rows, MR); ++row) {
      pack<head_size>(queries[row], op.q(b, h, start + least(row, rows - 1)), 1.0f / Op::shrink);
      for (int d = 0; d < value_width; d += lanes) store_floats(outputs[row] + d, Floats{});
      store_floats(totals[row], Floats{});
      maxima[row] = op.sink(h);
      totals[row][0] = Op::has_sinks;
    }
    const auto visible = [&](int64_t row) {
      return least(op.visible(b, start + least(row, rows - 1)), op.keys());
    };
    const int64_t begin = op.first(b, start) / Keys * Keys;  // the same blocks for any `start`
    for (int64_t first = begin, end = visible(rows - 1); first < end; first += Keys) {
      const int64_t count = least(Keys, end - first);
      if constexpr (MR > 1) pack_keys(op, b, h, first, count);
      for (int64_t j = 0; j < count; ++j) {
        if constexpr (MR == 1) {  // bound by memory, which two streams keep busier than one
          prefetch<head_size>(op.k(b, h, least(first + j + Keys, end - 1)));
          prefetch<value_size>(op.v(b, h, least(first + j + 8, end - 1)));
        }
        pack<value_size>(values[j], op.v(b, h, first + j));
      }

      for (int64_t row = 0; row < rows; row += MR) {
        int64_t seen[MR];
        for (int m = 0; m < MR; ++m)
          seen[m] = least(maximum<int64_t>(visible(row + m) - first, 0), count);
        dot(op, b, h, row, first, seen[MR - 1]);
        for (int m = 0; m < least(MR, rows - row); ++m) {
          if (seen[m] == 0) continue;
          score(op, b, h, start + row + m, first, seen[m], scores[m]);
          softmax(row + m, seen[m], scores[m]);
        }
        weigh<MR>(row, 0, 0, seen[0]);
        // Past the end of a cache a value may be NaN, which a zero weight would not hide.
        for (int m = 1; m < least(MR, rows - row); ++m) weigh<1>(row, m, seen[0], seen[m]);
      }
    }
    Floats hidden[value_width / lanes] = {};
    for (int64_t row = rows - 1, j = op.keys(); row >= 0; --row) {
      if (const int64_t reach = round_up(visible(row), causal_block); Op::causal && reach <= j) {
        j = reach;
        for (Floats& sum : hidden) sum = Floats{};
      }
      for (; Op::causal && j > maximum<int64_t>(visible(row), 0); --j) {
        FL_UNROLL for (int d = 0; d < value_size; d += lanes) {
          const Floats value = load_padded<value_size>(op.v(b, h, j - 1), d);
          hidden[d / lanes] = multiply_add(value, Floats{}, hidden[d / lanes]);
        }
      }
      finish(op, b, h, start + row, row, hidden);
    }
  }
};

}  // namespace detail

template <class Op, int MR, int NV, int Queries, int Keys, int ScratchBytes>
FL_INLINE void attention(const Op& op, int64_t begin, int64_t end, void* scratch) {
  using Workspace = detail::Attention<Op, MR, NV, Queries, Keys>;
  static_assert(sizeof(Workspace) <= ScratchBytes);
  static_assert(Queries % MR == 0 && Keys % (NV * float_lanes) == 0);
  const int64_t blocks = ceil_div(op.queries(), Queries);
  for (int64_t task = begin; task < end; ++task) {
    const int64_t head = task / blocks, start = task % blocks * Queries;
    static_cast<Workspace*>(scratch)->run(op, head / op.heads(), head % op.heads(), start,
                                          least(Queries, op.queries() - start));
  }
}

}  // namespace fl
