#pragma once

#include "core/schedules.h"

namespace fuseline::cpu {

using Kernel = void (*)(void* const* buffers, const int64_t* scalars, int64_t begin, int64_t end,
                        void* scratch);

// Runs each step to its end before it returns, so it has nothing to order or wait for.
class CpuExecutor final : public Executor {
 public:
  // Thread n's scratch is at `scratch + n * scratch_stride`.
  CpuExecutor(std::span<const Kernel> kernels, Memory scratch, size_t scratch_stride)
      : kernels_(kernels), scratch_(std::move(scratch)), scratch_stride_(scratch_stride) {}

  void begin(Stream /*stream*/) override {}
  void end() noexcept override {}
  void wait() override {}
  bool idle() override { return true; }

  void upload(std::byte* device, const std::byte* host, size_t bytes) override;
  void download(std::byte* host, const std::byte* device, size_t bytes) override;
  void zero(std::byte* device, size_t bytes) override;
  void copy(const Tensor& to, const Tensor& from) override;
  void run(const Call& call) override;

 private:
  // A step with its sizes and addresses worked out. It has a kernel, or else is a host step.
  struct Launch {
    Kernel kernel = nullptr;
    const HostStep* host = nullptr;
    int64_t tasks = 0;
    std::vector<void*> buffers;
    std::vector<int64_t> scalars;
    std::byte* scratch = nullptr;
    size_t scratch_stride = 0;
  };
  // A buffer in the caller's memory, whose address is set again on each call.
  struct Patch {
    size_t launch, buffer;
    const Ref* ref;
  };
  struct Schedule {
    std::vector<Launch> launches;
    std::vector<Patch> patches;
    std::vector<std::pair<size_t, const KernelStep*>> counting;  // Their scalars change too.
  };

  Schedule resolve(const Call& call) const;

  std::span<const Kernel> kernels_;
  Memory scratch_;
  size_t scratch_stride_;
  Schedules<Schedule> schedules_;
};

}  // namespace fuseline::cpu
