#pragma once

#include "cuda/recording.h"

namespace fuseline::cuda {

// `kernels` must outlive the result.
std::unique_ptr<Executor> make_executor(const Kernels& kernels);

}  // namespace fuseline::cuda
