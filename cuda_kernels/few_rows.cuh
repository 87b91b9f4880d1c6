// Up to `Rows` rows of activations times weights in strips, at the speed of memory.
//
// A tile is two strips. Each of `Blocks` takes an even share of the tiles, and `Parts` of its warps
// share the depth of one. A warp streams `Groups` at a time through `Stages` slots of its own, so
// warps meet only for the epilogue, after every `Batch` tiles. The slots are filled, and `Ahead`
// more turns fetched into L2, before the producer has finished: memory stays busy from one kernel
// to the next, and a small matrix is all in shared memory by the time x exists. x is `Resident`
// there too, or else comes through the slots. Only `AtOnce` warps fill theirs at a time: a burst
// would hold up the reads of the kernels that are still running.
//
// The order of a sum depends on the depth and `Parts` alone, so a row's bits do not depend on the
// other rows, on `Rows`, or on how a weight is stored.
//
// In a gathered product each row has a matrix of its own, and its own `Blocks`. Their weights can
// be asked for only once the producer has chosen.
//
// Op provides what `Strips` asks of it, and:
//   T, depth, rows()               depth is a multiple of 8
//   x(row)                         in global memory, aligned to 16 bytes
//   prologue(row, x, team), team   optional: `team` threads wait for the producer, and write a row
//                                  of x. Unless it is resident, every block writes it to x(row).
//   units, span                    the epilogue needs a unit's 1 or 2 columns together
//   column(unit, which)            8 units in a row have a strip
//   interleaved                    or else, a unit's 2 columns are neighbours, and units in order
//   fetch(row, unit)               the epilogue's reads, issued before the product
//   store(row, unit, sums, fetched)
// or, in place of the last two, for an epilogue that needs a whole head:
//   head_size                      `Batch` tiles, or those of a cluster whose blocks have one batch
//   locals, finish(row, head, local)   by a warp. It has `locals` arrays, the first with the sums.
#pragma once

#include "few_rows_sums.cuh"
#include "streams.cuh"

namespace fl {

// Of this block's rows.
template <class Op>
FL_INLINE int first_row() {
  return is_gathered<Op> ? blockIdx.y : 0;
}

template <class Op, int Parts, int Batch, int Rows>
struct TileSums {
  float sums[Batch][Parts][Rows][16];

  FL_INLINE float total(uint32_t tile, int row, uint32_t column) const {
    float sum = sums[tile][0][row][column];
#pragma unroll
    for (int part = 1; part < Parts; ++part) sum += sums[tile][part][row][column];
    return sum;
  }
};

// A thread for each unit of each row.
template <class Op, int Warps, int Batch>
struct UnitEpilogue {
  static constexpr int grain = 1, per_tile = 16 / Op::span, width = Batch * per_tile;
  struct Shared {};

  int first, end;
  typename Op::Fetched fetched;

  FL_INLINE UnitEpilogue(const Op& op, int rows, Span tiles)
      : first(tiles.begin * per_tile),
        end(min(tiles.end * per_tile, Op::units)),
        fetched(op.fetch(first_row<Op>() + min(int(threadIdx.x / width), rows - 1),
                         min(int(first + threadIdx.x % width), end - 1))) {}

  template <class Sums>
  FL_INLINE void run(const Op& op, int rows, const Sums& partials, Shared&) {
#pragma unroll 1
    for (uint32_t item = threadIdx.x; item < rows * width; item += 32 * Warps) {
      const uint32_t row = item / width, local = item % width;
      if (first + local >= end) continue;
      if (item >= 32 * Warps) fetched = op.fetch(first_row<Op>() + row, first + local);
      Lanes<float, Op::span> sums;
#pragma unroll
      for (int which = 0; which < Op::span; ++which) {
        const uint32_t unit = local % per_tile;
        const uint32_t column = Op::interleaved ? 2 * unit + which : unit + 8 * which;
        sums[which] = partials.total(local / per_tile, row, column);
      }
      op.store(first_row<Op>() + row, first + local, sums, fetched);
    }
  }
};

// A warp for each row.
template <class Op, int Warps, int Batch>
  requires requires { Op::locals; }
struct UnitEpilogue<Op, Warps, Batch> {
  static constexpr int grain = Batch, per_tile = 16, blocks = Op::head_size / (16 * Batch);
  struct Shared {
    alignas(16) float local[Warps][Op::locals][Op::head_size];
  };

  int head;

  FL_INLINE UnitEpilogue(const Op&, int, Span tiles) : head(tiles.begin / (Batch * blocks)) {}

