#include "core/staging.h"

#include <algorithm>

#include "core/error.h"
#include "core/layout.h"

namespace fuseline {
namespace {

constexpr uintptr_t kAlignment = 16;

// A tensor and a dense twin of it at another address, both with explicit strides.
struct Twins {
  Twins(const Tensor& tensor, std::byte* address)
      : given(tensor),
        dense{address,
              tensor.dtype,
              tensor.shape,
              {strides.data(), tensor.shape.size()},
              tensor.on_device} {
    fill_dense_strides(tensor, std::span(strides).first(tensor.shape.size()));
    if (given.strides.empty()) given.strides = dense.strides;
  }

  std::array<int64_t, kMaxRank> strides{};
  Tensor given, dense;
};

// Whether the device can address the tensor.
bool is_reachable(const Device& device, const Tensor& tensor) {
  const bool on_host = device.info().uses_host_memory;
  if (tensor.on_device && on_host) {
    fail<BadInput>("A program on ", device.info().name,
                   " takes host memory, and cannot reach a GPU's memory.");
  }
  return tensor.on_device || on_host;
}

}  // namespace

Staging Staging::onto(Memory memory, const Device& device, const Tensor& tensor) {
  Staging staging;
  const Route route = is_reachable(device, tensor) ? Route::WithinDevice : Route::FromHost;
  staging.capacity_ = bytes_of(tensor);
  staging.route_ = staging.capacity_ == 0 ? Route::InPlace : route;
  staging.memory_ = std::move(memory);
  return staging;
}

std::byte* Staging::prepare(Device& device, Executor& executor, const Tensor& tensor) {
  const bool reachable = is_reachable(device, tensor);
  const size_t bytes = bytes_of(tensor);
  const bool aligned = reinterpret_cast<uintptr_t>(tensor.data) % kAlignment == 0;
  if (bytes == 0 || (reachable && aligned && is_dense(tensor))) {
    route_ = Route::InPlace;
    return bytes == 0 ? nullptr : tensor.data;
  }
  route_ = reachable ? Route::WithinDevice : Route::FromHost;
  if (bytes > capacity_) {
    if (memory_) executor.wait();  // An earlier call may still be using it.
    const size_t capacity = std::max(bytes, capacity_ + capacity_ / 2);
    memory_ = device.allocate(capacity);
    capacity_ = capacity;
  }
  return memory_.get();
}

void Staging::copy_in(Executor& executor, const Tensor& tensor) {
  if (route_ == Route::InPlace) return;
  if (route_ == Route::WithinDevice) {
    const Twins twins(tensor, memory_.get());
    executor.copy(twins.dense, twins.given);
  } else if (is_dense(tensor)) {
    executor.upload(memory_.get(), tensor.data, bytes_of(tensor));
  } else {
    packed_.resize(bytes_of(tensor));
    copy_on_host(Twins(tensor, packed_.data()).dense, tensor);
    executor.upload(memory_.get(), packed_.data(), packed_.size());
  }
}

void Staging::copy_out(Executor& executor, const Tensor& tensor) {
  if (route_ == Route::InPlace) return;
  if (route_ == Route::WithinDevice) {
    const Twins twins(tensor, memory_.get());
    executor.copy(twins.given, twins.dense);
  } else if (is_dense(tensor)) {
    executor.download(tensor.data, memory_.get(), bytes_of(tensor));
  } else {
    packed_.resize(bytes_of(tensor));
    executor.download(packed_.data(), memory_.get(), packed_.size());
    copy_on_host(tensor, Twins(tensor, packed_.data()).dense);
  }
}

}  // namespace fuseline
