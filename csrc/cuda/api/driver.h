// The CUDA driver. Names carry the version suffix that cuda.h adds with macros.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/api/library.h"

struct CUctx_st;
struct CUevent_st;
struct CUfunc_st;
struct CUgraph_st;
struct CUgraphEdgeData_st;
struct CUgraphExec_st;
struct CUgraphNode_st;
struct CUkern_st;
struct CUmod_st;

namespace fuseline::cuda {

using CUcontext = CUctx_st*;
using CUdevice = int;
using CUdeviceptr = unsigned long long;
using CUevent = CUevent_st*;
using CUfunction = CUfunc_st*;
using CUgraph = CUgraph_st*;
using CUgraphExec = CUgraphExec_st*;
using CUgraphNode = CUgraphNode_st*;
using CUmodule = CUmod_st*;

// clang-format off
#define FUSELINE_DRIVER_ENUMS(X)                                                                   \
  X(CUresult) X(CUdevice_attribute) X(CUfunction_attribute) X(CUlaunchAttributeID)                 \
  X(CUstreamCaptureMode) X(CUstreamCaptureStatus) X(CUtensorMapDataType) X(CUtensorMapInterleave)  \
  X(CUtensorMapSwizzle) X(CUtensorMapL2promotion) X(CUtensorMapFloatOOBfill)

#define FUSELINE_DRIVER_CONSTANTS(X)                                                               \
  X(CUresult, CUDA_SUCCESS, 0)                                                                     \
  X(CUresult, CUDA_ERROR_OUT_OF_MEMORY, 2)                                                         \
  X(CUresult, CUDA_ERROR_NOT_INITIALIZED, 3)                                                       \
  X(CUresult, CUDA_ERROR_NOT_READY, 600)                                                           \
  X(CUdevice_attribute, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 16)                              \
  X(CUdevice_attribute, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 75)                          \
  X(CUdevice_attribute, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 76)                          \
  X(CUdevice_attribute, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 97)                 \
  X(CUfunction_attribute, CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 9)                   \
  X(CUfunction_attribute, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, 8)                      \
  X(CUlaunchAttributeID, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 6)                 \
  X(CUstreamCaptureMode, CU_STREAM_CAPTURE_MODE_RELAXED, 2)                                        \
  X(CUstreamCaptureStatus, CU_STREAM_CAPTURE_STATUS_NONE, 0)                                       \
  X(CUtensorMapDataType, CU_TENSOR_MAP_DATA_TYPE_UINT16, 1)                                        \
  X(CUtensorMapInterleave, CU_TENSOR_MAP_INTERLEAVE_NONE, 0)                                       \
  X(CUtensorMapSwizzle, CU_TENSOR_MAP_SWIZZLE_128B, 3)                                             \
  X(CUtensorMapL2promotion, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, 2)                                 \
  X(CUtensorMapFloatOOBfill, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE, 0)                                 \
  X(unsigned, CU_EVENT_DISABLE_TIMING, 2)                                                          \
  X(unsigned, CU_MEMHOSTALLOC_DEVICEMAP, 2)                                                        \
  X(unsigned, CU_STREAM_NON_BLOCKING, 1)                                                           \
  X(unsigned, CU_STREAM_SET_CAPTURE_DEPENDENCIES, 1)

#define FUSELINE_DRIVER_FUNCTIONS(X)                                                               \
  X(cuInit, CUresult(unsigned))                                                                    \
  X(cuDriverGetVersion, CUresult(int*))                                                            \
  X(cuGetErrorName, CUresult(CUresult, const char**))                                              \
  X(cuGetErrorString, CUresult(CUresult, const char**))                                            \
  X(cuDeviceGetCount, CUresult(int*))                                                              \
  X(cuDeviceGet, CUresult(CUdevice*, int))                                                         \
  X(cuDeviceGetAttribute, CUresult(int*, CUdevice_attribute, CUdevice))                            \
  X(cuDevicePrimaryCtxRetain, CUresult(CUcontext*, CUdevice))                                      \
  X(cuCtxGetCurrent, CUresult(CUcontext*))                                                         \
  X(cuCtxSetCurrent, CUresult(CUcontext))                                                          \
  X(cuMemGetInfo_v2, CUresult(size_t*, size_t*))                                                   \
  X(cuMemAlloc_v2, CUresult(CUdeviceptr*, size_t))                                                 \
  X(cuMemFree_v2, CUresult(CUdeviceptr))                                                           \
  X(cuMemHostAlloc, CUresult(void**, size_t, unsigned))                                            \
  X(cuMemFreeHost, CUresult(void*))                                                                \
  X(cuMemcpyHtoDAsync_v2, CUresult(CUdeviceptr, const void*, size_t, CUstream))                    \
  X(cuMemcpyDtoHAsync_v2, CUresult(void*, CUdeviceptr, size_t, CUstream))                          \
  X(cuMemcpyDtoDAsync_v2, CUresult(CUdeviceptr, CUdeviceptr, size_t, CUstream))                    \
  X(cuMemsetD8Async, CUresult(CUdeviceptr, unsigned char, size_t, CUstream))                       \
  X(cuStreamCreate, CUresult(CUstream*, unsigned))                                                 \
  X(cuStreamQuery, CUresult(CUstream))                                                             \
  X(cuStreamSynchronize, CUresult(CUstream))                                                       \
  X(cuStreamWaitEvent, CUresult(CUstream, CUevent, unsigned))                                      \
  X(cuStreamBeginCapture_v2, CUresult(CUstream, CUstreamCaptureMode))                              \
  X(cuStreamEndCapture, CUresult(CUstream, CUgraph*))                                              \
  X(cuStreamIsCapturing, CUresult(CUstream, CUstreamCaptureStatus*))                               \
  X(cuStreamGetCaptureInfo_v3,                                                                     \
    CUresult(CUstream, CUstreamCaptureStatus*, uint64_t*, CUgraph*, const CUgraphNode**,           \
             const CUgraphEdgeData_st**, size_t*))                                                 \
  X(cuStreamUpdateCaptureDependencies_v2,                                                          \
    CUresult(CUstream, CUgraphNode*, const CUgraphEdgeData_st*, size_t, unsigned))                 \
  X(cuEventCreate, CUresult(CUevent*, unsigned))                                                   \
  X(cuEventDestroy_v2, CUresult(CUevent))                                                          \
  X(cuEventRecord, CUresult(CUevent, CUstream))                                                    \
  X(cuEventQuery, CUresult(CUevent))                                                               \
  X(cuEventSynchronize, CUresult(CUevent))                                                         \
  X(cuModuleLoadData, CUresult(CUmodule*, const void*))                                            \
  X(cuModuleUnload, CUresult(CUmodule))                                                            \
  X(cuModuleGetFunction, CUresult(CUfunction*, CUmodule, const char*))                             \
  X(cuFuncSetAttribute, CUresult(CUfunction, CUfunction_attribute, int))                           \
  X(cuTensorMapEncodeTiled,                                                                        \
    CUresult(CUtensorMap*, CUtensorMapDataType, uint32_t, void*, const uint64_t*, const uint64_t*, \
             const uint32_t*, const uint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,          \
             CUtensorMapL2promotion, CUtensorMapFloatOOBfill))                                     \
  X(cuLaunchKernelEx, CUresult(const CUlaunchConfig*, CUfunction, void**, void**))                 \
  X(cuGraphDestroy, CUresult(CUgraph))                                                             \
  X(cuGraphInstantiateWithFlags, CUresult(CUgraphExec*, CUgraph, unsigned long long))              \
  X(cuGraphExecDestroy, CUresult(CUgraphExec))                                                     \
  X(cuGraphExecKernelNodeSetParams_v2,                                                             \
    CUresult(CUgraphExec, CUgraphNode, const CUDA_KERNEL_NODE_PARAMS_v2*))                         \
  X(cuGraphLaunch, CUresult(CUgraphExec, CUstream))
// clang-format on

FUSELINE_DRIVER_ENUMS(FUSELINE_DECLARE_ENUM)
FUSELINE_DRIVER_CONSTANTS(FUSELINE_DECLARE_CONSTANT)

struct CUtensorMap {
  alignas(128) std::array<uint64_t, 16> opaque;
};

struct CUlaunchAttribute {
  CUlaunchAttributeID id;
  alignas(8) std::array<int, 16> value;  // a union, of which only a leading int is used
};

struct CUlaunchConfig {
  unsigned gridDimX, gridDimY, gridDimZ;
  unsigned blockDimX, blockDimY, blockDimZ;
  unsigned sharedMemBytes;
  CUstream hStream;
  CUlaunchAttribute* attrs;
  unsigned numAttrs;
};

struct CUDA_KERNEL_NODE_PARAMS_v2 {
  CUfunction func;
  unsigned gridDimX, gridDimY, gridDimZ;
  unsigned blockDimX, blockDimY, blockDimZ;
  unsigned sharedMemBytes;
  void** kernelParams;
  void** extra;
  CUkern_st* kern;
  CUcontext ctx;
};

[[noreturn]] void throw_status(CUresult status, const char* call);

struct Driver {
  Driver();

  Library library{{"libcuda.so.1"}, "Install NVIDIA's driver, or use device=\"cpu\"."};
  FUSELINE_DRIVER_FUNCTIONS(FUSELINE_DECLARE_FUNCTION)
};

const Driver& driver();

inline CUdeviceptr device_pointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

}  // namespace fuseline::cuda
