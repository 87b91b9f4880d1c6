// The way to the epilogue for a warpgroup whose sums are 64 columns of the result by `Height` rows.
//
// They pass through shared memory, 16 rows at a time. A thread then has 8 columns of one row, and a
// warp stores whole lines. Reads start `Ahead` rounds early.
#pragma once

#include "instructions.cuh"

namespace fl {

struct TransposedSums {
  float bands[2][16][68];

  template <int Height, int Ahead, class Op>
  FL_INLINE void store(const Op& op, const Accumulator (&c)[Height / 8], int first_row,
                       int first_column) {
    constexpr int lanes = Op::store_lanes, rounds = Height / 16;
    static_assert(rounds % 2 == 0, "or the next tile would write the band that is being read");
    const uint32_t own = threadIdx.x % 128, lane = own % 32;
    const int row = first_row + own / 8, column = first_column + own % 8 * 8;
    typename Op::Fetched fetched[Ahead][8 / lanes];
    const auto fetch = [&](int round) {
#pragma unroll
      for (int i = 0; i < 8; i += lanes) {
        fetched[round % Ahead][i / lanes] = op.fetch(0, min(row + 16 * round, op.rows() - 1),
                                                     min(column + i, op.columns() - lanes));
      }
    };
    const auto share = [&](int round) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        *at(round, i / 4 * 8 + lane % 4 * 2 + i % 2, own / 32 * 2 + i / 2 % 2, lane / 4) =
            c[2 * round + i / 4][i % 4];
      }
    };
#pragma unroll
    for (int round = 0; round < Ahead; ++round) fetch(round);
    share(0);
#pragma unroll
    for (int round = 0; round < rounds; ++round) {
      Team(nullptr, threadIdx.x / 128).sync<128>();
      const Lanes<float, 4> halves[] = {load_lanes<4>(at(round, own / 8, own % 8, 0)),
                                        load_lanes<4>(at(round, own / 8, own % 8, 4))};
      if (round + 1 < rounds) share(round + 1);
#pragma unroll
      for (int i = 0; i < 8; i += lanes) {
        Lanes<float, lanes> sums;
#pragma unroll
        for (int l = 0; l < lanes; ++l) sums[l] = halves[(i + l) / 4][(i + l) % 4];
        if (row + 16 * round < op.rows() && column + i < op.columns()) {
          op.store(0, row + 16 * round, column + i, sums, fetched[round % Ahead][i / lanes]);
        }
      }
      if (round + Ahead < rounds) fetch(round + Ahead);
    }
  }

 private:
  // Column `i` of a run of 8. The halves lie apart, so that no access meets a bank twice.
  FL_INLINE float* at(int round, uint32_t row, uint32_t run, uint32_t i) {
    return &bands[round % 2][row][i / 4 * 36 + run * 4 + i % 4];
  }
};

}  // namespace fl
