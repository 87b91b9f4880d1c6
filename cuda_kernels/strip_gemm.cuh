// C = A B' for half and bfloat on sm_90, where B is a weight in strips.
//
// The weights are the left operand of the products, which may be held in registers, so they are
// unpacked on their way there and never written back. A block makes one tile after another, of
// `Height` rows of A by 64 columns for each of its `Groups` warpgroups. Another warpgroup loads:
// one warp fills `Stages` slabs of A, each 128 bytes deep, and three fill `WeightStages` groups of
// B. If A is e4m3 like B, a slab is a whole group, and they are multiplied as they are.
//
// Op provides what `Strips` asks of it, what gemm.cuh asks for its epilogue, and a_start(), where
// A begins in its tensor map.
#pragma once

#include "gemm.cuh"
#include "warpgroups.cuh"

namespace fl {

// A warp's sums are 16 columns of the result by `Height` rows. They are transposed through shared
// memory, 16 rows at a time, and a lane then has 8 columns of one. Reads start `Ahead` rounds
// early.
template <int Height, int Ahead, class Op>
FL_INLINE void store_transposed(const Op& op, const Accumulator (&c)[Height / 8],
                                float (&square)[16][20], int first_row, int first_column) {
  constexpr int lanes = Op::store_lanes, rounds = Height / 16;
  const uint32_t lane = threadIdx.x % 32;
  const int own_row = first_row + lane / 2, own_column = first_column + lane % 2 * 8;
  typename Op::Fetched fetched[Ahead][8 / lanes];
  const auto fetch = [&](int round) {
#pragma unroll
    for (int i = 0; i < 8; i += lanes) {
      fetched[round % Ahead][i / lanes] = op.fetch(0, min(own_row + 16 * round, op.rows() - 1),
                                                   min(own_column + i, op.columns() - lanes));
    }
  };
#pragma unroll
  for (int round = 0; round < Ahead; ++round) fetch(round);
#pragma unroll
  for (int round = 0; round < rounds; ++round) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      square[i / 4 * 8 + lane % 4 * 2 + i % 2][lane / 4 + i / 2 % 2 * 8] =
          c[2 * round + i / 4][i % 4];
    }
    __syncwarp();
    const int m = own_row + 16 * round;
#pragma unroll
    for (int i = 0; i < 8; i += lanes) {
      const auto sums = load_lanes<lanes>(&square[lane / 2][lane % 2 * 8 + i]);
      if (m < op.rows() && own_column + i < op.columns()) {
        op.store(0, m, own_column + i, sums, fetched[round % Ahead][i / lanes]);
      }
    }
    if (round + Ahead < rounds) fetch(round + Ahead);
  }
}

// Adds a group of a warp's two strips. The second half is unpacked while the first multiplies, and
// the other warpgroups multiply while this one reads.
template <class T, int Stages, int N, class Pair, class Shared>
FL_INLINE void multiply_unpacked(Accumulator (&c)[N], const Pair& pair, Shared& shared,
                                 Barrier& read, uint32_t step) {
  Fragment left[2][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int part = 2 * half + i / 2;
      left[half][i] = stacked(pair[0].fragment(part), pair[1].fragment(part), i % 2);
    }
    pin(left[half]);
    const uint32_t slab = 2 * step + half;
    shared.a_full[slab % Stages].wait(slab / Stages);
    __syncwarp();
    const auto right = Descriptor::swizzled(&shared.a[slab % Stages]);
    begin_products<true>();
#pragma unroll
    for (int i = 0; i < 4; ++i) start_product<T, false>(c, left[half][i], right.at(0, 16 * i));
    commit_products();
  }
  read.arrive();
  wait_for_products<1>();
  if (threadIdx.x % 32 == 0) shared.a_empty[2 * step % Stages].arrive();
  wait_for_products<0>();
  pin(left[0]), pin(left[1]), pin(c);
  if (threadIdx.x % 32 == 0) shared.a_empty[(2 * step + 1) % Stages].arrive();
}

// The units keep few bits of a sum in FP8, so a group's is added in float32, with its scale.
template <int Stages, int N, class Shared>
FL_INLINE void multiply_e4m3(Accumulator (&c)[N], Fp8Group upper, Fp8Group lower, Shared& shared,
                             Barrier& read, uint32_t step) {
  const uint32_t lane = threadIdx.x % 32;
  const float scales[] = {upper.scale(lane / 4), lower.scale(lane / 4)};
  Fragment left[4];
#pragma unroll
  for (int i = 0; i < 4; ++i)
    left[i] = stacked(upper.fragment(i / 2), lower.fragment(i / 2), i % 2);
  Accumulator part[N];
  pin(left), pin(part);
  shared.a_full[step % Stages].wait(step / Stages);
  __syncwarp();
  const auto right = Descriptor::swizzled(&shared.a[step % Stages]);
  begin_products<true>();
#pragma unroll
  for (int i = 0; i < 4; ++i) start_e4m3_product(part, left[i], right.at(0, 16 * i), i > 0);
  commit_products();
  read.arrive();
  wait_for_products<0>();
  pin(left), pin(part);
  if (lane == 0) shared.a_empty[step % Stages].arrive();
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) {
    c[i / 4][i % 4] = fmaf(part[i / 4][i % 4], scales[i % 4 / 2], c[i / 4][i % 4]);
  }
}

