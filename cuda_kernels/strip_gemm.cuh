// C = A B' for half and bfloat on sm_90, where B is a weight in strips.
//
// The weights are the left operand of the products, which may be held in registers, so they are
// unpacked on their way there and never written back. A block makes one tile after another, of
// `Height` rows of A by 64 columns for each of its `Groups` warpgroups. Another warpgroup loads:
// one warp fills `Stages` slabs of A, each 128 bytes deep, and two fill `WeightStages` groups of
// B. If A is e4m3 like B, a slab is a whole group, and they are multiplied as they are.
//
// Small tiles ask more of L2 than it gives. So a cluster may have two blocks `Down` the rows or
// two `Across` the columns, and each loads half of the operand that they share, for both.
//
// Op provides what `Strips` asks of it, what gemm.cuh asks for its epilogue, and a_start(), where
// A begins in its tensor map.
#pragma once

#include "gemm.cuh"
#include "transposed_sums.cuh"
#include "warpgroups.cuh"

namespace fl {

// The barriers of a ring that is alike in `Blocks` blocks. Steps count its fills from 0.
template <int Stages, int Blocks>
struct RingBarriers {
  Barrier full[Stages], empty[Stages];

  FL_INLINE void open(int loaders, int readers) {
    open_all(full, loaders), open_all(empty, readers * Blocks);
  }

  // For a loader. Returns the barrier that its copies report to.
  FL_INLINE Barrier& begin_fill(uint32_t step, int bytes) {
    if (step >= Stages) empty[step % Stages].wait(step / Stages - 1);
    full[step % Stages].arrive_expecting(bytes);
    return full[step % Stages];
  }

  // For each warp that reads. Returns the slot.
  FL_INLINE uint32_t acquire(uint32_t step) {
    full[step % Stages].wait(step / Stages);
    return step % Stages;
  }

  FL_INLINE void release(uint32_t step) {
    const uint32_t lane = threadIdx.x % 32;
    if (lane < Blocks)
      Blocks > 1 ? empty[step % Stages].arrive_in(lane) : empty[step % Stages].arrive();
  }
};

// Adds a group of a warp's two strips. The second half is unpacked while the first multiplies, and
// the other warpgroups multiply while this one reads.
template <class T, int N, class Pair, class Shared>
FL_INLINE void multiply_unpacked(Accumulator (&c)[N], const Pair& pair, Shared& shared,
                                 uint32_t step) {
  Fragment left[2][4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int part = 2 * half + i / 2;
      left[half][i] = stacked(pair[0].fragment(part), pair[1].fragment(part), i % 2);
    }
    pin(left[half]);
    const auto right = Descriptor::swizzled(&shared.a[shared.a_ring.acquire(2 * step + half)]);
    __syncwarp();
    begin_products<true>();
#pragma unroll
    for (int i = 0; i < 4; ++i) start_product<T, false>(c, left[half][i], right.at(0, 16 * i));
    commit_products();
  }
  shared.b_ring.release(step);
  wait_for_products<1>();
  shared.a_ring.release(2 * step);
  wait_for_products<0>();
  pin(left[0]), pin(left[1]), pin(c);
  shared.a_ring.release(2 * step + 1);
}

// The units keep few bits of a sum in FP8, so a group's is added in float32, with its scale. Where
// registers cannot hold both for all rows, the rows take several `Passes`.
template <int Passes, int N, class Shared>
FL_INLINE void multiply_e4m3(Accumulator (&c)[N], Fp8Group upper, Fp8Group lower, Shared& shared,
                             uint32_t step) {
  const uint32_t lane = threadIdx.x % 32;
  const float scales[] = {upper.scale(lane / 4), lower.scale(lane / 4)};
  Fragment left[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    left[i] = stacked(upper.fragment(i / 2), lower.fragment(i / 2), i % 2);
  }
  pin(left);
  const auto right = Descriptor::swizzled(&shared.a[shared.a_ring.acquire(step)]);
  __syncwarp();
#pragma unroll
  for (int first = 0; first < N; first += N / Passes) {
    Accumulator part[N / Passes];
    pin(part);
    begin_products<true>();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      start_e4m3_product(part, left[i], right.at(8 * first, 16 * i), i > 0);
    }
    commit_products();
    if (first == 0) shared.b_ring.release(step);
    wait_for_products<0>();
    pin(left), pin(part);
    if (first + N / Passes == N) shared.a_ring.release(step);
#pragma unroll
    for (int i = 0; i < 4 * N / Passes; ++i) {
      float& sum = c[first + i / 4][i % 4];
      sum = fmaf(part[i / 4][i % 4], scales[i % 4 / 2], sum);
    }
    if constexpr (Passes > 1) pin(c);
  }
}