  template <class Sums>
  FL_INLINE void run(const Op& op, int rows, const Sums& partials, Shared& shared) {
    auto& local = shared.local[threadIdx.x / 32];
    if constexpr (blocks > 1) sync_cluster();
#pragma unroll 1
    for (int row = threadIdx.x / 32 * blocks + blockIdx.x % blocks; row < rows;
         row += Warps * blocks) {
#pragma unroll
      for (int first = 0; first < Op::head_size; first += 32) {
        const uint32_t column = first + threadIdx.x % 32, tile = column / 16;
        if (column >= Op::head_size) break;
        const Sums* own = &partials;
        if constexpr (blocks > 1) own = in_block(own, tile / Batch);
        local[0][column] = own->total(tile % Batch, row, column % 16);
      }
      __syncwarp();
      op.finish(first_row<Op>() + row, head, local[0]);
    }
    if constexpr (blocks > 1) leave_cluster();
  }
};

// By `Threads` threads, from `column` on in each row of x.
template <int Threads, int Width, class Op, class T, int Rows, int Pitch>
FL_INLINE void request_x(const Op& op, T (&to)[Rows][Pitch], int rows, int column) {
  constexpr int chunk = 16 / sizeof(T), chunks = Width / chunk;
#pragma unroll 2
  for (uint32_t i = threadIdx.x % Threads; i < rows * chunks; i += Threads) {
    const int row = i / chunks, k = i % chunks * chunk;
    const T* x = op.x(first_row<Op>() + row);
    if (column + k < Op::depth) copy_async(&to[row][k], x + column + k, false);
  }
}

template <class Op, int Blocks, int Warps, int Parts, int Groups, int Stages, int Ahead, int AtOnce,
          int Batch, int Rows, bool Resident>
FL_INLINE void few_rows(const Op& op) {
  using T = typename Op::T;
  using Epilogue = UnitEpilogue<Op, Warps, Batch>;
  constexpr int words = Op::Codes::words, abreast = Warps / Parts;
  constexpr int share = ceil_div(Op::groups, Parts), slices = ceil_div(share, Groups);
  constexpr int grains = ceil_div(Op::units, Epilogue::per_tile) / Epilogue::grain;
  constexpr int width = group_columns * (Resident ? Op::groups : Groups);
  constexpr int pitch = width + 16 / sizeof(T);
  constexpr bool has_prologue = requires { Op::team; };
  constexpr bool mends = !same<T, float> && requires { requires Op::Codes::needs_sum; };
  static_assert(Warps % Parts == 0 && Batch % abreast == 0 && Blocks <= grains);

  // backends/cuda/few_rows_tiling.py adds up the same sizes.
  struct Shared {
    alignas(128) uint32_t ring[Warps][Stages][2][Groups][words];
    alignas(16) T x[Resident ? 1 : Warps * Stages][Rows][pitch];
    TileSums<Op, Parts, Batch, Rows> partials;
    int64_t scratch[Warps];
    Stream<Stages> streams[Warps];
    typename Epilogue::Shared epilogue;
  };
  Shared& shared = *reinterpret_cast<Shared*>(dynamic_shared());

  launch_dependents();
  const int rows = Rows == 1 ? 1 : op.rows();
  const int first_tile = blockIdx.x * grains / Blocks * Epilogue::grain;
  const int end_tile = (blockIdx.x + 1) * grains / Blocks * Epilogue::grain;
  const uint32_t warp = uniform(threadIdx.x / 32), part = warp % Parts;
  const Strips<Op> strips(op);
  Stream<Stages>& stream = shared.streams[warp];
  stream.open();
  if constexpr (is_gathered<Op>) wait_for_producer();
  const int matrix = first_strip(op, first_row<Op>());

  // A turn has one slice of this warp's part of a tile.
  const auto tile_of = [&](uint32_t turn) {
    return int(first_tile + turn / slices * abreast + warp / Parts);
  };
  const auto groups_of = [&](uint32_t turn) {
    const int first = part * share + turn % slices * Groups;
    if constexpr (Op::groups % (Parts * Groups) == 0) return Span{first, first + Groups};
    return Span{first, min(first + Groups, min(int(part + 1) * share, Op::groups))};
  };
  const auto strip_of = [&](int tile, int lower) {
    const bool is_apart = Op::span == 2 && !Op::interleaved;
    return matrix + int(is_apart ? uint32_t(op.column(8 * tile, lower)) / 8 : 2 * tile + lower);
  };
  // Starts a turn's weights on their way to its slot or, if that is still taken, to L2.
  const auto request_weights = [&](uint32_t turn, bool has_slot) {
    const int tile = tile_of(turn);
    const Span groups = groups_of(turn);
    if (tile >= end_tile || groups.begin >= groups.end) return;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const char* from =
          reinterpret_cast<const char*>(strips.at(strip_of(tile, lower), groups.begin));
      char* to = reinterpret_cast<char*>(shared.ring[warp][turn % Stages][lower]);
      const int bytes = (groups.end - groups.begin) * words * 4;
      has_slot ? stream.copy(turn, to, from, bytes) : stream.prefetch(from, bytes);
    }
  };
  const auto x_of = [&](uint32_t turn) -> auto& {
    return shared.x[Resident ? 0 : warp * Stages + turn % Stages];
  };
  const auto request_slice_of_x = [&](uint32_t turn) {
    if constexpr (!Resident) {
      if (tile_of(turn) >= end_tile) return;
      request_x<32, width>(op, x_of(turn), rows, groups_of(turn).begin * group_columns);
    }
  };

