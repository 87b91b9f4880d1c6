#pragma once

#include "core/device.h"

namespace fuseline {

// Stands in for a caller's tensor that steps cannot use where it lies. The buffer is kept from one
// call to the next, so its address seldom changes.
class Staging {
 public:
  // Decides where steps will find `tensor`, and returns that address. It may wait for the
  // executor, so it comes before `begin`.
  std::byte* prepare(Device& device, Executor& executor, const Tensor& tensor);

  // Stands in for `tensor` with `memory`, which is the device's and has room for it.
  static Staging onto(Memory memory, const Device& device, const Tensor& tensor);

  // These do nothing for a tensor that is used in place.
  void copy_in(Executor& executor, const Tensor& tensor);
  void copy_out(Executor& executor, const Tensor& tensor);

 private:
  enum class Route : uint8_t { InPlace, WithinDevice, FromHost };

  Route route_ = Route::InPlace;
  Memory memory_;
  size_t capacity_ = 0;
  std::vector<std::byte> packed_;  // A strided host tensor, made dense for its way to a GPU.
};

}  // namespace fuseline
