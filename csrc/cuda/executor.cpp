#include "cuda/executor.h"

#include <algorithm>
#include <list>
#include <utility>

#include "core/error.h"
#include "cuda/builtins.h"
#include "cuda/explain.h"

namespace fuseline::cuda {
namespace {

constexpr int64_t max_recordings = 64;        // Of each stretch of steps.
constexpr int64_t max_unrolled_steps = 4096;  // More take too long to record.

// The legacy default stream, which is PyTorch's default, is never destroyed or captured. So calls
// on it pay for no event and no query. Any other stream may be gone by the next call, and leaves
// an event behind.
class CudaExecutor final : public Executor {
 public:
  explicit CudaExecutor(const Kernels& kernels)
      : kernels_(kernels), gpu_(kernels.gpu), workspace_(gpu_) {
    const Gpu::Current current(gpu_);
    CUevent event = nullptr;
    driver().cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    done_ = gpu_.own(event, driver().cuEventDestroy_v2);
  }

  ~CudaExecutor() override { drain(); }

  void begin(Stream callers_stream) override {
    auto* const stream = static_cast<CUstream>(callers_stream);
    if (!stream && !stream_) return;
    const Gpu::Current current(gpu_);
    if (stream) refuse_capture(stream);
    if (!stream_) driver().cuEventRecord(done_.get(), nullptr);
    // Even if the handle is the same: a new stream can have the address of a destroyed one.
    driver().cuStreamWaitEvent(stream, done_.get(), 0);
    stream_ = stream;
    owes_event_ = stream != nullptr;
  }

  void end() noexcept override {
    if (!std::exchange(owes_event_, false)) return;
    const Gpu::Current current(gpu_);
    // This fails only in a broken context, which the next call or wait reports.
    driver().cuEventRecord.unchecked(done_.get(), stream_);
  }

  void wait() override {
    if (const CUresult status = drain(); status != CUDA_SUCCESS) {
      throw_status(status, "waiting for the GPU");
    }
  }

  bool idle() override {
    const Gpu::Current current(gpu_);
    const CUresult status = stream_ ? driver().cuEventQuery.unchecked(done_.get())
                                    : driver().cuStreamQuery.unchecked(nullptr);
    if (status == CUDA_ERROR_NOT_READY) return false;
    if (status != CUDA_SUCCESS) throw_status(status, "waiting for the GPU");
    return true;
  }

  void post(std::byte* device, const std::byte* host, size_t bytes) override {
    const Gpu::Current current(gpu_);
    driver().cuMemcpyHtoDAsync_v2(device_pointer(device), host, bytes, stream_);
  }

  void upload(std::byte* device, const std::byte* host, size_t bytes) override {
    const Gpu::Current current(gpu_);
    post(device, host, bytes);
    driver().cuStreamSynchronize(stream_);  // Pinned memory is still being read until then.
  }

  void download(std::byte* host, const std::byte* device, size_t bytes) override {
    const Gpu::Current current(gpu_);
    driver().cuMemcpyDtoHAsync_v2(host, device_pointer(device), bytes, stream_);
    driver().cuStreamSynchronize(stream_);
  }

  void zero(std::byte* device, size_t bytes) override {
    const Gpu::Current current(gpu_);
    driver().cuMemsetD8Async(device_pointer(device), 0, bytes, stream_);
  }

  void copy(const Tensor& to, const Tensor& from) override {
    const Gpu::Current current(gpu_);
    enqueue_copy(gpu_, to, from, stream_);
  }

  void run(const Call& call) override { recording_of(call, 0).replay(call, stream_); }

  bool run_unrolled(const Call& call, int64_t count) override {
    if (count > max_unrolled_steps / std::ssize(call.steps)) return false;
    recording_of(call, count).replay(call, stream_);
    return true;
  }

  // cuBLASLt loads each of its kernels when it first chooses it, which takes milliseconds.
  void prepare(const Call& call) override {
    const Gpu::Current current(gpu_);
    const auto lock = gpu_.lock();
    std::string refusal;  // A call of these sizes will say it, if there is ever one.
    for_each_step(call.steps, [&](const Step& step) {
      const auto* gemm = std::get_if<GemmStep>(&step.work);
      if (!gemm || !step.runs(call.symbols)) return;
      succeeds(refusal, [&] { plan_gemm(gpu_, workspace_, *gemm, call); });
    });
  }

 private:
  static void refuse_capture(CUstream stream) {
    CUstreamCaptureStatus status{};
    driver().cuStreamIsCapturing(stream, &status);
    if (status != CU_STREAM_CAPTURE_STATUS_NONE) {
      fail(
          "the current stream is being captured into a CUDA graph.\nCall the program outside the "
          "capture: it runs as a graph of its own.");
    }
  }

  CUresult drain() noexcept {
    const Gpu::Current current(gpu_);
    return stream_ ? driver().cuEventSynchronize.unchecked(done_.get())
                   : driver().cuStreamSynchronize.unchecked(nullptr);
  }

  Recording& recording_of(const Call& call, int64_t turns) {
    const auto found = std::ranges::find_if(
        recordings_, [&](const Recording& recording) { return recording.serves(call, turns); });
    if (found != recordings_.end()) {
      recordings_.splice(recordings_.begin(), recordings_, found);
      return *found;
    }
    const Gpu::Current current(gpu_);
    const auto is_alike = [&](const Recording& other) { return other.has_steps_of(call); };
    if (std::ranges::count_if(recordings_, is_alike) == max_recordings) {
      driver().cuStreamSynchronize(stream_);  // A queued call may still need its workspace.
      const auto oldest = std::find_if(recordings_.rbegin(), recordings_.rend(), is_alike);
      recordings_.erase(std::next(oldest).base());
    }
    return recordings_.emplace_front(kernels_, workspace_, call, turns);
  }

  const Kernels& kernels_;
  Gpu& gpu_;
  Workspace workspace_;
  std::list<Recording> recordings_;  // The most recently used comes first.
  CUstream stream_ = nullptr;        // Of this call, or else of the last one.
  std::shared_ptr<CUevent_st> done_;
  bool owes_event_ = false;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const Kernels& kernels) {
  return std::make_unique<CudaExecutor>(kernels);
}

}  // namespace fuseline::cuda
