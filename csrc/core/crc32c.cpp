#include "core/crc32c.h"

#include <array>
#include <cstring>

namespace fuseline {
namespace {

constexpr auto kTable = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc & 1 ? 0x82F63B78 : 0);
    table[byte] = crc;
  }
  return table;
}();

uint32_t extend_by_table(uint32_t crc, std::string_view bytes) {
  for (const char byte : bytes) crc = (crc >> 8) ^ kTable[static_cast<uint8_t>(crc ^ byte)];
  return crc;
}

#if defined(__x86_64__) || defined(__ARM_FEATURE_CRC32)
uint32_t hardware_crc32c(std::string_view bytes) {
  uint64_t crc = ~uint32_t{0};
  for (uint64_t word = 0; bytes.size() >= sizeof(word); bytes.remove_prefix(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
#ifdef __x86_64__
    asm("crc32q %1, %0" : "+r"(crc) : "r"(word));
#else
    asm("crc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
#endif
  }
  return ~extend_by_table(crc, bytes);
}
#endif

}  // namespace

uint32_t portable_crc32c(std::string_view bytes) { return ~extend_by_table(~uint32_t{0}, bytes); }

uint32_t crc32c(std::string_view bytes) {
#if defined(__x86_64__)
  return __builtin_cpu_supports("sse4.2") ? hardware_crc32c(bytes) : portable_crc32c(bytes);
#elif defined(__ARM_FEATURE_CRC32)
  return hardware_crc32c(bytes);
#else
  return portable_crc32c(bytes);
#endif
}

}  // namespace fuseline
