// One row of activations times a row-major matrix of constants, at the speed of memory.
//
// Each of `Blocks` takes an even share of the units and cuts their rows into pieces of `Rows` by
// `Columns`, which its warps take in turn. A warp streams its pieces through `Stages` slots of its
// own, so warps never wait for each other. The slots are filled, and `Ahead` more pieces fetched
// into L2, before the producer has finished: memory stays busy from one kernel to the next, and a
// small matrix is all in shared memory by the time x exists.
//
// Op provides:
//   T, depth                depth is a multiple of 8
//   units, span             the epilogue needs the sums of a unit's 1 or 2 rows together
//   column(unit, which)     that row of the weights
//   weights()               their first element
//   prologue(x, scratch)    all threads wait for the producer, and write x to shared memory
//   spilled_x()             optional: global memory for an x too long for that. Every block writes
//                           the same values to it.
//   fetch(unit)             the epilogue's reads, issued before the product
//   store(unit, sums, fetched)
#pragma once

#include "gemv_dots.cuh"
#include "streams.cuh"
#include "tiles.cuh"

namespace fl {

template <class Op, int Blocks, int Warps, int Stages, int Ahead, int Rows, int Columns>
FL_INLINE void gemv(const Op& op) {
  using T = typename Op::T;
  constexpr int depth = Op::depth, slices = ceil_div(depth, Columns);
  constexpr int most_groups = ceil_div(ceil_div(Op::units, Blocks) * Op::span, Rows);
  constexpr int slots =
      most_groups * slices < Warps * Stages ? most_groups * slices : Warps * Stages;
  static_assert(Blocks <= Op::units && Op::span <= 2);
  static_assert(depth % 8 == 0 && (Columns == depth || Columns % 256 == 0));

  constexpr bool spills = requires { op.spilled_x(); };

  // backends/cuda/decode_tiling.py adds up the same sizes.
  struct Shared {
    alignas(128) T ring[slots][Rows][Columns];
    alignas(16) T x[spills ? 8 : depth];
    int64_t scratch[32];
    Stream<Stages> streams[Warps];
    float sums[most_groups * Rows][slices];
  };
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());

  launch_dependents();
  const int first_unit = uint64_t(blockIdx.x) * Op::units / Blocks;
  const int units = uint64_t(blockIdx.x + 1) * Op::units / Blocks - first_unit;
  const int rows = units * Op::span, pieces = ceil_div(rows, Rows) * slices;
  const uint32_t warp = uniform(threadIdx.x / 32);
  Stream<Stages>& stream = shared.streams[warp];

  struct Piece {
    T (&slot)[Rows][Columns];
    int row, slice, width;
  };
  const auto exists = [&](uint32_t turn) { return turn * Warps + warp < pieces; };
  const auto piece_of = [&](uint32_t turn) {
    const uint32_t index = turn * Warps + warp;
    const int slice = index % slices;
    const int width = depth % Columns != 0 && slice == slices - 1 ? depth % Columns : Columns;
    return Piece{shared.ring[turn % Stages * Warps + warp], int(index / slices * Rows), slice,
                 width};
  };
  // The block's rows are all its units' first ones, then their second ones.
  const auto weight_row = [&](int i) {
    i = min(i, rows - 1);
    const bool second = Op::span == 2 && i >= units;
    return int64_t(op.column(first_unit + i - second * units, second));
  };

  // Starts a piece on its way to its slot or, if that is still taken, to L2. Rows that are adjacent
  // in memory go as one run.
  const auto request_piece = [&](uint32_t turn, bool has_slot) {
    const Piece piece = piece_of(turn);
    bool adjacent = slices == 1;
#pragma unroll
    for (int r = 1; r < Rows; ++r)
      adjacent &= weight_row(piece.row + r) == weight_row(piece.row) + r;
    const int run = adjacent ? Rows : 1;
#pragma unroll 1
    for (int r = 0; r < min(Rows, rows - piece.row); r += run) {
      const T* first = op.weights() + weight_row(piece.row + r) * depth + piece.slice * Columns;
      const char* from = reinterpret_cast<const char*>(first);
      const int bytes = run * piece.width * sizeof(T);
      has_slot ? stream.copy(turn, reinterpret_cast<char*>(piece.slot[r]), from, bytes)
               : stream.prefetch(from, bytes);
    }
  };
  const auto request = [&](uint32_t turn) {
    if (exists(turn)) request_piece(turn, true);
    stream.commit(turn);
  };

  stream.open();
#pragma unroll 1
  for (int turn = 0; turn < Stages; ++turn) request(turn);
#pragma unroll 1
  for (int turn = Stages; turn < Stages + Ahead && exists(turn); ++turn) request_piece(turn, false);

  T* x = shared.x;
  if constexpr (spills) x = op.spilled_x();
  op.prologue(x, shared.scratch);
  auto fetched = op.fetch(first_unit + min(int(threadIdx.x), units - 1));
  __syncthreads();

#pragma unroll 1
  for (uint32_t turn = 0; exists(turn); ++turn) {
    const Piece piece = piece_of(turn);
    stream.wait(turn);
    Lanes<float, Rows> sums = lane_dots(x + piece.slice * Columns, piece.slot, piece.width);
#pragma unroll
    for (int r = 0; r < Rows; ++r) sums[r] = team_reduce<32>(sums[r], Sum{});
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) shared.sums[piece.row + r][piece.slice] = sums[r];
    }
    __syncwarp();  // Every lane has read the slot.
    request(turn + Stages);
  }
  __syncthreads();

#pragma unroll 1
  for (int unit = threadIdx.x; unit < units; unit += 32 * Warps) {
    if (unit >= 32 * Warps) fetched = op.fetch(first_unit + unit);
    Lanes<float, Op::span> sums{};
#pragma unroll
    for (int which = 0; which < Op::span; ++which) {
#pragma unroll
      for (int i = 0; i < slices; ++i) sums[which] += shared.sums[which * units + unit][i];
    }
    op.store(first_unit + unit, sums, fetched);
  }
}

}  // namespace fl
