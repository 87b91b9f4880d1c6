// What the emulator keeps in a CUtensorMap: three axes of 16-bit elements, with the 128-byte
// swizzle.
#pragma once

#include <array>
#include <cstdint>

namespace emulator {

struct TensorMap {
  uint64_t address;
  std::array<uint64_t, 3> sizes;
  std::array<uint64_t, 2> strides;
  uint32_t box_rows;
};

}  // namespace emulator