  if constexpr (AtOnce < Warps) {
    static_assert(Resident, "or the warp that is waited for might be a phase further");
    __syncthreads();
    if (warp >= AtOnce) shared.streams[warp - AtOnce].wait(Stages - 1);
  }
#pragma unroll 1
  for (int turn = 0; turn < Stages; ++turn) {
    request_weights(turn, true);
    stream.commit(turn);
  }
#pragma unroll 1
  for (int turn = Stages; turn < Stages + Ahead; ++turn) request_weights(turn, false);

  if constexpr (has_prologue) {
    constexpr int teams = 32 * Warps / Op::team;
    const int team = warp / (Op::team / 32);
#pragma unroll 1
    for (int row = team; row < rows && team < teams; row += teams) {
      T* x = shared.x[0][row];
      if constexpr (!Resident) x = op.x(first_row<Op>() + row);
      op.prologue(first_row<Op>() + row, x, Team{shared.scratch + team * (Op::team / 32), team});
    }
  }
  wait_for_producer();
  if constexpr (Resident && !has_prologue) request_x<32 * Warps, width>(op, shared.x[0], rows, 0);
  Epilogue epilogue(op, rows, {first_tile, min(first_tile + Batch, end_tile)});
  if constexpr (Resident && !has_prologue) commit_copies(), wait_for_copies<0>();
  if constexpr (Resident || has_prologue) __syncthreads();
#pragma unroll 1
  for (int turn = 0; turn < Stages * !Resident; ++turn) request_slice_of_x(turn), commit_copies();

  uint32_t turn = 0;
#pragma unroll 1
  for (int batch = first_tile;;) {
    float total = 0;
#pragma unroll 1
    while (tile_of(turn) < min(batch + Batch, end_tile)) {
      auto& partial = shared.partials.sums[tile_of(turn) - batch][part];
      FewRowsSums<T, Rows, Op::depth % group_columns != 0> sums;
#pragma unroll 1
      for (int slice = 0; slice < slices; ++slice, ++turn) {
        const Span groups = groups_of(turn);
        const auto& slot = shared.ring[warp][turn % Stages];
        stream.template wait<!Resident>(turn);
#pragma unroll(same<T, float> ? 1 : 2)
        for (int i = 0; i < Groups; ++i) {
          if (groups.begin + i >= groups.end) break;
          const int column = (groups.begin + i) * group_columns;
          const T* x = x_of(turn)[0] + (Resident ? column : i * group_columns);
          sums.add([&] { return strips.read_pair(slot[0][i], slot[1][i]); },
                   {x, pitch, rows, Op::depth - column});
        }
        __syncwarp();  // Every lane has read the slot.
        request_weights(turn + Stages, true);
        request_slice_of_x(turn + Stages);
        stream.template commit<!Resident>(turn + Stages);
      }
      sums.put(partial, rows);
      if constexpr (mends) total += sums.total();
    }
    if constexpr (!mends) {
      __syncthreads();
    } else if (__syncthreads_or(!is_finite(Lanes<float, 1>{total}))) {
      const Span own{int(part) * share, min(int(part + 1) * share, Op::groups)};
#pragma unroll 1
      for (int n = warp / Parts; n < min(Batch, end_tile - batch); n += abreast) {
#pragma unroll 1
        for (int row = 0; row < rows; ++row) {
          const T* x = shared.x[0][row];
          if constexpr (!Resident) x = op.x(first_row<Op>() + row);
          mend_sums(shared.partials.sums[n][part][row], strips, strip_of(batch + n, 0),
                    strip_of(batch + n, 1), own, x);
        }
      }
      __syncthreads();
    }
    epilogue.run(op, rows, shared.partials, shared.epilogue);
    if (ceil_div(grains, Blocks) * Epilogue::grain <= Batch || (batch += Batch) >= end_tile) return;
    epilogue = Epilogue(op, rows, {batch, min(batch + Batch, end_tile)});
    __syncthreads();
  }
}

}  // namespace fl