// Unless it is 0, threads that multiply get `Many` registers.
template <class Op, int Height, int Groups, int Stages, int WeightStages, int Many, int Ahead>
FL_INLINE void strip_gemm(const Op& op, const TensorMap& map) {
  using T = typename Op::T;
  constexpr int words = Op::Codes::words, weight_loaders = 3, slabs = sizeof(RowElement<Op>);

  // backends/cuda/strip_tiling.py adds up the same sizes.
  struct Shared {
    Tile<T, Height, 64> a[Stages];
    uint32_t b[WeightStages][8 * Groups][words];
    float squares[4 * Groups][16][20];
    Barrier a_full[Stages], a_empty[Stages], b_full[WeightStages], b_empty[WeightStages];
  };
  Shared& shared = *static_cast<Shared*>(swizzle_aligned_shared());

  launch_dependents();
  // Rows go fastest, so that the blocks which need the same weights read them at the same time.
  const uint32_t row_tiles = ceil_div(op.rows(), Height);
  const uint32_t tiles = row_tiles * ceil_div(Op::strips, 8 * Groups);
  const uint32_t warp = uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  const Strips<Op> strips(op);
  if (threadIdx.x == 0) map.prefetch(), open_all(shared.a_full, 1);
  if (threadIdx.x == 32) open_all(shared.a_empty, 4 * Groups);
  if (threadIdx.x == 64) open_all(shared.b_full, weight_loaders);
  if (threadIdx.x == 96) open_all(shared.b_empty, 128 * Groups);
  __syncthreads();

  // A block's groups are numbered by `step`, in the order that they are loaded.
  if (warp < 4) {
    if constexpr (Many > 0) release_registers<Groups == 2 ? 40 : 32>();
    if (warp == 0) wait_for_producer();
    if (lane != 0) return;
#pragma unroll 1
    for (uint32_t tile = blockIdx.x, step = 0; tile < tiles; tile += gridDim.x) {
      const int row = tile % row_tiles * Height, first_strip = tile / row_tiles * 8 * Groups;
#pragma unroll 1
      for (uint32_t group = 0; group < Op::groups; ++group, ++step) {
        if (warp == 0) {
#pragma unroll
          for (int i = 0; i < slabs; ++i) {
            const uint32_t slab = slabs * step + i, slot = slab % Stages;
            if (slab >= Stages) shared.a_empty[slot].wait(slab / Stages - 1);
            shared.a_full[slot].arrive_expecting(sizeof(shared.a[0]));
            shared.a_full[slot].copy_box(&shared.a[slot], map, op.a_start(), row,
                                         64 * (slabs * group + i));
          }
          continue;
        }
        const uint32_t slot = step % WeightStages;
        const int begin = (warp - 1) * 8 * Groups / weight_loaders;
        const int end = warp * 8 * Groups / weight_loaders;
        if (step >= WeightStages) shared.b_empty[slot].wait(step / WeightStages - 1);
        shared.b_full[slot].arrive_expecting((end - begin) * words * 4);
#pragma unroll 1
        for (int i = begin; i < end; ++i) {
          shared.b_full[slot].template copy_bulk<false>(
              shared.b[slot][i], strips.at(first_strip + i, group), words * 4);
        }
      }
    }
    return;
  }

  if constexpr (Many > 0) acquire_registers<Many>();
  const uint32_t own = warp - 4;
  wait_for_producer();
#pragma unroll 1
  for (uint32_t tile = blockIdx.x, step = 0; tile < tiles; tile += gridDim.x) {
    Accumulator c[Height / 8] = {};
    pin(c);
#pragma unroll 1
    for (uint32_t group = 0; group < Op::groups; ++group, ++step) {
      const uint32_t slot = step % WeightStages;
      shared.b_full[slot].wait(step / WeightStages);
      const uint32_t *upper = shared.b[slot][2 * own], *lower = shared.b[slot][2 * own + 1];
      if constexpr (slabs == 1) {
        multiply_e4m3<Stages>(c, {upper}, {lower}, shared, shared.b_empty[slot], step);
      } else {
        multiply_unpacked<T, Stages>(c, strips.read_pair(upper, lower), shared,
                                     shared.b_empty[slot], step);
      }
    }
    store_transposed<Height, Ahead>(op, c, shared.squares[own], tile % row_tiles * Height,
                                    tile / row_tiles * 64 * Groups + 16 * own);
  }
}

}  // namespace fl
