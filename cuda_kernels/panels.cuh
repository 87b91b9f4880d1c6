// A matrix in shared memory as warpgroups read it: tiles of 64 columns side by side.
#pragma once

#include "tiles.cuh"
#include "warpgroups.cuh"

namespace fl {

// Of `Rows` x `Size`, with zeros up to `Used` columns.
template <class T, int Rows, int Size, int Used>
struct Panels {
  Tile<T, Rows, 64> panel[ceil_div(Used, 64)];

  // By one thread, from the matrix that begins at `start`.
  FL_INLINE void fill(Barrier& full, Span rows, const TensorMap& map, int start) {
    full.arrive_expecting(sizeof(panel));
#pragma unroll
    for (int first = 0; first < Used; first += 64) {
      full.copy_box(&panel[first / 64], map, start, rows.begin, first);
    }
  }

  // By a warpgroup, from rows that may lie anywhere.
  template <class Address>
  FL_INLINE void fill(Barrier& full, Span rows, Address address) {
#pragma unroll
    for (int first = 0; first < Used; first += 64) {
      const int column = threadIdx.x % 8 * 8, row = threadIdx.x % 128 / 8;
      auto& tile = panel[first / 64];
      if (first + 64 > Used && first + column >= Used) continue;
      if (rows.begin + Rows > rows.end) {
        tile.template fill<128>(rows, {first, Size}, address);
        continue;
      }
#pragma unroll
      for (int r = 0; r < Rows; r += 16) {  // With no bounds to mind, offsets are constants.
        const T* from = address(rows.begin + row + r, min(first + column, Size - 8));
        copy_async(tile.at(row, column) + 64 * r, from, first + column >= Size);
      }
    }
    full.arrive_after_copies();
  }

  FL_INLINE uint64_t at(int column) {
    return Descriptor::swizzled(panel).at(column / 64 * Rows, column % 64);
  }
};

}  // namespace fl
