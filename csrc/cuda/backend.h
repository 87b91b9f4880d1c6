// cuDNN's backend API, in which everything is a descriptor with attributes.
#pragma once

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "cuda/api/cudnn.h"

namespace fuseline::cuda::backend {

using Name = cudnnBackendAttributeName_t;
using Type = cudnnBackendAttributeType_t;

// Copies share one descriptor. It keeps alive the descriptors that it refers to.
class Descriptor {
 public:
  explicit Descriptor(cudnnBackendDescriptorType_t kind);

  template <class Value>
  Descriptor& set(Name name, Type type, Value value) {
    return set(name, type, 1, &value);
  }
  Descriptor& set(Name name, Type type, int64_t count, const void* values);
  Descriptor& set(Name name, std::span<const int64_t> values);
  Descriptor& set(Name name, std::span<const Descriptor> others);
  Descriptor& set(Name name, const Descriptor& other) { return set(name, std::span(&other, 1)); }
  Descriptor& finalize();

  // At most `limit` values.
  template <class Value>
  std::vector<Value> values(Name name, Type type, int64_t limit) const {
    std::vector<Value> values(limit);
    values.resize(std::min(limit, read(name, type, limit, values.data())));
    return values;
  }
  std::vector<Descriptor> descriptors(Name name, cudnnBackendDescriptorType_t kind,
                                      int64_t limit) const;
  int64_t count(Name name, Type type) const { return read(name, type, 0, nullptr); }

  void* handle() const;

 private:
  struct Node;

  int64_t read(Name name, Type type, int64_t limit, void* values) const;

  std::shared_ptr<Node> node_;
};

}  // namespace fuseline::cuda::backend
