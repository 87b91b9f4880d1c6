#pragma once

#include "core/bundle.h"
#include "core/device.h"

namespace fuseline {

// The bytes that take the place of a blob's, and are as many.
struct NewBlob {
  size_t index = 0;
  const std::byte* data = nullptr;
  bool on_device = false;  // Only a weight's may be.
};

// A flat program on one device: its weights and kernels. It serves any number of sessions on any
// threads, and changes only by `write_blobs`.
class Program {
 public:
  // Takes the bundle's best variant that works on the device. Where that uses host memory, the
  // blobs are the weights; elsewhere they are released once the device has them. A weight whose
  // blob has a size and no data gets its memory, for `write_blobs` to fill.
  Program(Bundle bundle, std::shared_ptr<Device> device);

  Device& device() const { return *device_; }
  const Plan& plan() const { return plan_; }
  // Why it is slower than if it had been compiled for this device, or else empty.
  const std::string& warning() const { return warning_; }
  const Method& method(std::string_view name) const;
  const Executable& executable() const { return *executable_; }
  std::byte* weight(size_t index) const { return weights_[index].get(); }

  // What the program was made from, and which of the header's variants it runs.
  const std::string& header() const { return bundle_.header; }
  uint32_t version() const { return bundle_.version; }
  size_t variant() const { return variant_; }
  size_t blob_count() const { return bundle_.blobs.size(); }
  // A blob that was released is read back from the device, or else lent where it lies.
  Blob blob(size_t index) const;
  // Weights keep their addresses. No session may be in a call: see Session::write_blobs.
  void write_blobs(std::span<const NewBlob> blobs, Stream stream);

 private:
  void load_best_variant();
  void check_largest_sizes() const;
  // False if they cannot be built for this device.
  bool load_kernels();
  void load_modules(bool from_source);
  void place_weights();
  void release_weight_blobs();
  const Memory* weight_of_blob(size_t index) const;

  std::shared_ptr<Device> device_;
  Bundle bundle_;
  size_t variant_ = 0;
  Plan plan_;
  std::string warning_;
  std::vector<Memory> weights_;
  std::unique_ptr<Executable> executable_;
};

}  // namespace fuseline
