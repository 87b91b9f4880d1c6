#include "cuda/library_steps.h"

#include <algorithm>
#include <bit>
#include <iostream>
#include <set>

#include "core/error.h"

namespace fuseline::cuda {

Memory Workspace::reserve(size_t bytes) {
  if (bytes > bytes_) {
    // Doubling keeps the outgrown blocks, together, smaller than the newest.
    const size_t size = std::max({bytes, 2 * bytes_, size_t{1} << 20});
    memory_ = gpu_.allocate(size);
    bytes_ = size;
  }
  return memory_;
}

uint32_t alignment_of(std::initializer_list<const std::byte*> addresses, uint32_t limit) {
  CUdeviceptr bits = limit;
  for (const std::byte* address : addresses) bits |= device_pointer(address);
  return 1U << std::countr_zero(bits);
}

void warn_unfused(const char* library, const std::string& problem) {
  static std::mutex mutex;
  static std::set<std::string> told;
  const std::lock_guard lock(mutex);
  if (told.insert(problem).second) {
    std::cerr << concat("fuseline: ", library, " has no fused kernel for ", problem,
                        ", so its epilogue is a second dispatch.\n");
  }
}

}  // namespace fuseline::cuda
