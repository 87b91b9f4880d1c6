#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "core/device.h"
#include "cuda/api/driver.h"

namespace fuseline::cuda {

// Puts some work on a stream.
using Enqueue = std::function<void(CUstream)>;

// 90 for sm_90. It makes no context.
int capability_of(int ordinal);

// A card and its primary context, which PyTorch uses too. It lasts as long as the process, so
// nothing depends on the order in which things are destroyed at exit.
class Gpu {
 public:
  static Gpu& get(int ordinal);

  // Makes the card's context current for a scope, then restores the caller's. It cannot throw,
  // so that destructors may use it: if it fails, so does the next call to the driver.
  class Current {
   public:
    explicit Current(const Gpu& gpu) noexcept;
    Current(const Current&) = delete;
    Current& operator=(const Current&) = delete;
    ~Current();

   private:
    CUcontext ours_;
    CUcontext callers_ = nullptr;
  };

  const Device::Info& info() const { return info_; }
  int capability() const { return capability_; }
  int max_shared_bytes() const { return max_shared_bytes_; }  // of a block

  Memory allocate(size_t bytes) const;

  // A failure to destroy is ignored: at exit, the driver may have shut down before us.
  template <class T>
  std::shared_ptr<T> own(T* handle, const Function<CUresult(T*)>& destroy) const {
    return {handle, [this, &destroy](T* owned) {
              const Current current(*this);
              destroy.unchecked(owned);
            }};
  }

  // Held to capture, and to use cuBLASLt or cuDNN, whose handles and plans all sessions share.
  [[nodiscard]] std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }

  // The rest need the context to be current.

  std::shared_ptr<CUmod_st> load(const std::string& cubin) const;

  // Returns as a graph what `enqueue` does, without running it. Needs the lock.
  std::shared_ptr<CUgraph_st> capture(const Enqueue& enqueue) const;

 private:
  explicit Gpu(int ordinal);

  Device::Info info_;
  int capability_, max_shared_bytes_;
  CUcontext context_ = nullptr;
  CUstream capture_stream_ = nullptr;
  std::mutex mutex_;
};

// The one T of a card, made at first use. Like the card, it is never destroyed.
template <class T>
T& shared(const Gpu& gpu) {
  static std::mutex mutex;
  static auto* const instances = new std::map<const Gpu*, T>;
  const std::lock_guard lock(mutex);
  return instances->try_emplace(&gpu, gpu).first->second;
}

}  // namespace fuseline::cuda
