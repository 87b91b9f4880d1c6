// GEMM over packed weights, which is also the convolution: rows of A are found by pointer, a
// contiguous run at a time, so an image is never copied into columns.
//
// A task is up to `Tiles` register tiles of MR rows, by `Panels` panels of NV vectors. It walks the
// depth in chunks of at most `Chunk`, short enough that the chunk's weights stay in L2 while every
// tile passes over them. At batch 1 weights come from DRAM on every call, so the tiles share the
// work of prefetching the next chunk. Each chunk is summed from zero and then added to the total,
// which keeps rounding errors small, and the order of a sum depends on the depth and the run alone.
//
// Op has:
//   T                              the storage of both operands: float, half or bfloat
//   batches, rows, columns, depth  the sizes; depth is positive
//   run()                          how many k are evenly spaced in A; it divides depth()
//   step()                         that spacing: 1, unless A is transposed and must be gathered
//   a(batch, m, k)                 the run that starts at k
//   has(batch, m, k)               false for a run of padding, which is zeros and is never read
//   b(batch, panel)                [depth][NV * float_lanes], zero past columns()
//   store<N>(batch, m, n, sums)    the epilogue, once for each element; N is float_lanes or 1
//   few_rows                       whether each height of a tile has code of its own
//   filled(batch)                  optional: the rows from here on need no results
// With weights in codes, depth() is a multiple of 64 and one run, b() gives codes, and Op has:
//   Format, scales(batch, panel)   as formats.hpp has them
#pragma once

#include "codes.hpp"
#include "gemm_tasks.hpp"

namespace fl {
namespace detail {

inline constexpr int most_runs = 32;  // in one chunk

template <int N>
inline constexpr float zeros[N] = {};

// `runs` stretches of `length`, from `offset` into the run that starts at `start`.
struct Stretch {
  int64_t start, offset, runs, length;

  FL_INLINE int64_t size() const { return runs * length; }
};

// The chunk that starts at k: several short runs, or an even part of a long one, in `Unit`s.
template <int Chunk, int Unit>
FL_INLINE Stretch chunk_at(int64_t k, int64_t depth, int64_t run) {
  if (run <= Chunk) return {k, 0, least(least(Chunk / run, most_runs), (depth - k) / run), run};
  static_assert(Chunk % Unit == 0);
  const int64_t offset = k % run, part = ceil_div(run, ceil_div(run, Chunk) * Unit) * Unit;
  return {k - offset, offset, 1, least(part, run - offset)};
}

// Memory to fetch into L2 during a product, `step` bytes for each k.
struct Prefetch {
  const char* from;
  int64_t step;
};

// Sets or adds to `sums` the product of a[run][MR] and b. It does not depend on Op, so the kernels
// of a module share it.
template <int Height, int MR, int NV, class T>
__attribute__((noinline)) void multiply(const float* const (*a)[MR], int64_t runs, int64_t length,
                                        const T* b, Prefetch next, float* sums, bool first) {
  constexpr int width = NV * float_lanes;
  Tile<Height, NV> tile;
  for (int64_t r = 0; r < runs; ++r) {
    const float* rows[Height];
    FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] = a[r][m];
    for (int64_t k = 0; k < length; ++k, b += width, next.from += next.step) {
      if constexpr (MR > 2 && Height > 1) __builtin_prefetch(next.from, 0, 2);
      prefetch<width>(b + lookahead / sizeof(T));
      tile.add(rows, k, b);
    }
  }
  if (!first)
    tile.each([&](Floats& sum, int m, int n) { sum += load_floats(sums + m * width + n); });
  tile.each([&](Floats& sum, int m, int n) { store_floats(sums + m * width + n, sum); });
}

// Points a[run][m] at floats for each row of a tile. Rows past `height` repeat the first.
template <int MR, int Chunk, class Op>
FL_INLINE void find_rows(const Op& op, int64_t batch, int64_t row, int64_t height, Stretch chunk,
                         const float* (*a)[MR], float* widened) {
  for (int64_t m = 0; m < (Op::few_rows ? height : MR); ++m) {
    for (int64_t r = 0; r < chunk.runs; ++r) {
      const int64_t i = row + least(m, height - 1), start = chunk.start + r * op.run();
      const auto* run = op.a(batch, i, start);
      if (!op.has(batch, i, start)) {
        a[r][m] = zeros<Chunk>;
      } else if (op.step() != 1) {
        float* to = widened + m * Chunk + r * chunk.length;
        for (int64_t k = 0; k < chunk.length; ++k)
          to[k] = load(run + (chunk.offset + k) * op.step());
        a[r][m] = to;
      } else if constexpr (same<typename Op::T, float>) {
        a[r][m] = run + chunk.offset;
      } else {
        float* to = widened + m * Chunk + r * chunk.length;
        widen(to, run + chunk.offset, chunk.length);
        a[r][m] = to;
      }
    }
  }
}

// How a task reads its weights: plain ones where they lie, and codes either so or, if the task has
// enough tiles to repay it, from `floats`, into which each chunk is dequantised.
template <class Op, int MR, int NV, int Tiles, int Chunk>
struct Weights {
  using T = typename Op::T;
  static constexpr bool quantized = requires { typename Op::Format; };
  static constexpr bool dequantizes = quantized && Tiles > 2 && !Op::few_rows;
  static constexpr int width = NV * float_lanes, unit = quantized ? 64 : 1;

