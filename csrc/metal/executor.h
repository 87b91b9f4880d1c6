#pragma once

#include "core/schedules.h"
#include "metal/heap.h"

namespace fuseline::metal {

// A call is a few command buffers, each ended by a host step or by its length. The host reaches
// all of the device's memory, so a copy waits for the GPU and then is the host's work.
class MetalExecutor final : public Executor {
 public:
  MetalExecutor(const Heap& heap, std::span<const Pipeline> pipelines, Queue queue)
      : heap_(heap), pipelines_(pipelines), queue_(std::move(queue)) {}

  void begin(Stream /*stream*/) override {}
  void end() noexcept override {}
  void wait() override { queue_.wait(); }
  bool idle() override { return queue_.idle(); }

  void upload(std::byte* device, const std::byte* host, size_t bytes) override;
  void download(std::byte* host, const std::byte* device, size_t bytes) override;
  void zero(std::byte* device, size_t bytes) override;
  void copy(const Tensor& to, const Tensor& from) override;
  void run(const Call& call) override;

 private:
  // An input or an output, which is bound again on each call.
  struct Patch {
    size_t dispatch, slot;
    const Ref* ref;
  };
  // The kernels of one command buffer, and the host step that follows them, if any.
  struct Batch {
    std::vector<Dispatch> dispatches;
    std::vector<Patch> patches;
    std::vector<std::pair<size_t, const KernelStep*>> counting;  // Their scalars change too.
    const HostStep* host = nullptr;
  };
  using Schedule = std::vector<Batch>;

  Schedule resolve(const Call& call) const;
  Dispatch pack(const Step& step, const Call& call) const;
  Binding bind(const Ref& ref, const Call& call) const;

  const Heap& heap_;
  std::span<const Pipeline> pipelines_;
  Queue queue_;
  Schedules<Schedule> schedules_;
};

}  // namespace fuseline::metal
