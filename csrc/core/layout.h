// Where a tensor's elements lie in memory.
#pragma once

#include <vector>

#include "fuseline/tensor.h"

namespace fuseline {

// The size of the tensor's elements, were they dense.
int64_t bytes_of(const Tensor& tensor);

bool is_dense(const Tensor& tensor);

// In bytes.
std::vector<int64_t> dense_strides(const Tensor& tensor);

// Whether the spans from each one's first byte to its last meet.
bool may_overlap(const Tensor& a, const Tensor& b);

// Between tensors in host memory, at any alignment. Both have explicit strides.
void copy_on_host(const Tensor& to, const Tensor& from);

}  // namespace fuseline
