// NVRTC, the CUDA C++ compiler. It needs no GPU.
#pragma once

#include <cstddef>

#include "cuda/api/library.h"

struct _nvrtcProgram;  // NOLINT(bugprone-reserved-identifier): the name is NVIDIA's

namespace fuseline::cuda {

using nvrtcProgram = _nvrtcProgram*;

FUSELINE_DECLARE_ENUM(nvrtcResult)
FUSELINE_DECLARE_CONSTANT(nvrtcResult, NVRTC_ERROR_COMPILATION, 6)

// clang-format off
#define FUSELINE_NVRTC_FUNCTIONS(X)                                                                \
  X(nvrtcVersion, nvrtcResult(int*, int*))                                                         \
  X(nvrtcGetErrorString, const char*(nvrtcResult))                                                 \
  X(nvrtcCreateProgram,                                                                            \
    nvrtcResult(nvrtcProgram*, const char*, const char*, int, const char* const*,                  \
                const char* const*))                                                               \
  X(nvrtcDestroyProgram, nvrtcResult(nvrtcProgram*))                                               \
  X(nvrtcCompileProgram, nvrtcResult(nvrtcProgram, int, const char* const*))                       \
  X(nvrtcGetProgramLogSize, nvrtcResult(nvrtcProgram, size_t*))                                    \
  X(nvrtcGetProgramLog, nvrtcResult(nvrtcProgram, char*))                                          \
  X(nvrtcGetCUBINSize, nvrtcResult(nvrtcProgram, size_t*))                                         \
  X(nvrtcGetCUBIN, nvrtcResult(nvrtcProgram, char*))
// clang-format on

[[noreturn]] void throw_status(nvrtcResult status, const char* call);

struct Nvrtc {
  Nvrtc();

  // The kernels are faster with a newer one than PyTorch may have loaded.
  Library library{versions_of("libnvrtc"), install_libraries, Library::Prefer::First};
  FUSELINE_NVRTC_FUNCTIONS(FUSELINE_DECLARE_FUNCTION)
  std::string version;
};

const Nvrtc& nvrtc();

}  // namespace fuseline::cuda