// Tiles go down the rows first or along them, so that the blocks which need the same part of the
// larger operand read it at the same time. Unless it is 0, threads that multiply get `Many`
// registers.
template <class Op, int Height, int Groups, int Down, int Across, bool RowsFirst, int Stages,
          int WeightStages, int Many, int Passes, int Ahead>
FL_INLINE void strip_gemm(const Op& op, const TensorMap& map) {
  using T = typename Op::T;
  constexpr int words = Op::Codes::words, slabs = sizeof(RowElement<Op>), blocks = Down * Across;
  constexpr int weight_loaders = 2, share = 8 * Groups / weight_loaders;
  static_assert(blocks <= 2);

  // backends/cuda/strip_tiling.py adds up the same sizes.
  struct Shared {
    Tile<T, Height, 64> a[Stages];
    uint32_t b[WeightStages][8 * Groups][words];
    TransposedSums sums[Groups];
    RingBarriers<Stages, Across> a_ring;
    RingBarriers<WeightStages, Down> b_ring;
  };
  Shared& shared = *static_cast<Shared*>(swizzle_aligned_shared());

  launch_dependents();
  constexpr uint32_t column_tiles = ceil_div(Op::strips, 8 * Groups * Across);
  const uint32_t row_tiles = ceil_div(op.rows(), Height * Down), tiles = row_tiles * column_tiles;
  const uint32_t rank = blockIdx.x % blocks, first = blockIdx.x / blocks;
  const auto row_of = [&](uint32_t tile) -> int {
    return ((RowsFirst ? tile % row_tiles : tile / column_tiles) * Down + rank % Down) * Height;
  };
  const auto column_of = [&](uint32_t tile) -> int {
    const uint32_t pair = RowsFirst ? tile / row_tiles : tile % column_tiles;
    return (pair * Across + rank % Across) * 64 * Groups;
  };
  const uint32_t warp = uniform(threadIdx.x / 32);
  const Strips<Op> strips(op);
  if (threadIdx.x == 0) map.prefetch(), shared.a_ring.open(1, 4 * Groups);
  if (threadIdx.x == 32) shared.b_ring.open(weight_loaders, 4 * Groups);
  sync_blocks<blocks>();

  // A block's groups are numbered by `step`, in the order that they are loaded.
  if (warp < 4) {
    if constexpr (Many > 0) release_registers<Groups == 2 ? 40 : 32>();
    if (warp > weight_loaders || !is_elected()) return;
#pragma unroll 1
    for (uint32_t tile = first, step = 0; tile < tiles; tile += gridDim.x / blocks) {
#pragma unroll 1
      for (uint32_t group = 0; group < Op::groups; ++group, ++step) {
        if (warp == 0) {
#pragma unroll
          for (int i = 0; i < slabs; ++i) {
            const uint32_t slab = slabs * step + i, own = rank % Across * (Height / Across);
            Barrier& full = shared.a_ring.begin_fill(slab, sizeof(shared.a[0]));
            if (slab == 0) wait_for_producer();
            full.copy_box<Across>(shared.a[slab % Stages].data[own], map, op.a_start(),
                                  row_of(tile) + own, 64 * (slabs * group + i));
          }
          continue;
        }
        Barrier& full = shared.b_ring.begin_fill(step, share * words * 4);
#pragma unroll
        for (int i = 0; i < share; i += Down) {
          const int own = (warp - 1) * share + i + rank % Down;
          full.copy_bulk<false, Down>(shared.b[step % WeightStages][own],
                                      strips.at(column_of(tile) / 8 + own, group), words * 4);
        }
      }
    }
    return;
  }

  if constexpr (Many > 0) acquire_registers<Many>();
  const uint32_t own = warp - 4;
  wait_for_producer();
#pragma unroll 1
  for (uint32_t tile = first, step = 0; tile < tiles; tile += gridDim.x / blocks) {
    Accumulator c[Height / 8] = {};
    pin(c);
#pragma unroll 1
    for (uint32_t group = 0; group < Op::groups; ++group, ++step) {
      const auto& held = shared.b[shared.b_ring.acquire(step)];
      const uint32_t *upper = held[2 * own], *lower = held[2 * own + 1];
      if constexpr (slabs == 1) {
        multiply_e4m3<Passes>(c, {upper}, {lower}, shared, step);
      } else {
        multiply_unpacked<T>(c, strips.read_pair(upper, lower), shared, step);
      }
    }
    shared.sums[own / 4].template store<Height, Ahead>(op, c, row_of(tile),
                                                       column_of(tile) + own / 4 * 64);
  }
  if constexpr (blocks > 1) leave_cluster();
}

}  // namespace fl
