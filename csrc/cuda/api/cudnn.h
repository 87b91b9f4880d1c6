// cuDNN's backend API, for convolutions.
#pragma once

#include <cstddef>
#include <cstdint>

#include "cuda/api/library.h"

struct cudnnContext;

namespace fuseline::cuda {

using cudnnHandle_t = cudnnContext*;

// clang-format off
#define FUSELINE_CUDNN_ENUMS(X)                                                                    \
  X(cudnnStatus_t) X(cudnnDataType_t) X(cudnnConvolutionMode_t) X(cudnnNanPropagation_t)           \
  X(cudnnPointwiseMode_t) X(cudnnBackendHeurMode_t) X(cudnnBackendNumericalNote_t)                 \
  X(cudnnBackendBehaviorNote_t) X(cudnnBackendDescriptorType_t) X(cudnnBackendAttributeType_t)     \
  X(cudnnBackendAttributeName_t)

#define FUSELINE_CUDNN_CONSTANTS(X)                                                                \
  X(cudnnDataType_t, CUDNN_DATA_FLOAT, 0)                                                          \
  X(cudnnDataType_t, CUDNN_DATA_HALF, 2)                                                           \
  X(cudnnDataType_t, CUDNN_DATA_BFLOAT16, 9)                                                       \
  X(cudnnConvolutionMode_t, CUDNN_CROSS_CORRELATION, 1)                                            \
  X(cudnnNanPropagation_t, CUDNN_PROPAGATE_NAN, 1)                                                 \
  X(cudnnPointwiseMode_t, CUDNN_POINTWISE_ADD, 0)                                                  \
  X(cudnnPointwiseMode_t, CUDNN_POINTWISE_RELU_FWD, 100)                                           \
  X(cudnnBackendHeurMode_t, CUDNN_HEUR_MODE_FALLBACK, 2)                                           \
  X(cudnnBackendHeurMode_t, CUDNN_HEUR_MODE_A, 3)                                                  \
  X(cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_TENSOR_CORE, 0)                              \
  X(cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS, 1)                      \
  X(cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION, 2)              \
  X(cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_FFT, 3)                                      \
  X(cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC, 4)                         \
  X(cudnnBackendNumericalNote_t, CUDNN_NUMERICAL_NOTE_WINOGRAD, 5)                                 \
  X(cudnnBackendBehaviorNote_t, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION, 0)                        \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_POINTWISE_DESCRIPTOR, 0)                           \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR, 1)                         \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 2)                              \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, 3)                           \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, 4)                          \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, 5)                      \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, 10)      \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR, 13)                \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR, 15)                     \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR, 16)                       \
  X(cudnnBackendDescriptorType_t, CUDNN_BACKEND_TENSOR_DESCRIPTOR, 17)                             \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_HANDLE, 0)                                             \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_DATA_TYPE, 1)                                          \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_BOOLEAN, 2)                                            \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_INT64, 3)                                              \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_FLOAT, 4)                                              \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_VOID_PTR, 6)                                           \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_CONVOLUTION_MODE, 7)                                   \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_HEUR_MODE, 8)                                          \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_NAN_PROPOGATION, 10)                                   \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_NUMERICAL_NOTE, 11)                                    \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_POINTWISE_MODE, 14)                                    \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_BACKEND_DESCRIPTOR, 15)                                \
  X(cudnnBackendAttributeType_t, CUDNN_TYPE_BEHAVIOR_NOTE, 19)                                     \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_POINTWISE_MODE, 0)                                     \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_POINTWISE_MATH_PREC, 1)                                \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, 2)                          \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_CONVOLUTION_COMP_TYPE, 100)                            \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_CONVOLUTION_CONV_MODE, 101)                            \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_CONVOLUTION_DILATIONS, 102)                            \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, 103)                       \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, 104)                        \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, 105)                         \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, 106)                         \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_ENGINEHEUR_MODE, 200)                                  \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, 201)                       \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_ENGINEHEUR_RESULTS, 202)                               \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_ENGINECFG_ENGINE, 300)                                 \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_EXECUTION_PLAN_HANDLE, 400)                            \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, 401)                     \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, 402)                    \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, 700)              \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, 701)               \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, 702)          \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, 703)                  \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, 704)                  \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, 705)                  \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, 750)                \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_POINTWISE_XDESC, 751)                        \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_POINTWISE_BDESC, 752)                        \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_POINTWISE_YDESC, 753)                        \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, 754)                       \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, 755)                       \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATIONGRAPH_HANDLE, 800)                            \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_OPERATIONGRAPH_OPS, 801)                               \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, 900)                            \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_TENSOR_DATA_TYPE, 901)                                 \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_TENSOR_DIMENSIONS, 902)                                \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_TENSOR_STRIDES, 903)                                   \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_TENSOR_UNIQUE_ID, 906)                                 \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_TENSOR_IS_VIRTUAL, 907)                                \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, 1000)                         \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, 1001)                      \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_VARIANT_PACK_WORKSPACE, 1003)                          \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, 1303)                           \
  X(cudnnBackendAttributeName_t, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, 1305)

#define FUSELINE_CUDNN_FUNCTIONS(X)                                                                \
  X(cudnnCreate, cudnnStatus_t(cudnnHandle_t*))                                                    \
  X(cudnnSetStream, cudnnStatus_t(cudnnHandle_t, CUstream))                                        \
  X(cudnnGetErrorString, const char*(cudnnStatus_t))                                               \
  X(cudnnGetLastErrorString, void(char*, size_t))                                                  \
  X(cudnnBackendCreateDescriptor, cudnnStatus_t(cudnnBackendDescriptorType_t, void**))             \
  X(cudnnBackendDestroyDescriptor, cudnnStatus_t(void*))                                           \
  X(cudnnBackendFinalize, cudnnStatus_t(void*))                                                    \
  X(cudnnBackendSetAttribute,                                                                      \
    cudnnStatus_t(void*, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, int64_t,        \
                  const void*))                                                                    \
  X(cudnnBackendGetAttribute,                                                                      \
    cudnnStatus_t(void*, cudnnBackendAttributeName_t, cudnnBackendAttributeType_t, int64_t,        \
                  int64_t*, void*))                                                                \
  X(cudnnBackendExecute, cudnnStatus_t(cudnnHandle_t, void*, void*))
// clang-format on

FUSELINE_CUDNN_ENUMS(FUSELINE_DECLARE_ENUM)
FUSELINE_CUDNN_CONSTANTS(FUSELINE_DECLARE_CONSTANT)

[[noreturn]] void throw_status(cudnnStatus_t status, const char* call);

struct Cudnn {
  Cudnn();

  Library library{{"libcudnn.so.9"},
                  "It comes with a CUDA build of PyTorch, or with Fuseline's cudnn extra: "
                  "pip install \".[cuda,cudnn]\""};
  FUSELINE_CUDNN_FUNCTIONS(FUSELINE_DECLARE_FUNCTION)
};

const Cudnn& cudnn();

}  // namespace fuseline::cuda
