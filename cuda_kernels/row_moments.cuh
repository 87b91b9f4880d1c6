// A layer norm or an RMS norm between two GEMMs, with no kernel of its own.
//
// The first one's epilogue stores the moments of each band of columns. The second combines those of
// its rows while it multiplies them raw, and its epilogue corrects the sums. (It is slower to take
// the moments there from shared memory, since each tile of a row would do it again.)
//
// The first one's `store` returns the run, and `measured(batch, m, n)` says where its band's mean
// and variance go. The second one has `epsilon`, `centred`, `bands` and `moments(batch, m, band)`,
// which says where they are, and its `store` takes Normalised sums.
#pragma once

#include "prelude.cuh"
#include "tiles.cuh"

namespace fl {

// The mean and the variance of a band, of which four lanes each have a run.
template <int N>
FL_INLINE Lanes<float, 2> band_moments(Lanes<float, N> x) {
  const float mean = team_reduce<4>(across(x, Sum{}), Sum{}) * (0.25f / N);
#pragma unroll
  for (int i = 0; i < N; ++i) x[i] = (x[i] - mean) * (x[i] - mean);
  return {mean, team_reduce<4>(across(x, Sum{}), Sum{}) * (0.25f / N)};
}

// The norm is (x - mean) * factor.
struct Moments {
  float mean, factor;
};

// Sums of the raw row.
template <int N>
struct Normalised : Lanes<float, N>, Moments {};

template <class Op>
struct RowMoments {
  FL_INLINE void fetch(const Op&, int, int) {}
  FL_INLINE Moments whole() const { return {}; }
};

// The four lanes of a row take its bands in turn.
template <class Op>
  requires requires { Op::epsilon; }
struct RowMoments<Op> {
  static constexpr int share = ceil_div(Op::bands, 4);

  Lanes<float, 2> parts[share];

  FL_INLINE void fetch(const Op& op, int batch, int m) {
#pragma unroll
    for (int i = 0; i < share; ++i) {
      parts[i] = load_lanes<2>(op.moments(batch, m, min(4 * i + threadIdx.x % 4, Op::bands - 1)));
    }
  }

  // Distances from the first band's mean cancel little, and are zero in an even row. Then so is the
  // norm, whatever the rounding of its product.
  FL_INLINE Moments whole() const {
    const float first = Op::centred ? __shfl_sync(~0u, parts[0][0], threadIdx.x & 28, 32) : 0;
    float total = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < share; ++i) {
      if (4 * i + 4 > Op::bands && 4 * i + threadIdx.x % 4 >= Op::bands) break;
      const float distance = parts[i][0] - first;
      total += distance;
      squares += fmaf(distance, distance, parts[i][1]);
    }
    const float offset = Op::centred ? team_reduce<4>(total, Sum{}) * (1.0f / Op::bands) : 0;
    const float variance = team_reduce<4>(squares, Sum{}) * (1.0f / Op::bands) - offset * offset;
    return {first + offset, Op::centred && variance <= 0 ? 0 : rsqrt(variance + Op::epsilon)};
  }
};

}  // namespace fl
