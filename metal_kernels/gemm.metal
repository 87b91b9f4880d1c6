// C = A B', batched, for half, bfloat and float. A is read through a hook, so this is also the
// convolution. Either operand may be transposed, and B may be quantised.
//
// Four SIMD groups, GroupsM x GroupsN x GroupsK, each keep up to 32 x 32 sums in registers: that is
// 16 products for 8 loads, and leaves registers for several threadgroups on a core. Apple GPUs have
// no asynchronous copy, so it is those others that hide a fetch, and a threadgroup takes about half
// of the memory that it may. A large problem has 2 x 2 x 1 groups, which fetch least for each
// product. A small one spreads them along the depth, which makes more tiles and each one shorter.
// The sums meet in threadgroup memory, from where neighbouring threads store neighbouring columns.
//
// Op provides:
//   rows(), columns(), depth()
//   a(batch, m, k), b(batch, n, k)    the address of a run of elements
//   a_run, b_run                  8, 4, 2 or 1 elements, which divides the axis that they lie along
//   a_transposed, b_transposed    whether that axis is m or n, and not k
//   has(batch, m, k)              false where A is padding, and its address is not read
//   store(batch, m, n, sums)      the epilogue, called once for every store_lanes columns
//   Format                        void, unless b() gives codes; depth() is then a multiple of 64
//   scales(batch, n, k)           where theirs begin
#pragma once

#include "formats.metal"
#include "tiles.metal"

namespace fl {

template <int Run, bool Transposed, class Operand>
inline Chunk gather(Operand operand, int row, int k) {
  Chunk chunk = splat<8>(0.0f);
  FL_UNROLL for (int first = 0; first < 8; first += Run) {
    const int i = Transposed ? row + first : row, j = Transposed ? k : k + first;
    if (!operand.has(i, j)) continue;
    const Lanes<float, Run> run = operand.run(i, j);
    FL_UNROLL for (int l = 0; l < Run; ++l) chunk[first + l] = run[l];
  }
  return chunk;
}

template <class Op>
struct GemmLeft {
  thread const Op& op;
  int batch;

  bool has(int m, int k) const { return m < op.rows() && k < op.depth() && op.has(batch, m, k); }
  Lanes<float, Op::a_run> run(int m, int k) const {
    return load_lanes<Op::a_run>(op.a(batch, m, k));
  }
  Chunk chunk(int m, int k) const { return gather<Op::a_run, Op::a_transposed>(*this, m, k); }
};

template <class Op, class F>
struct GemmRight {
  thread const Op& op;
  int batch;

  Chunk chunk(int n, int k) const {
    Chunk weights = splat<8>(0.0f);
    if (n >= op.columns() || k >= op.depth()) return weights;
    const Chunk numbers = F::template numbers<8>(op.b(batch, n, k), uint(k));
    const Affine own = F::affine(op.scales(batch, n, k), uint(k));
    FL_UNROLL for (int l = 0; l < 8; ++l) weights[l] =
        metal::fma(numbers[l], own.scale, own.offset);
    return weights;
  }
};

template <class Op>
struct GemmRight<Op, void> {
  thread const Op& op;
  int batch;

  bool has(int n, int k) const { return n < op.columns() && k < op.depth(); }
  Lanes<float, Op::b_run> run(int n, int k) const {
    return load_lanes<Op::b_run>(op.b(batch, n, k));
  }
  Chunk chunk(int n, int k) const { return gather<Op::b_run, Op::b_transposed>(*this, n, k); }
};

// A SIMD group makes M x N matrices. The grid is row tiles x column tiles x batches, so that
// threadgroups which run together share their weights.
template <class Op, int M, int N, int GroupsM, int GroupsN, int GroupsK>
struct Gemm {
  FL_CONSTANT int threads = 32 * GroupsM * GroupsN * GroupsK;
  FL_CONSTANT int BM = 8 * M * GroupsM;
  FL_CONSTANT int BN = 8 * N * GroupsN;
  FL_CONSTANT int BK = 16 * GroupsK;
  using A = Tile<BM, BK, Op::a_transposed>;
  using B = Tile<BN, BK, Op::b_transposed>;
  FL_CONSTANT int operand_floats = A::floats + B::floats;
  FL_CONSTANT int sum_floats = GroupsK * BM * BN;

  using Word = float;
  FL_CONSTANT int words = operand_floats > sum_floats ? operand_floats : sum_floats;

  static void run(thread const Op& op, threadgroup Word* shared, uint3 block, int worker) {
    const int first_row = int(block.x) * BM, first_column = int(block.y) * BN, batch = int(block.z);
    const int group = worker / 32, part = group / (GroupsM * GroupsN);
    const int row = group / GroupsN % GroupsM * 8 * M, column = group % GroupsN * 8 * N;
    const A a{shared};
    const B b{shared + A::floats};

    Matrix sums[M * N];
    FL_UNROLL for (int i = 0; i < M * N; ++i) sums[i] = zero_matrix();
    for (int k = 0; k < op.depth(); k += BK) {
      a.template fill<threads>(GemmLeft<Op>{op, batch}, first_row, k, worker);
      b.template fill<threads>(GemmRight<Op, typename Op::Format>{op, batch}, first_column, k,
                               worker);
      sync_threadgroup();
      FL_UNROLL for (int step = 0; step < 16; step += 8) {
        Matrix left[M], right[N];
        FL_UNROLL for (int m = 0; m < M; ++m) {
          a.template load<false>(left[m], row + 8 * m, 16 * part + step);
        }
        FL_UNROLL for (int n = 0; n < N; ++n) {
          b.template load<true>(right[n], column + 8 * n, 16 * part + step);
        }
        FL_UNROLL for (int i = 0; i < M * N; ++i) {
          metal::simdgroup_multiply_accumulate(sums[i], left[i / N], right[i % N], sums[i]);
        }
      }
      sync_threadgroup();
    }

    threadgroup float* own = shared + (part * BM + row) * BN + column;
    FL_UNROLL for (int i = 0; i < M * N; ++i) {
      metal::simdgroup_store(sums[i], own + i / N * 8 * BN + i % N * 8, BN);
    }
    sync_threadgroup();

    constexpr int lanes = Op::store_lanes;
    for (int at = worker * lanes; at < BM * BN; at += threads * lanes) {
      const int m = first_row + at / BN, n = first_column + at % BN;
      if (m >= op.rows() || n >= op.columns()) continue;
      Lanes<float, lanes> total = load_lanes<lanes>(shared + at);
      FL_UNROLL for (int other = 1; other < GroupsK; ++other) {
        FL_UNROLL for (int l = 0; l < lanes; ++l) total[l] += shared[other * BM * BN + at + l];
      }
      op.store(batch, m, n, total);
    }
  }
};

}  // namespace fl
