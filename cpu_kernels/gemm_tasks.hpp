// What the GEMMs share: the part of the result that a task covers, and its epilogue.
#pragma once

#include "tile.hpp"

namespace fl::detail {

// Runs the epilogue on a tile's sums[panel][MR][width], a row at a time.
template <int MR, int Width, class Op>
FL_INLINE void finish(const Op& op, int64_t batch, int64_t row, int64_t height, int64_t column,
                      int64_t count, const float* sums) {
  const uint64_t whole = count - op.columns() % float_lanes * (column + count == op.columns());
  for (int64_t m = 0; m < height; ++m) {
    const auto at = [&](uint64_t n) { return sums + (n / Width * MR + m) * Width + n % Width; };
    for (uint64_t n = 0; n < whole; n += float_lanes) {
      op.template store<float_lanes>(batch, row + m, column + n, load_lanes<float_lanes>(at(n)));
    }
    if (op.columns() % float_lanes == 0) continue;
    for (int64_t n = whole; n < count; ++n) {
      op.template store<1>(batch, row + m, column + n, load_lanes<1>(at(n)));
    }
  }
}

// Tiles differ in height by at most one row, so that none is nearly empty.
template <int MR>
struct RowTiles {
  int64_t shortest, taller;

  FL_INLINE explicit RowTiles(int64_t rows)
      : shortest(rows / ceil_div(rows, MR)), taller(rows % ceil_div(rows, MR)) {}

  FL_INLINE int64_t row(int64_t tile) const { return tile * shortest + least(tile, taller); }
  FL_INLINE int64_t height(int64_t tile) const { return shortest + (tile < taller); }
};

// What one task covers. The task after the last is the first.
struct Block {
  int64_t batch, first_tile, last_tile, panel, panels;
};

template <int MR, int Width, int Tiles, int Panels, class Op>
FL_INLINE Block block_of(const Op& op, int64_t task) {
  const int64_t tiles = ceil_div(op.rows(), MR), panels = ceil_div(op.columns(), Width);
  const int64_t down = ceil_div(tiles, Tiles), across = ceil_div(panels, Panels);
  // Neighbouring tasks, which tend to run on one thread, share their part of the larger operand.
  const bool by_rows = op.rows() * op.run() > op.columns() * op.depth();
  const int64_t index = task % (down * across);
  const int64_t i = by_rows ? index / across : index % down;
  const int64_t j = by_rows ? index % across : index / down;
  return {task / (down * across) % op.batches(), i * tiles / down, (i + 1) * tiles / down,
          j * Panels, least(Panels, panels - j * Panels)};
}

}  // namespace fl::detail
