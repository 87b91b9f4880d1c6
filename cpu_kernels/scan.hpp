// Running totals along the middle axis of [outer, length, inner], for `Columns` lines at a time.
//
// Op provides outer(), length(), inner(), element(o, j, c), store(o, j, c, total), and
// combine(left, right) on the type Total.
#pragma once

#include "math.hpp"

namespace fl {

template <class Op, int Lines, int Columns>
FL_INLINE void scan(const Op& op, int64_t begin, int64_t end, void*) {
  const int64_t bands = (op.inner() + Columns - 1) / Columns;
  if (op.length() == 0) return;
  for (int64_t line = begin * Lines; line < minimum(end * Lines, op.outer() * bands); ++line) {
    const int64_t o = line / bands, first = line % bands * Columns;
    const int64_t width = Columns == 1 ? 1 : minimum<int64_t>(Columns, op.inner() - first);
    typename Op::Total totals[Columns];
    for (int64_t c = 0; c < width; ++c) {
      totals[c] = op.element(o, 0, first + c);
      op.store(o, 0, first + c, totals[c]);
    }
    for (int64_t j = 1; j < op.length(); ++j) {
      for (int64_t c = 0; c < width; ++c) {
        totals[c] = op.combine(totals[c], op.element(o, j, first + c));
        op.store(o, j, first + c, totals[c]);
      }
    }
  }
}

}  // namespace fl
