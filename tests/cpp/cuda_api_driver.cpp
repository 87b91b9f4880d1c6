#include "cuda_api.h"

// Ours come first, because NVIDIA's headers define some of the same names as macros.
#include "cuda/api/driver.h"
#include "cuda/api/nvrtc.h"

#if __has_include(<cuda.h>) && __has_include(<nvrtc.h>)
#include <cuda.h>
#include <nvrtc.h>

// clang-format off
FUSELINE_DRIVER_ENUMS(SAME_TYPE)
FUSELINE_DRIVER_CONSTANTS(SAME_CONSTANT)
SAME_CONSTANT(nvrtcResult, NVRTC_ERROR_COMPILATION, 6)

CORRESPONDS(CUtensorMap)
SAME_FIELD(CUtensorMap, opaque)
static_assert(alignof(fuseline::cuda::CUtensorMap) >= alignof(::CUtensorMap));

SAME_TYPE(CUlaunchAttribute)
SAME_FIELD(CUlaunchAttribute, id)
SAME_FIELD(CUlaunchAttribute, value)
static_assert(std::is_same_v<
    decltype(CUlaunchAttributeValue::programmaticStreamSerializationAllowed), int>);

SAME_TYPE(CUlaunchConfig)
SAME_FIELD(CUlaunchConfig, gridDimX)
SAME_FIELD(CUlaunchConfig, gridDimY)
SAME_FIELD(CUlaunchConfig, gridDimZ)
SAME_FIELD(CUlaunchConfig, blockDimX)
SAME_FIELD(CUlaunchConfig, blockDimY)
SAME_FIELD(CUlaunchConfig, blockDimZ)
SAME_FIELD(CUlaunchConfig, sharedMemBytes)
SAME_FIELD(CUlaunchConfig, hStream)
SAME_FIELD(CUlaunchConfig, attrs)
SAME_FIELD(CUlaunchConfig, numAttrs)

SAME_TYPE(CUDA_KERNEL_NODE_PARAMS_v2)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, func)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, gridDimX)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, gridDimY)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, gridDimZ)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, blockDimX)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, blockDimY)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, blockDimZ)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, sharedMemBytes)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, kernelParams)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, extra)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, kern)
SAME_FIELD(CUDA_KERNEL_NODE_PARAMS_v2, ctx)

FUSELINE_DRIVER_FUNCTIONS(SAME_FUNCTION)

SAME_TYPE(nvrtcResult)
static_assert(NVRTC_SUCCESS == 0);
FUSELINE_NVRTC_FUNCTIONS(SAME_FUNCTION)
// clang-format on

int main() { return 0; }
#else
int main() { return skip("cuda.h or nvrtc.h"); }
#endif
