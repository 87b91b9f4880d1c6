#include "metal/executor.h"

#include <cstring>

#include "core/error.h"
#include "core/layout.h"
#include "metal/barriers.h"

namespace fuseline::metal {
namespace {

// Of a command buffer. macOS may kill one that holds up the display, and the GPU can start on the
// first while the host encodes the next.
constexpr size_t kMaxDispatches = 32;

}  // namespace

void MetalExecutor::upload(std::byte* device, const std::byte* host, size_t bytes) {
  wait();
  std::memcpy(device, host, bytes);
}

void MetalExecutor::download(std::byte* host, const std::byte* device, size_t bytes) {
  wait();
  std::memcpy(host, device, bytes);
}

void MetalExecutor::zero(std::byte* device, size_t bytes) {
  wait();
  std::memset(device, 0, bytes);
}

void MetalExecutor::copy(const Tensor& to, const Tensor& from) {
  wait();
  copy_on_host(to, from);
}

void MetalExecutor::run(const Call& call) {
  for (Batch& batch : schedules_.get(call, [&] { return resolve(call); })) {
    for (const Patch& patch : batch.patches) {
      batch.dispatches[patch.dispatch].buffers[patch.slot] = bind(*patch.ref, call);
    }
    for (const auto& [dispatch, step] : batch.counting) {
      evaluate(step->scalars, call.symbols, batch.dispatches[dispatch].scalars);
    }
    if (!batch.dispatches.empty()) queue_.submit(batch.dispatches);
    if (batch.host) {
      wait();
      call.host(*batch.host, call);
    }
  }
}

MetalExecutor::Schedule MetalExecutor::resolve(const Call& call) const {
  Schedule schedule(1);
  Barriers barriers;
  for (const Step& step : call.steps) {
    if (!step.runs(call.symbols)) continue;
    Batch& batch = schedule.back();
    if (const auto* kernel = std::get_if<KernelStep>(&step.work)) {
      for (size_t slot = 0; slot < kernel->buffers.size(); ++slot) {
        const Ref& ref = kernel->buffers[slot];
        if (ref.is_callers()) batch.patches.push_back({batch.dispatches.size(), slot, &ref});
      }
      if (kernel->counts) batch.counting.emplace_back(batch.dispatches.size(), kernel);
      batch.dispatches.push_back(pack(step, call));
      batch.dispatches.back().barrier = barriers.precede(step, call.symbols);
    } else {
      batch.host = &std::get<HostStep>(step.work);
    }
    if (batch.host || batch.dispatches.size() == kMaxDispatches) {
      schedule.emplace_back();
      barriers = {};
    }
  }
  return schedule;
}

Dispatch MetalExecutor::pack(const Step& step, const Call& call) const {
  const auto& kernel = std::get<KernelStep>(step.work);
  Dispatch dispatch{
      .pipeline = pipelines_[kernel.kernel].handle.get(),
      .scalars = evaluate(kernel.scalars, call.symbols),
      .scratch = (kernel.scratch + kScratchGranule - 1) / kScratchGranule * kScratchGranule};
  for (const Ref& ref : kernel.buffers) dispatch.buffers.push_back(bind(ref, call));
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t groups = kernel.grid[axis](call.symbols);
    if (groups > UINT32_MAX / kernel.block[axis]) {
      fail("Step ", step.describe(), " needs ", groups, " threadgroups of ", kernel.block[axis],
           " along one axis, and Metal counts threads in 32 bits.");
    }
    dispatch.grid[axis] = groups;
    dispatch.block[axis] = kernel.block[axis];
  }
  return dispatch;
}

Binding MetalExecutor::bind(const Ref& ref, const Call& call) const {
  const int64_t offset = ref.offset(call.symbols);
  return heap_.bind(call.address(ref) - offset, offset);
}

}  // namespace fuseline::metal
