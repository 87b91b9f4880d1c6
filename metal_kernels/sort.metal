// A bitonic sort of tiles of `Width` words. Each thread of a team holds four that are neighbours in
// the order, so that the shortest exchanges stay in registers and the next ones in a SIMD group.
//
// Op provides rows(), length(), tiles(), word(row, j), and store(row, tile, j, word) for the least
// kept() words of each tile.
#pragma once

#include "prelude.metal"

namespace fl {

inline void order(thread int64_t& a, thread int64_t& b, bool ascending) {
  const int64_t first = a, second = b;
  const bool stays = (first < second) == ascending;
  a = stays ? first : second;
  b = stays ? second : first;
}

template <class Op, int Width, int Threads>
struct Sort {
  FL_CONSTANT int held = 4;
  FL_CONSTANT int team = Width / held;

  using Word = int64_t;
  FL_CONSTANT int words = team > 32 ? held * Threads : 1;

  static void run(thread const Op& op, threadgroup Word* shared, uint3 block, int worker) {
    const int member = worker % team, unit = int(block.x) * (Threads / team) + worker / team;
    const int row = unit / op.tiles(), tile = unit % op.tiles();
    const bool exists = row < op.rows();

    Lanes<int64_t, held> x;
    FL_UNROLL for (int e = 0; e < held; ++e) {
      const int j = tile * Width + e * team + member;
      x[e] = exists && j < op.length() ? op.word(row, j) : int64_t(0x7ffffffffffffffe);
    }
    order(x[0], x[1], true);
    order(x[2], x[3], false);
    for (int span = 1; span <= team; span *= 2) {
      const bool ascending = (member & span) == 0;
      for (int step = span / 2; step > 0; step /= 2) {
        Lanes<int64_t, held> other;
        if (step >= 32) {
          sync_threadgroup();
          FL_UNROLL for (int e = 0; e < held; ++e) shared[e * Threads + worker] = x[e];
          sync_threadgroup();
          FL_UNROLL for (int e = 0; e < held; ++e) other[e] = shared[e * Threads + (worker ^ step)];
        } else {
          FL_UNROLL for (int e = 0; e < held; ++e) other[e] = exchange(x[e], step);
        }
        const bool takes_less = ((member & step) == 0) == ascending;
        FL_UNROLL for (int e = 0; e < held; ++e) {
          x[e] = (x[e] < other[e]) == takes_less ? x[e] : other[e];
        }
      }
      order(x[0], x[2], ascending);
      order(x[1], x[3], ascending);
      order(x[0], x[1], ascending);
      order(x[2], x[3], ascending);
    }
    FL_UNROLL for (int e = 0; e < held; ++e) {
      const int j = member * held + e;
      if (exists && j < op.kept()) op.store(row, tile, j, x[e]);
    }
  }
};

}  // namespace fl
