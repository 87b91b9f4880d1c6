// Running totals along the middle axis of [outer, length, inner], which start anew after each
// `Span`. A team takes a line of a span, four elements a thread at a step. If lines lie `Abreast`
// in memory, neighbouring threads take neighbouring lines.
//
// Op provides outer(), length(), inner(), element(o, j, c), store(o, j, c, total), and
// combine(left, right) on the type Total. What is past a line's end only reaches what is too.
#pragma once

#include "prelude.cuh"

namespace fl {

template <class Op, int Team, int Span, int Threads, bool Abreast>
FL_INLINE void scan(const Op& op) {
  using Total = typename Op::Total;
  constexpr int held = 4, lines = Threads / Team;
  __shared__ Total shared[Threads];

  launch_dependents();
  const int worker = threadIdx.x;
  const int member = Abreast ? worker / lines : worker % Team;
  const int apart = Abreast ? lines : 1, leader = worker - member * apart;
  const int spans = (op.length() + Span - 1) / Span;
  const int wanted = blockIdx.x * lines + (Abreast ? worker % lines : worker / Team);
  const int line = minimum(wanted, op.outer() * spans * op.inner() - 1);
  const int c = line % op.inner(), begin = line / op.inner() % spans * Span;
  const int o = line / op.inner() / spans, last = op.length() - 1;
  wait_for_producer();

  Total carry = Total(0);
  for (int first = 0; first < minimum(Span, op.length()); first += Team * held) {
    const int own = begin + first + member * held;
    Lanes<Total, held> x;
#pragma unroll
    for (int e = 0; e < held; ++e) x[e] = op.element(o, minimum(own + e, last), c);
    if (first > 0 && member == 0) x[0] = op.combine(carry, x[0]);
#pragma unroll
    for (int e = 1; e < held; ++e) x[e] = op.combine(x[e - 1], x[e]);
    Total total = x[held - 1];
    for (int step = 1;; step *= 2) {
      __syncthreads();
      shared[worker] = total;
      __syncthreads();
      if (step == Team) break;
      if (member >= step) total = op.combine(shared[worker - step * apart], total);
    }
    carry = shared[leader + (Team - 1) * apart];
    const Total before = shared[member > 0 ? worker - apart : worker];
#pragma unroll
    for (int e = 0; e < held; ++e) {
      if (wanted == line && own + e <= last) {
        op.store(o, own + e, c, member > 0 ? op.combine(before, x[e]) : x[e]);
      }
    }
  }
}

}  // namespace fl
