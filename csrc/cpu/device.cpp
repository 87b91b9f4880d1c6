#include <sys/mman.h>
#include <unistd.h>

#include "core/error.h"
#include "core/shared_library.h"
#include "core/system.h"
#include "cpu/cpu.h"
#include "cpu/executor.h"
#include "cpu/temporary_directory.h"
#include "cpu/thread_pool.h"

namespace fuseline::cpu {
namespace {

constexpr size_t kAlignment = 256, kHugePage = 2 << 20;
// A cache line, and the widest vector: enough for a weight to be used where it lies.
constexpr size_t kWeightAlignment = 64;

Memory allocate_on_host(size_t bytes) {
  void* data = nullptr;
  const bool huge = bytes >= kHugePage;
  if (posix_memalign(&data, huge ? kHugePage : kAlignment, bytes) != 0) {
    fail<OutOfMemory>("Out of memory on cpu: cannot allocate ", bytes,
                      " bytes.\nFree some memory, or compile for smaller inputs.");
  }
#ifdef MADV_HUGEPAGE
  if (huge) madvise(data, bytes, MADV_HUGEPAGE);
#endif
  return {static_cast<std::byte*>(data), std::free};
}

SharedLibrary open_library(std::string_view binary) {
#ifdef __linux__
  // From memory, which works where TMPDIR is read-only or forbids execution.
  const File file(memfd_create("fuseline", MFD_CLOEXEC));
  if (file && file.write(binary) && access("/proc/self/fd", X_OK) == 0) {
    // The loader returns the library that it has if it has seen the path before, and descriptors
    // are reused. So each path spells a serial number, in parts that lead nowhere. It starts
    // with the counter's address, since a process may have Python's runtime beside the C library.
    static std::atomic<uint64_t> serial = 1;
    std::string path = "/proc/self/fd/";
    for (const uint64_t number : {uint64_t{reinterpret_cast<uintptr_t>(&serial)}, serial++}) {
      for (int bit = 0; bit < 64; ++bit) path += number >> bit & 1 ? "./" : "/";
    }
    return SharedLibrary(concat(path, file.descriptor()));
  }
#endif
  return SharedLibrary(TemporaryDirectory().write("kernels.so", binary));
}

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(const Plan& plan, std::span<const std::string> binaries) {
    try {
      for (const std::string& binary : binaries) libraries_.push_back(open_library(binary));
      for (const auto& [module, entry] : plan.kernels) {
        kernels_.push_back(libraries_[module].get<Kernel>(entry.c_str()));
      }
    } catch (const Error& error) {
      fail<BadBinary>("Cannot load the program's kernels: ", error.what());
    }
    for (const Method& method : plan.methods) {
      for_each_step(method.steps, [&](const Step& step) {
        if (const auto* kernel = std::get_if<KernelStep>(&step.work)) {
          scratch_ = std::max(scratch_, kernel->scratch);
        } else if (!std::holds_alternative<HostStep>(step.work)) {
          fail("Step ", step.describe(), " calls a GPU library, which the CPU cannot do.");
        }
      });
    }
  }

  std::unique_ptr<Executor> executor() const override {
    const int64_t stride = checked_add(scratch_, kAlignment) / kAlignment * kAlignment;
    Memory scratch = allocate_on_host(checked_multiply(stride, ThreadPool::shared_size()));
    return std::make_unique<CpuExecutor>(kernels_, std::move(scratch), stride);
  }

 private:
  std::vector<SharedLibrary> libraries_;
  std::vector<Kernel> kernels_;
  int64_t scratch_ = 0;
};

class CpuDevice final : public Device {
 public:
  const Info& info() const override { return info_; }

  Memory allocate(size_t bytes) override { return allocate_on_host(bytes); }
  Memory allocate_visible(size_t bytes) override { return allocate(bytes); }

  Memory adopt(const Blob& weight) override {
    const bool aligned = reinterpret_cast<uintptr_t>(weight.data.get()) % kWeightAlignment == 0;
    return aligned ? std::const_pointer_cast<std::byte>(weight.data) : nullptr;
  }

  bool accepts(std::string_view arch) const override { return runs_on(arch, info_.arch); }

  std::string build(std::string_view source, std::string_view arch) const override {
    return cpu::build(source, arch, info_.arch);
  }

  std::unique_ptr<Executable> load(const Plan& plan,
                                   std::span<const std::string> binaries) override {
    return std::make_unique<CpuExecutable>(plan, binaries);
  }

 private:
  Info info_{"cpu", "cpu", native_arch(), ThreadPool::shared_size(), true};
};

}  // namespace

std::unique_ptr<Device> open() { return std::make_unique<CpuDevice>(); }

}  // namespace fuseline::cpu
