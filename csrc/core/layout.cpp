#include "core/layout.h"

#include <cstring>

namespace fuseline {
namespace {

std::pair<const std::byte*, const std::byte*> span_of(const Tensor& tensor) {
  if (tensor.strides.empty()) return {tensor.data, tensor.data + bytes_of(tensor)};
  int64_t low = 0, high = size_of(tensor.dtype);
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis];
    (reach < 0 ? low : high) += reach;
  }
  return {tensor.data + low, tensor.data + high};
}

// With the element's size a constant, copying one is a single move.
template <int64_t kItem>
void copy_axis(const Tensor& to, const Tensor& from, size_t axis, std::byte* out,
               const std::byte* in) {
  const int64_t count = to.shape[axis], out_step = to.strides[axis], in_step = from.strides[axis];
  if (axis + 1 < to.shape.size()) {
    for (int64_t i = 0; i < count; ++i) {
      copy_axis<kItem>(to, from, axis + 1, out + i * out_step, in + i * in_step);
    }
  } else if (out_step == kItem && in_step == kItem) {
    std::memcpy(out, in, count * kItem);
  } else {
    for (int64_t i = 0; i < count; ++i) std::memcpy(out + i * out_step, in + i * in_step, kItem);
  }
}

}  // namespace

int64_t bytes_of(const Tensor& tensor) {
  int64_t bytes = size_of(tensor.dtype);
  for (const int64_t size : tensor.shape) bytes *= size;
  return bytes;
}

bool is_dense(const Tensor& tensor) {
  int64_t expected = size_of(tensor.dtype);
  for (size_t axis = tensor.strides.size(); axis-- > 0;) {
    if (tensor.shape[axis] != 1 && tensor.strides[axis] != expected) return false;
    expected *= tensor.shape[axis];
  }
  return true;
}

std::vector<int64_t> dense_strides(const Tensor& tensor) {
  std::vector<int64_t> strides(tensor.shape.size());
  int64_t stride = size_of(tensor.dtype);
  for (size_t axis = strides.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  return strides;
}

bool may_overlap(const Tensor& a, const Tensor& b) {
  if (a.on_device != b.on_device || bytes_of(a) == 0 || bytes_of(b) == 0) return false;
  const auto [a_begin, a_end] = span_of(a);
  const auto [b_begin, b_end] = span_of(b);
  return a_begin < b_end && b_begin < a_end;
}

void copy_on_host(const Tensor& to, const Tensor& from) {
  if (is_dense(to) && is_dense(from)) {
    std::memcpy(to.data, from.data, bytes_of(to));
    return;
  }
  const int64_t item = size_of(to.dtype);
  const auto copy = item == 1   ? copy_axis<1>
                    : item == 2 ? copy_axis<2>
                    : item == 4 ? copy_axis<4>
                                : copy_axis<8>;
  copy(to, from, 0, to.data, from.data);
}

}  // namespace fuseline
