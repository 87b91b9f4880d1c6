// A few rows of activations times a matrix of constants, plain or quantised, at the speed of
// memory. The grid is rows x threadgroups, so that rows read the same weights at the same time.
//
// A SIMD group takes four rows of weights at a time, straight from device memory, with neighbouring
// threads on neighbouring runs. So each thread has four independent reads in flight, and each
// element of x that it loads serves four of them. After the prologue no SIMD group waits for
// another. Every threadgroup repeats that prologue, so the taller the matrix, the more `Groups` it
// has and the more `Turns` they take.
//
// Op provides:
//   T, Format               the type of x, and of the weights too if their format is void
//   depth                   a multiple of 8, or of 64 for codes
//   units, span             the epilogue needs the sums of a unit's 1 or 2 rows together
//   column(unit, which)     that row of the weights
//   weights(), scales()     row-major constants
//   prologue(row, x, team)  all threads call it. It gives the address of x, which it has written to
//                           threadgroup memory if it is `held` there
//   store(row, unit, sums)
#pragma once

#include "formats.metal"

namespace fl {

// The product of x with `width` weights, from column `k` of a row.
template <class F>
struct Weights {
  FL_CONSTANT int width = 16;

  template <class Op>
  static float times(thread const Op& op, uint64_t row, uint k, Lanes<float, 16> x) {
    const uint pitch = F::scale_column(Op::depth + F::span - 1);
    const Affine own = F::affine(op.scales() + row * pitch + F::scale_column(k), k);
    device const uint8_t* codes =
        op.weights() + row * F::code_column(Op::depth) + F::code_column(k);
    const float sum =
        F::has_nibbles ? nibbles(codes, x) : dot(F::template numbers<16>(codes, 0), x);
    if (!F::has_offsets) return sum * own.scale;
    const float total = metal::fma(sum, own.scale, across(x, Sum{}) * own.offset);
    return total == total ? total : by_weight(codes, own, x);
  }

  // The two parts of that sum make a NaN of an infinity in x.
  static float by_weight(device const uint8_t* codes, Affine own, Lanes<float, 16> x) {
    Lanes<float, 16> weights = F::template numbers<16>(codes, 0);
    FL_UNROLL for (int l = 0; l < 16; ++l) weights[l] =
        metal::fma(weights[l], own.scale, own.offset);
    return dot(weights, x);
  }

  // Four bits come so fast that arithmetic counts. A code is masked but not shifted down: x is
  // scaled to make up for that, which is exact. That and the sum of x are common to the four rows.
  static float nibbles(device const uint8_t* codes, Lanes<float, 16> x) {
    const auto words = load_lanes<4>(reinterpret_cast<device const uint16_t*>(codes));
    float sum = 0.0f;
    FL_UNROLL for (int l = 0; l < 16; ++l) {
      const int one = 1 << (l % 4 * 4);
      sum = metal::fma(float(words[l / 4] & (15 * one)), x[l] * (1.0f / float(one)), sum);
    }
    return sum;
  }
};

template <>
struct Weights<void> {
  FL_CONSTANT int width = 8;

  template <class Op>
  static float times(thread const Op& op, uint64_t row, uint k, Lanes<float, 8> x) {
    return dot(load_lanes<8>(op.weights() + row * Op::depth + k), x);
  }
};

template <class Op, int Groups, int Turns>
struct Gemv {
  using compute_t = typename Op::T;
  FL_CONSTANT int rows = 4;
  FL_CONSTANT int units = rows / Op::span;
  FL_CONSTANT int width = Weights<typename Op::Format>::width;

  using Word = int64_t;
  FL_CONSTANT int words =
      32 + (Op::held ? Op::depth * int(sizeof(compute_t)) / 8 : 0);  // A team's, then x.

  static void run(thread const Op& op, threadgroup Word* shared, uint3 block, int worker) {
    const int row = int(block.x);
    const auto x = op.prologue(row, reinterpret_cast<threadgroup compute_t*>(shared + 32),
                               Team{shared, worker});
    if (Op::held) sync_threadgroup();

    const int member = worker % 32;
    for (int turn = 0; turn < Turns; ++turn) {
      const int first = ((int(block.y) * Turns + turn) * Groups + worker / 32) * units;
      if (first >= Op::units) return;
      uint64_t chosen[rows];
      FL_UNROLL for (int r = 0; r < rows; ++r) {
        const int unit = minimum(first + r / Op::span, Op::units - 1);
        chosen[r] = uint64_t(op.column(unit, r % Op::span));
      }

      Lanes<float, rows> sums = splat<rows>(0.0f);
      for (int k = member * width; k < Op::depth; k += 32 * width) {
        const Lanes<float, width> run = load_lanes<width>(x + k);
        FL_UNROLL for (int r = 0; r < rows; ++r) {
          sums[r] += Weights<typename Op::Format>::times(op, chosen[r], uint(k), run);
        }
      }

      // The first few threads finish a unit each.
      Lanes<float, Op::span> own = splat<Op::span>(0.0f);
      FL_UNROLL for (int r = 0; r < rows; ++r) {
        const float total = metal::simd_sum(sums[r]);
        if (member == r / Op::span) own[r % Op::span] = total;
      }
      if (member < units && first + member < Op::units) op.store(row, first + member, own);
    }
  }
};

}  // namespace fl
