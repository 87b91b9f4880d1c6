#include "cuda/requirements.h"

#include "cuda/api/nvrtc.h"
#include "cuda/explain.h"
#include "cuda/gpu.h"

namespace fuseline::cuda {
namespace {

constexpr int kOldestDriver = 12030, kOldestCard = 80;

[[noreturn]] void refuse_driver(int version, const char* needed) {
  fail("NVIDIA's driver is for CUDA ", version / 1000, ".", version % 1000 / 10,
       ", and the kernels need ", needed, ". Update the driver, or use device=\"cpu\".");
}

}  // namespace

void check_driver() {
  const int version = driver_version();
  if (version > 0 && version < kOldestDriver) refuse_driver(version, "12.3 or later");
}

void check_compiler() {
  const int version = driver_version();
  if (version / 1000 != 12) return;
  std::string absent;
  if (succeeds(absent, nvrtc) && nvrtc().version.starts_with("12.")) return;
  refuse_driver(version, "13, or else NVRTC 12 (pip install nvidia-cuda-nvrtc-cu12)");
}

void check_card(int ordinal) {
  if (const int capability = capability_of(ordinal); capability < kOldestCard) {
    fail("the card is an sm_", capability, ", and the kernels need sm_", kOldestCard,
         " or later. Use device=\"cpu\".");
  }
}

}  // namespace fuseline::cuda
