#include "cpu/executor.h"

#include <cstring>

#include "core/layout.h"
#include "cpu/thread_pool.h"

namespace fuseline::cpu {

void CpuExecutor::upload(std::byte* device, const std::byte* host, size_t bytes) {
  std::memcpy(device, host, bytes);
}

void CpuExecutor::download(std::byte* host, const std::byte* device, size_t bytes) {
  std::memcpy(host, device, bytes);
}

void CpuExecutor::zero(std::byte* device, size_t bytes) { std::memset(device, 0, bytes); }

void CpuExecutor::copy(const Tensor& to, const Tensor& from) { copy_on_host(to, from); }

void CpuExecutor::run(const Call& call) {
  constexpr ThreadPool::Work kWork = [](const void* context, int64_t begin, int64_t end,
                                        int thread) {
    const auto& launch = *static_cast<const Launch*>(context);
    launch.kernel(launch.buffers.data(), launch.scalars.data(), begin, end,
                  launch.scratch + thread * launch.scratch_stride);
  };
  Schedule& schedule = schedules_.get(call, [&] { return resolve(call); });
  for (const Patch& patch : schedule.patches) {
    schedule.launches[patch.launch].buffers[patch.buffer] = call.address(*patch.ref);
  }
  for (const auto& [launch, step] : schedule.counting) {
    evaluate(step->scalars, call.symbols, schedule.launches[launch].scalars);
  }
  ThreadPool& pool = ThreadPool::shared();
  for (const Launch& launch : schedule.launches) {
    call.poll();
    if (launch.kernel) {
      pool.run(launch.tasks, kWork, &launch);
    } else {
      call.host(*launch.host, call);
    }
  }
}

CpuExecutor::Schedule CpuExecutor::resolve(const Call& call) const {
  Schedule schedule;
  for (const Step& step : call.steps) {
    if (!step.runs(call.symbols)) continue;
    Launch launch{.host = std::get_if<HostStep>(&step.work),
                  .scratch = scratch_.get(),
                  .scratch_stride = scratch_stride_};
    if (const auto* kernel = std::get_if<KernelStep>(&step.work)) {
      launch.kernel = kernels_[kernel->kernel];
      launch.tasks = kernel->grid[0](call.symbols);
      launch.scalars = evaluate(kernel->scalars, call.symbols);
      if (kernel->counts) schedule.counting.emplace_back(schedule.launches.size(), kernel);
      for (const Ref& ref : kernel->buffers) {
        if (ref.is_callers()) {
          schedule.patches.push_back({schedule.launches.size(), launch.buffers.size(), &ref});
        }
        launch.buffers.push_back(call.address(ref));
      }
    }
    schedule.launches.push_back(std::move(launch));
  }
  return schedule;
}

}  // namespace fuseline::cpu
