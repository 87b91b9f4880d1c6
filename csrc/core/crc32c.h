#pragma once

#include <cstdint>
#include <string_view>

namespace fuseline {

// With the processor's own instruction where it has one.
uint32_t crc32c(std::string_view bytes);

// The same value, on any processor.
uint32_t portable_crc32c(std::string_view bytes);

}  // namespace fuseline
