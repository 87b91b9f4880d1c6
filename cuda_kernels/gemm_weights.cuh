// One slice of the GEMM's second operand in shared memory: row by row, or in strips. Those stay
// packed until a warp needs them, so that a ring holds as much of the depth as it can.
#pragma once

#include "scaled_codes.cuh"

namespace fl {

template <class Op, int BN, int BK>
struct WeightSlice {
  Tile<typename Op::T, BN, BK> values;

  template <int Threads>
  FL_INLINE void fill(const Op& op, int batch, Span columns, Span depth) {
    values.template fill<Threads>(columns, depth, [&](int n, int k) { return op.b(batch, n, k); });
  }

  // Of 8 columns, over 64 bytes of the depth from `k`.
  FL_INLINE Fragment fragment(const Op&, int column, int strip, int k) {
    const uint32_t lane = threadIdx.x % 32;
    const auto* first = values.at(column + lane % 8, k + lane / 8 * values.chunk);
    return load_fragment(first + 8 * strip * values.pitch);
  }

  // Four floats of a column, from global memory.
  static FL_INLINE Lanes<float, 4> run(const Op& op, int batch, int n, int k) {
    return load_lanes<4>(op.b(batch, n, k));
  }
};

// `k` must be known when compiling, so no warps share the depth.
template <class Op, int BN, int BK>
  requires requires { Op::strips; }
struct WeightSlice<Op, BN, BK> {
  static constexpr int words = Op::Codes::words;
  static_assert(BK == group_columns);

  alignas(16) uint32_t groups[BN / 8][words];

  template <int Threads>
  FL_INLINE void fill(const Op& op, int batch, Span columns, Span depth) {
    const int first = first_strip(op, batch) + columns.begin / 8;
#pragma unroll 4
    for (uint32_t i = 4 * threadIdx.x; i < BN / 8 * words; i += 4 * Threads) {
      const uint32_t* group = Strips<Op>(op).at(first + i / words, depth.begin / BK);
      copy_async(groups[0] + i, group + i % words, false);
    }
  }

  FL_INLINE Fragment fragment(const Op& op, int column, int strip, int k) {
    const int part = k * sizeof(typename Op::T) / 64;
    return Strips<Op>(op).read(groups[column / 8 + strip]).fragment(part);
  }

  static FL_INLINE Lanes<float, 4> run(const Op& op, int batch, int n, int k) {
    const Strips<Op> strips(op);
    const uint32_t* group = strips.at(first_strip(op, batch) + n / 8, k / BK);
    Lanes<float, 4> weights;
#pragma unroll 1
    for (int i = 0; i < 4; ++i) {
      const auto codes = strips.read(group, n % 8 * 4 + i);
      weights[i] = __uint_as_float(codes.fragment(k % BK / 16)[k / 4 % 4]);
    }
    return weights;
  }
};

}  // namespace fl
