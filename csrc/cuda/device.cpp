#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <limits>

#include "cuda/api/cublas.h"
#include "cuda/api/cudnn.h"
#include "cuda/cuda.h"
#include "cuda/executor.h"
#include "cuda/explain.h"
#include "cuda/requirements.h"

namespace fuseline::cuda {
namespace {

bool switched_on(const char* variable) {
  const char* value = std::getenv(variable);
  return !value || std::string_view(value) != "0";
}

class CudaExecutable final : public Executable {
 public:
  CudaExecutable(Gpu& gpu, const Plan& plan, std::span<const std::string> binaries)
      : kernels_{.gpu = gpu,
                 .graphs = switched_on("FUSELINE_GRAPHS"),
                 .dependent_launch =
                     gpu.capability() >= 90 && switched_on("FUSELINE_DEPENDENT_LAUNCH")} {
    const Gpu::Current current(gpu);
    for (const std::string& binary : binaries) modules_.push_back(gpu.load(binary));
    for (const Plan::Kernel& kernel : plan.kernels) {
      CUfunction& function = kernels_.functions.emplace_back();
      explaining(concat("kernel '", kernel.entry, "'"), [&] {
        driver().cuModuleGetFunction(&function, modules_[kernel.module].get(),
                                     kernel.entry.c_str());
        // Kernels overlap on a multiprocessor only if they agree on how its memory is split.
        driver().cuFuncSetAttribute(function, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                                    100);
      });
    }
    std::vector<int64_t> allowed_scratch(plan.kernels.size());
    for (const Method& method : plan.methods) {
      for_each_step(method.steps, [&](const Step& step) {
        explaining(step, [&] { prepare(step, allowed_scratch); });
      });
    }
  }

  std::unique_ptr<Executor> executor() const override { return make_executor(kernels_); }

 private:
  // A missing library, or too little shared memory, is reported now and not at some later call.
  void prepare(const Step& step, std::vector<int64_t>& allowed_scratch) const {
    if (std::holds_alternative<GemmStep>(step.work)) cublas();
    if (std::holds_alternative<ConvStep>(step.work)) cudnn();
    const auto* kernel = std::get_if<KernelStep>(&step.work);
    if (!kernel || kernel->scratch <= allowed_scratch[kernel->kernel]) return;
    explaining(concat("asking for ", kernel->scratch, " bytes of shared memory"), [&] {
      driver().cuFuncSetAttribute(
          kernels_.functions[kernel->kernel], CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
          std::min<int64_t>(kernel->scratch, std::numeric_limits<int>::max()));
    });
    allowed_scratch[kernel->kernel] = kernel->scratch;
  }

  std::vector<std::shared_ptr<CUmod_st>> modules_;
  Kernels kernels_;
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(Gpu& gpu) : gpu_(gpu) {}

  const Info& info() const override { return gpu_.info(); }

  Memory allocate(size_t bytes) override { return gpu_.allocate(bytes); }

  // With unified addressing, mapped memory has one address on the host and on the card.
  Memory allocate_visible(size_t bytes) override {
    const Gpu::Current current(gpu_);
    void* memory = nullptr;
    driver().cuMemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
    return std::static_pointer_cast<std::byte>(gpu_.own(memory, driver().cuMemFreeHost));
  }

  // A cubin runs on later cards of the same major version.
  bool accepts(std::string_view arch) const override {
    if (!arch.starts_with("sm_")) return false;
    int built_for = 0;
    std::from_chars(arch.data() + 3, arch.data() + arch.size(), built_for);
    return built_for / 10 == gpu_.capability() / 10 && built_for <= gpu_.capability();
  }

  // Only kernels for sm_90 use wgmma and clusters, and those have a portable form.
  bool can_launch(const KernelStep& step, std::string_view arch) const override {
    return step.scratch <= gpu_.max_shared_bytes() && !(arch == "sm_90" && step.portable);
  }

  std::string build(std::string_view source, std::string_view arch) const override {
    check_compiler();
    try {
      return cuda::build(source, info().arch);
    } catch (const BadSource& error) {
      if (arch == info().arch) throw;
      throw Unsupported(error.what());
    }
  }

  std::unique_ptr<Executable> load(const Plan& plan,
                                   std::span<const std::string> binaries) override {
    return std::make_unique<CudaExecutable>(gpu_, plan, binaries);
  }

 private:
  Gpu& gpu_;
};

int device_count() {
  int count = 0;
  driver().cuInit(0);
  driver().cuDeviceGetCount(&count);
  return count;
}

}  // namespace

Devices usable_devices() {
  std::vector<std::string> names;
  std::string why, absent;
  int count = 0;
  const auto check = [] {
    check_driver();
    check_compiler();
  };
  if (succeeds(why, check)) succeeds(absent, [&] { count = device_count(); });
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    if (succeeds(why, [&] { check_card(ordinal); })) names.push_back(concat("cuda:", ordinal));
  }
  return {names, why.empty() ? why : concat("The GPU is not used: ", why)};
}

std::unique_ptr<Device> open(int ordinal) {
  return explaining(concat("cuda:", ordinal, " is not available"), [&] {
    check_driver();
    if (const int count = device_count(); ordinal < 0 || ordinal >= count) {
      fail("this machine has ", count, " CUDA device(s). fuseline.devices() lists them.");
    }
    check_card(ordinal);
    return std::make_unique<CudaDevice>(Gpu::get(ordinal));
  });
}

}  // namespace fuseline::cuda