  const Op& op;
  float* floats;

  static constexpr int64_t row_bytes() {
    if constexpr (quantized) return width * Op::Format::bits / 8;
    return width * sizeof(T);
  }

  FL_INLINE const char* address(int64_t batch, int64_t panel, int64_t k) const {
    return reinterpret_cast<const char*>(op.b(batch, panel)) + k * row_bytes();
  }

  FL_INLINE auto codes(int64_t batch, int64_t panel, int64_t k) const {
    return codes_at<typename Op::Format, NV>(op.b(batch, panel), op.scales(batch, panel), k);
  }

  FL_INLINE void prepare(const Block& block, int64_t k, Stretch chunk) const {
    if constexpr (dequantizes) {
      for (int64_t p = 0; p < block.panels; ++p) {
        codes(block.batch, block.panel + p, k).dequantize(chunk.length, floats + p * Chunk * width);
      }
    }
  }

  // Multiplies by the chunk at k of the block's panel p.
  template <int Height = MR>
  FL_INLINE void apply(int64_t height, const float* const (*a)[MR], const Block& block, int64_t p,
                       int64_t k, Stretch chunk, Prefetch next, float* sums) const {
    if constexpr (Height > 1 && (Height == MR || Op::few_rows)) {
      if (height < Height) return apply<Height - 1>(height, a, block, p, k, chunk, next, sums);
    }
    if constexpr (dequantizes) {
      multiply<Height, MR, NV>(a, 1, chunk.length, floats + p * Chunk * width, next, sums, k == 0);
    } else if constexpr (quantized) {
      codes(block.batch, block.panel + p, k)
          .template multiply<Height>(a[0], chunk.length, sums, k == 0);
    } else {
      const T* b = op.b(block.batch, block.panel + p) + k * width;
      multiply<Height, MR, NV>(a, chunk.runs, chunk.length, b, next, sums, k == 0);
    }
  }
};

}  // namespace detail

// `scratch` holds MR * (Tiles * Panels * NV * float_lanes + Chunk) floats, and for quantised
// weights with more than two Tiles another Panels * NV * float_lanes * Chunk.
template <class Op, int MR, int NV, int Tiles, int Panels, int Chunk>
FL_INLINE void gemm(const Op& op, int64_t begin, int64_t end, void* scratch) {
  using Weights = detail::Weights<Op, MR, NV, Tiles, Chunk>;
  constexpr int width = NV * float_lanes;
  constexpr int64_t row_bytes = Weights::row_bytes();
  constexpr int tile_size = Panels * MR * width;
  float* const totals = static_cast<float*>(scratch);
  float* const widened = totals + Tiles * tile_size;
  const Weights weights{op, widened + MR * Chunk};
  const float* a[detail::most_runs][MR];
  if (begin >= end) return;

  const detail::RowTiles<MR> tiles(op.rows());
  for (int64_t task = begin; task < end; ++task) {
    const auto block = detail::block_of<MR, width, Tiles, Panels>(op, task);
    // A thread tends to get the next task as well, even if that lies past `end`.
    const auto following = detail::block_of<MR, width, Tiles, Panels>(op, task + 1);
    const int64_t step = least(cache_line, ceil_div(row_bytes, block.last_tile - block.first_tile));

    int64_t filled = op.rows();
    if constexpr (requires { op.filled(0); }) filled = op.filled(block.batch);
    if (filled == 0) continue;

    for (int64_t k = 0; k < op.depth();) {
      const auto chunk = detail::chunk_at<Chunk, Weights::unit>(k, op.depth(), op.run());
      const int64_t next_k = k + chunk.size();
      const bool first = k == 0, last = next_k == op.depth();
      const auto& next = last ? following : block;
      weights.prepare(block, k, chunk);

      for (int64_t t = block.first_tile; t < block.last_tile; ++t) {
        const int64_t row = tiles.row(t), height = tiles.height(t);
        if (row >= filled) break;
        const int64_t index = t - block.first_tile;
        float* const sums = totals + (first && last ? 0 : index * tile_size);
        detail::find_rows<MR, Chunk>(op, block.batch, row, height, chunk, a, widened);

        for (int64_t p = 0; p < block.panels; ++p) {
          const int64_t panel = next.panel + least(p, next.panels - 1);
          const char* from = weights.address(next.batch, panel, last ? 0 : next_k);
          const detail::Prefetch ahead{from + index * step * chunk.size(), step};
          float* const to = sums + p * MR * width;
          weights.apply(height, a, block, p, k, chunk, ahead, to);
        }
        if (last) {
          const int64_t column = block.panel * width;
          detail::finish<MR, width>(op, block.batch, row, height, column,
                                    least(Panels * width, op.columns() - column), sums);
        }
      }
      k = next_k;
    }
  }
}

}  // namespace fl
