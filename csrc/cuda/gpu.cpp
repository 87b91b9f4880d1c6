#include "cuda/gpu.h"

#include "core/error.h"

namespace fuseline::cuda {
namespace {

CUdevice device_at(int ordinal) {
  CUdevice device = 0;
  driver().cuDeviceGet(&device, ordinal);
  return device;
}

int attribute(int ordinal, CUdevice_attribute name) {
  int value = 0;
  driver().cuDeviceGetAttribute(&value, name, device_at(ordinal));
  return value;
}

}  // namespace

int capability_of(int ordinal) {
  return 10 * attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         attribute(ordinal, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

Gpu& Gpu::get(int ordinal) {
  static std::mutex mutex;
  static auto* const gpus = new std::map<int, Gpu*>;
  const std::lock_guard lock(mutex);
  Gpu*& gpu = (*gpus)[ordinal];
  if (!gpu) gpu = new Gpu(ordinal);
  return *gpu;
}

Gpu::Gpu(int ordinal)
    : capability_(capability_of(ordinal)),
      max_shared_bytes_(attribute(ordinal, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)) {
  info_ = {.name = concat("cuda:", ordinal),
           .target = "cuda",
           .arch = concat("sm_", capability_),
           .units = attribute(ordinal, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
  driver().cuDevicePrimaryCtxRetain(&context_, device_at(ordinal));
  const Current current(*this);
  driver().cuStreamCreate(&capture_stream_, CU_STREAM_NON_BLOCKING);
}

Gpu::Current::Current(const Gpu& gpu) noexcept : ours_(gpu.context_) {
  driver().cuCtxGetCurrent.unchecked(&callers_);
  if (callers_ != ours_) driver().cuCtxSetCurrent.unchecked(ours_);
}

Gpu::Current::~Current() {
  if (callers_ != ours_) driver().cuCtxSetCurrent.unchecked(callers_);
}

Memory Gpu::allocate(size_t bytes) const {
  const Current current(*this);
  CUdeviceptr address = 0;
  const CUresult status = driver().cuMemAlloc_v2.unchecked(&address, bytes);
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    size_t free = 0;
    size_t total = 0;
    driver().cuMemGetInfo_v2(&free, &total);
    fail<OutOfMemory>(
        info_.name, " is out of memory: ", bytes, " bytes (", bytes >> 20, " MiB) are needed, and ",
        free >> 20, " of ", total >> 20, " MiB are free.\nFree some (torch.cuda.empty_cache() ",
        "returns PyTorch's cache), or compile with a narrower dtype or smaller shapes.");
  }
  if (status != CUDA_SUCCESS) throw_status(status, driver().cuMemAlloc_v2.name);
  return {reinterpret_cast<std::byte*>(address), [this](std::byte* owned) {
            const Current current(*this);
            driver().cuMemFree_v2.unchecked(device_pointer(owned));
          }};
}

std::shared_ptr<CUmod_st> Gpu::load(const std::string& cubin) const {
  CUmodule module = nullptr;
  try {
    driver().cuModuleLoadData(&module, cubin.data());
  } catch (const Error& error) {
    fail<BadBinary>(error.what());
  }
  return own(module, driver().cuModuleUnload);
}

std::shared_ptr<CUgraph_st> Gpu::capture(const Enqueue& enqueue) const {
  // This mode lets other threads work, and a library allocate on its first call.
  driver().cuStreamBeginCapture_v2(capture_stream_, CU_STREAM_CAPTURE_MODE_RELAXED);
  CUgraph graph = nullptr;
  try {
    enqueue(capture_stream_);
  } catch (...) {
    driver().cuStreamEndCapture.unchecked(capture_stream_, &graph);
    if (graph) driver().cuGraphDestroy.unchecked(graph);
    throw;
  }
  driver().cuStreamEndCapture(capture_stream_, &graph);
  return own(graph, driver().cuGraphDestroy);
}

}  // namespace fuseline::cuda
