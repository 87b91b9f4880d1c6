#include "core/cache.h"
#include "core/error.h"
#include "cuda/api/nvrtc.h"
#include "cuda/cuda.h"

namespace fuseline::cuda {
namespace {

constexpr const char* standard = "--std=c++20";
// A product must round the same wherever it is used, or `x * s - max(x * s)` can be far from zero.
constexpr const char* no_contraction = "--fmad=false";

std::string log_of(nvrtcProgram program) {
  size_t size = 0;
  nvrtc().nvrtcGetProgramLogSize(program, &size);
  std::vector<char> log(size + 1);
  nvrtc().nvrtcGetProgramLog(program, log.data());
  return log.data();
}

std::string compile(const std::string& source, const std::string& target) {
  const Nvrtc& api = nvrtc();
  nvrtcProgram program = nullptr;
  api.nvrtcCreateProgram(&program, source.c_str(), "kernels.cu", 0, nullptr, nullptr);
  const std::unique_ptr<nvrtcProgram, decltype(api.nvrtcDestroyProgram.unchecked)> owner(
      &program, api.nvrtcDestroyProgram.unchecked);

  std::vector options{standard, no_contraction, target.c_str()};
  // Skips parsing the declarations of textures and the device runtime. Early 12.x lacks it.
  if (!api.version.starts_with("12.")) options.push_back("--minimal");
  const auto status = api.nvrtcCompileProgram.unchecked(program, options.size(), options.data());
  if (status != nvrtcResult{}) {
    const std::string message =
        concat("NVRTC ", api.version, " failed with ", api.nvrtcGetErrorString(status), " for ",
               target, ":\n", log_of(program));
    if (status == NVRTC_ERROR_COMPILATION) throw BadSource(message);
    throw Error(message);
  }
  size_t size = 0;
  api.nvrtcGetCUBINSize(program, &size);
  std::string cubin(size, '\0');
  api.nvrtcGetCUBIN(program, cubin.data());
  return cubin;
}

}  // namespace

std::string build(std::string_view source, std::string_view arch) {
  if (!arch.starts_with("sm_")) {
    fail("unknown CUDA architecture '", arch, "': expected a name such as sm_90.");
  }
  // The suffix unlocks wgmma, and costs nothing: no other card runs sm_90 binaries.
  const std::string target = concat("--gpu-architecture=", arch, arch == "sm_90" ? "a" : "");
  return cached({"nvrtc", nvrtc().version, standard, no_contraction, target, source},
                [&] { return compile(std::string(source), target); });
}

}  // namespace fuseline::cuda
