#include "cuda/backend.h"

#include "cuda/explain.h"

namespace fuseline::cuda::backend {
namespace {

std::string describe(Name name) { return concat("attribute ", static_cast<unsigned>(name)); }

std::vector<void*> handles_of(std::span<const Descriptor> descriptors) {
  std::vector<void*> handles(descriptors.size());
  std::ranges::transform(descriptors, handles.begin(), &Descriptor::handle);
  return handles;
}

}  // namespace

struct Descriptor::Node {
  ~Node() {
    if (handle) cudnn().cudnnBackendDestroyDescriptor.unchecked(handle);
  }

  void* handle = nullptr;
  std::vector<Descriptor> needs;
};

Descriptor::Descriptor(cudnnBackendDescriptorType_t kind) : node_(std::make_shared<Node>()) {
  cudnn().cudnnBackendCreateDescriptor(kind, &node_->handle);
}

void* Descriptor::handle() const { return node_->handle; }

Descriptor& Descriptor::set(Name name, Type type, int64_t count, const void* values) {
  explaining(describe(name),
             [&] { cudnn().cudnnBackendSetAttribute(handle(), name, type, count, values); });
  return *this;
}

Descriptor& Descriptor::set(Name name, std::span<const int64_t> values) {
  return set(name, CUDNN_TYPE_INT64, std::ssize(values), values.data());
}

Descriptor& Descriptor::set(Name name, std::span<const Descriptor> others) {
  node_->needs.insert(node_->needs.end(), others.begin(), others.end());
  return set(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, std::ssize(others), handles_of(others).data());
}

Descriptor& Descriptor::finalize() {
  cudnn().cudnnBackendFinalize(handle());
  return *this;
}

// cuDNN does not make the descriptors that it returns: it fills in empty ones.
std::vector<Descriptor> Descriptor::descriptors(Name name, cudnnBackendDescriptorType_t kind,
                                                int64_t limit) const {
  std::vector<Descriptor> found;
  if (limit == 0) return found;
  while (std::ssize(found) < limit) found.emplace_back(kind).node_->needs.push_back(*this);
  const int64_t count = read(name, CUDNN_TYPE_BACKEND_DESCRIPTOR, limit, handles_of(found).data());
  found.erase(found.begin() + std::min(count, limit), found.end());
  return found;
}

int64_t Descriptor::read(Name name, Type type, int64_t limit, void* values) const {
  int64_t count = 0;
  explaining(describe(name), [&] {
    cudnn().cudnnBackendGetAttribute(handle(), name, type, limit, &count, values);
  });
  return count;
}

}  // namespace fuseline::cuda::backend
