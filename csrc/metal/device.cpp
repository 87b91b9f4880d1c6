#include <algorithm>
#include <map>
#include <mutex>

#include "core/error.h"
#include "core/system.h"
#include "metal/executor.h"
#include "metal/metal.h"

namespace fuseline::metal {
namespace {

constexpr int64_t kMaxThreads = 1024;

// A compiled source, and the pipelines that have been built from it.
class Module {
 public:
  Module(const Gpu& gpu, const std::string& source) : gpu_(gpu), library_(gpu.compile(source)) {}

  // Thread-safe, and builds run in parallel.
  Pipeline pipeline(const std::string& entry, size_t threads) {
    const std::pair key(entry, threads);
    std::unique_lock lock(mutex_);
    if (const auto found = pipelines_.find(key); found != pipelines_.end()) return found->second;
    lock.unlock();
    Pipeline built = gpu_.pipeline(*library_, entry, threads);
    lock.lock();
    return pipelines_.emplace(key, std::move(built)).first->second;
  }

 private:
  const Gpu& gpu_;
  Handle<MTL::Library> library_;
  std::mutex mutex_;
  std::map<std::pair<std::string, size_t>, Pipeline> pipelines_;
};

// Calls `visit` with each step that launches a kernel.
template <class Visit>
void for_each_launch(const Plan& plan, const Visit& visit) {
  for (const Method& method : plan.methods) {
    for_each_step(method.steps, [&](const Step& step) {
      if (const auto* kernel = std::get_if<KernelStep>(&step.work)) {
        visit(step, *kernel);
      } else if (!std::holds_alternative<HostStep>(step.work)) {
        fail("Step ", step.describe(), " calls a CUDA library, which Metal cannot do.");
      }
    });
  }
}

void check_limit(const Step& step, size_t needed, size_t limit, const char* what) {
  if (needed <= limit) return;
  fail("Step ", step.describe(), " needs ", needed, " ", what, ", and Metal allows ", limit, ".");
}

class MetalExecutable final : public Executable {
 public:
  MetalExecutable(const Gpu& gpu, const Heap& heap, const Plan& plan,
                  std::vector<std::shared_ptr<Module>> modules)
      : gpu_(gpu), heap_(heap), modules_(std::move(modules)), pipelines_(plan.kernels.size()) {
    std::vector<int64_t> threads(plan.kernels.size());
    for_each_launch(plan, [&](const Step& step, const KernelStep& kernel) {
      const auto [x, y, z] = kernel.block;
      const int64_t count = checked_multiply(x, checked_multiply(y, z));
      check_limit(step, count, kMaxThreads, "threads a threadgroup");
      check_limit(step, kernel.buffers.size() + !kernel.scalars.empty(), kBufferSlots, "buffers");
      check_limit(step, kernel.scalars.size(), kMaxInlineBytes / sizeof(int64_t), "scalars");
      threads[kernel.kernel] = std::max(threads[kernel.kernel], count);
    });
    parallel_for(pipelines_.size(), [&](size_t i) {
      const auto& [module, entry] = plan.kernels[i];
      if (threads[i] > 0) pipelines_[i] = modules_[module]->pipeline(entry, threads[i]);
    });
    for_each_launch(plan, [&](const Step& step, const KernelStep& kernel) {
      const size_t free = pipelines_[kernel.kernel].free_scratch;
      check_limit(step, kernel.scratch, free - free % kScratchGranule,
                  "more bytes of threadgroup memory");
    });
  }

  std::unique_ptr<Executor> executor() const override {
    return std::make_unique<MetalExecutor>(heap_, pipelines_, gpu_.queue());
  }

 private:
  const Gpu& gpu_;
  const Heap& heap_;
  std::vector<std::shared_ptr<Module>> modules_;
  std::vector<Pipeline> pipelines_;
};

class MetalDevice final : public Device {
 public:
  const Info& info() const override { return info_; }

  Memory allocate(size_t bytes) override { return heap_.allocate(bytes); }
  Memory allocate_visible(size_t bytes) override { return allocate(bytes); }

  Memory adopt(const Blob& weight) override {
    if (weight.mapped) return heap_.share(weight);
    Memory memory = allocate(weight.size);  // Metal wraps mappings, but not what malloc gave.
    std::copy_n(weight.data.get(), weight.size, memory.get());
    return memory;
  }

  bool accepts(std::string_view arch) const override { return arch == kArch; }
  std::string build(std::string_view source, std::string_view /*arch*/) const override {
    return std::string(source);
  }

  std::unique_ptr<Executable> load(const Plan& plan,
                                   std::span<const std::string> sources) override {
    std::vector<std::shared_ptr<Module>> modules(sources.size());
    parallel_for(modules.size(), [&](size_t i) { modules[i] = compile(sources[i]); });
    return std::make_unique<MetalExecutable>(gpu_, heap_, plan, std::move(modules));
  }

 private:
  // Programs share a module for as long as one of them lives. Past that, Metal has a cache of its
  // own on disk.
  std::shared_ptr<Module> compile(const std::string& source) {
    std::unique_lock lock(mutex_);
    std::erase_if(modules_, [](const auto& entry) { return entry.second.expired(); });
    if (auto module = modules_[source].lock()) return module;
    lock.unlock();
    auto module = std::make_shared<Module>(gpu_, source);
    lock.lock();
    modules_[source] = module;
    return module;
  }

  Info info_{"metal", "metal", std::string(kArch)};
  Gpu gpu_;
  Heap heap_{gpu_};
  std::mutex mutex_;
  std::map<std::string, std::weak_ptr<Module>> modules_;
};

}  // namespace

#ifdef FUSELINE_METAL_EMULATED
std::string_view build_kind() { return "emulated"; }
#else
std::string_view build_kind() { return "apple"; }
#endif

bool is_present() {
  static const bool present = build_kind() == "apple" && Gpu::is_present();
  return present;
}

std::unique_ptr<Device> open() { return std::make_unique<MetalDevice>(); }

}  // namespace fuseline::metal
