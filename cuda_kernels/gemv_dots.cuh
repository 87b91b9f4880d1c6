// A warp's dot products of x with a few rows of weights, all in shared memory. In each step a lane
// takes eight consecutive columns, so rows need no padding and arrive as plain runs of bytes.
//
// For half and bfloat, the matrix units save widening every element. When each lane gives them its
// own columns of a row and of x, the diagonal of the product holds the dot product of each quad of
// lanes. The rest of the product is wasted, which costs nothing at the speed of memory.
#pragma once

#include "instructions.cuh"
#include "prelude.cuh"

namespace fl {

// Zeros past the end of a row, where shared memory may hold anything.
FL_INLINE Fragment load_words(const void* p, bool inside) {
  if (!inside) return {};
  return load_lanes<4>(static_cast<const uint32_t*>(p));
}

// This lane's share of the dot products over the first `width` of `Columns`. For float, they are
// plain FMAs: the matrix units would round to TF32.
template <int Columns, int Rows>
FL_INLINE Lanes<float, Rows> lane_dots(const float* x, const float (&rows)[Rows][Columns],
                                       int width) {
  Lanes<float, Rows> sums{};
#pragma unroll 2
  for (int k = threadIdx.x % 32 * 8; k < width; k += 256) {
    const Lanes<float, 8> right = load_lanes<8>(x + k);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const Lanes<float, 8> left = load_lanes<8>(rows[r] + k);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[r] = fmaf(left[i], right[i], sums[r]);
    }
  }
  return sums;
}

// A quad's entry on the diagonal of a product's upper or lower half, if this lane holds it.
FL_INLINE float diagonal(const Accumulator& c, bool lower) {
  return threadIdx.x / 4 % 2 ? c[2 * lower + 1] : c[2 * lower];
}

FL_INLINE bool on_diagonal() { return threadIdx.x % 4 == threadIdx.x % 32 / 8; }

// The two halves of the left operand are a lane's even pairs of one row, and its odd pairs.
template <int Columns, int Rows, class T>
FL_INLINE Lanes<float, Rows> lane_dots(const T* x, const T (&rows)[Rows][Columns], int width) {
  Accumulator uppers[Rows] = {}, lowers[Rows] = {};
#pragma unroll
  for (int first = 0; first < Columns; first += 256) {
    const uint32_t k = first + threadIdx.x % 32 * 8;
    const Fragment right = load_words(x + k, k < width);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const Fragment left = load_words(rows[r] + k, k < width);
      mma<T>(uppers[r], left, right[0], right[2]);
      mma<T>(lowers[r], left, right[1], right[3]);
    }
  }
  Lanes<float, Rows> sums;
#pragma unroll
  for (int r = 0; r < Rows; ++r) {
    sums[r] = on_diagonal() ? diagonal(uppers[r], false) + diagonal(lowers[r], true) : 0.0f;
  }
  return sums;
}

}  // namespace fl
