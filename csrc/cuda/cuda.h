// The CUDA device. Nothing here needs NVIDIA's libraries until it is called.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/device.h"

namespace fuseline::cuda {

using Devices = std::pair<std::vector<std::string>, std::string>;

// The names of the cards that can run programs. If a card or its driver is too old, a warning that
// says so comes with them, and otherwise "".
Devices usable_devices();

// Throws an Error that names what is missing and how to get it.
std::unique_ptr<Device> open(int ordinal);

// NVRTC finds fault with the source.
struct BadSource : Error {
  using Error::Error;
};

// Compiles CUDA C++ to a cubin for `arch`, such as "sm_90". It needs no GPU and is thread-safe.
std::string build(std::string_view source, std::string_view arch);

// Where to look for NVIDIA's libraries before the system's directories: those of the wheels.
void add_library_directories(std::vector<std::string> directories);

}  // namespace fuseline::cuda
