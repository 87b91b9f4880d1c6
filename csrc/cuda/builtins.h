// The runtime's own two kernels, compiled when first needed. The context must be current.
#pragma once

#include "cuda/gpu.h"

namespace fuseline::cuda {

// Copies between two device tensors of one shape and any strides.
void enqueue_copy(const Gpu& gpu, const Tensor& to, const Tensor& from, CUstream stream);

// out = activation(sums + bias + residual), for when a library has no kernel that includes it.
// An operand with no data counts as zero, and any may be `out` itself.
struct Epilogue {
  struct Operand {
    std::byte* data = nullptr;
    int64_t stride = 0, batch_stride = 0;  // In elements.
  };
  Operand out, sums, bias, residual;
  int64_t batch, rows, columns;
  DType dtype;
  Activation activation;
};

Enqueue plan_epilogue(const Gpu& gpu, const Epilogue& epilogue);

}  // namespace fuseline::cuda
