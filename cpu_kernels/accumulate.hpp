// Combines terms into bins in the order of their sources. A task has `Columns` of every bin to
// itself, in `scratch`.
//
// Op provides:
//   outer(), sources(), bins(), inner()
//   key(o, k, c)         the bin of a source, or bins() for none; the same for all c if shares_keys
//   terms<N>(o, k, c)    N is 1 or `lanes`
//   identity(), combine(left, right), store(o, bin, c, total)
#pragma once

#include "math.hpp"

namespace fl {

template <class Op, int Lines, int Columns>
FL_INLINE void accumulate(const Op& op, int64_t begin, int64_t end, void* scratch) {
  using Total = typename Op::Total;
  constexpr int N = Op::lanes;
  Total* totals = static_cast<Total*>(scratch);
  const int64_t bands = (op.inner() + Columns - 1) / Columns;
  for (int64_t line = begin * Lines; line < minimum(end * Lines, op.outer() * bands); ++line) {
    const int64_t o = line / bands, first = line % bands * Columns;
    const int64_t width = Columns == 1 ? 1 : minimum<int64_t>(Columns, op.inner() - first);
    for (int64_t n = 0; n < op.bins() * Columns; ++n) totals[n] = op.identity();
#pragma GCC unroll 4
    for (int64_t k = 0; k < op.sources(); ++k) {
      int64_t c = 0, bin = op.key(o, k, first);
      if constexpr (N > 1) {
        for (; bin < op.bins() && c + N <= width; c += N) {
          const auto terms = op.template terms<N>(o, k, first + c);
          auto sums = load_lanes<N>(totals + bin * Columns + c);
          for (int l = 0; l < N; ++l) sums[l] = op.combine(sums[l], terms[l]);
          store_lanes<N>(totals + bin * Columns + c, sums);
        }
      }
      for (; c < width; ++c) {
        if (!Op::shares_keys) bin = op.key(o, k, first + c);
        if (bin >= op.bins()) [[unlikely]]
          continue;
        Total& total = totals[bin * Columns + c];
        total = op.combine(total, op.template terms<1>(o, k, first + c)[0]);
      }
    }
    for (int64_t bin = 0; bin < op.bins(); ++bin) {
      for (int64_t c = 0; c < width; ++c) op.store(o, bin, first + c, totals[bin * Columns + c]);
    }
  }
}

}  // namespace fl
