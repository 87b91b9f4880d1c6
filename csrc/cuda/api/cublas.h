// cuBLASLt, for matrix products.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "cuda/api/library.h"

struct cublasLtContext;

namespace fuseline::cuda {

struct cublasLtMatmulDescOpaque_t;
struct cublasLtMatmulPreferenceOpaque_t;
struct cublasLtMatrixLayoutOpaque_t;

using cublasLtHandle_t = cublasLtContext*;
using cublasLtMatmulDesc_t = cublasLtMatmulDescOpaque_t*;
using cublasLtMatmulPreference_t = cublasLtMatmulPreferenceOpaque_t*;
using cublasLtMatrixLayout_t = cublasLtMatrixLayoutOpaque_t*;

// clang-format off
#define FUSELINE_CUBLAS_ENUMS(X)                                                                   \
  X(cublasStatus_t) X(cudaDataType_t) X(cublasComputeType_t) X(cublasOperation_t)                  \
  X(cublasLtMatrixLayoutAttribute_t) X(cublasLtMatmulDescAttributes_t)                             \
  X(cublasLtMatmulPreferenceAttributes_t)

#define FUSELINE_CUBLAS_CONSTANTS(X)                                                               \
  X(cublasStatus_t, CUBLAS_STATUS_SUCCESS, 0)                                                      \
  X(cudaDataType_t, CUDA_R_32F, 0)                                                                 \
  X(cudaDataType_t, CUDA_R_16F, 2)                                                                 \
  X(cudaDataType_t, CUDA_R_16BF, 14)                                                               \
  X(cublasComputeType_t, CUBLAS_COMPUTE_32F, 68)                                                   \
  X(cublasOperation_t, CUBLAS_OP_N, 0)                                                             \
  X(cublasOperation_t, CUBLAS_OP_T, 1)                                                             \
  X(cublasLtMatrixLayoutAttribute_t, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 5)                        \
  X(cublasLtMatrixLayoutAttribute_t, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 6)               \
  X(cublasLtMatmulDescAttributes_t, CUBLASLT_MATMUL_DESC_TRANSA, 3)                                \
  X(cublasLtMatmulDescAttributes_t, CUBLASLT_MATMUL_DESC_TRANSB, 4)                                \
  X(cublasLtMatmulDescAttributes_t, CUBLASLT_MATMUL_DESC_EPILOGUE, 7)                              \
  X(cublasLtMatmulDescAttributes_t, CUBLASLT_MATMUL_DESC_BIAS_POINTER, 8)                          \
  X(cublasLtMatmulPreferenceAttributes_t, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 1)             \
  X(cublasLtMatmulPreferenceAttributes_t, CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, 3)           \
  X(cublasLtMatmulPreferenceAttributes_t, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, 5)           \
  X(cublasLtMatmulPreferenceAttributes_t, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, 6)           \
  X(cublasLtMatmulPreferenceAttributes_t, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, 7)           \
  X(cublasLtMatmulPreferenceAttributes_t, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, 8)           \
  X(uint32_t, CUBLASLT_EPILOGUE_DEFAULT, 1)                                                        \
  X(uint32_t, CUBLASLT_EPILOGUE_RELU, 2)                                                           \
  X(uint32_t, CUBLASLT_EPILOGUE_BIAS, 4)                                                           \
  X(uint32_t, CUBLASLT_EPILOGUE_RELU_BIAS, 6)                                                      \
  X(uint32_t, CUBLASLT_EPILOGUE_GELU, 32)                                                          \
  X(uint32_t, CUBLASLT_EPILOGUE_GELU_BIAS, 36)                                                     \
  X(uint32_t, CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE, 2)

#define FUSELINE_CUBLAS_FUNCTIONS(X)                                                               \
  X(cublasLtCreate, cublasStatus_t(cublasLtHandle_t*))                                             \
  X(cublasLtGetStatusName, const char*(cublasStatus_t))                                            \
  X(cublasLtGetStatusString, const char*(cublasStatus_t))                                          \
  X(cublasLtMatrixLayoutCreate,                                                                    \
    cublasStatus_t(cublasLtMatrixLayout_t*, cudaDataType_t, uint64_t, uint64_t, int64_t))          \
  X(cublasLtMatrixLayoutDestroy, cublasStatus_t(cublasLtMatrixLayout_t))                           \
  X(cublasLtMatrixLayoutSetAttribute,                                                              \
    cublasStatus_t(cublasLtMatrixLayout_t, cublasLtMatrixLayoutAttribute_t, const void*, size_t))  \
  X(cublasLtMatmulDescCreate,                                                                      \
    cublasStatus_t(cublasLtMatmulDesc_t*, cublasComputeType_t, cudaDataType_t))                    \
  X(cublasLtMatmulDescDestroy, cublasStatus_t(cublasLtMatmulDesc_t))                               \
  X(cublasLtMatmulDescSetAttribute,                                                                \
    cublasStatus_t(cublasLtMatmulDesc_t, cublasLtMatmulDescAttributes_t, const void*, size_t))     \
  X(cublasLtMatmulPreferenceCreate, cublasStatus_t(cublasLtMatmulPreference_t*))                   \
  X(cublasLtMatmulPreferenceDestroy, cublasStatus_t(cublasLtMatmulPreference_t))                   \
  X(cublasLtMatmulPreferenceSetAttribute,                                                          \
    cublasStatus_t(cublasLtMatmulPreference_t, cublasLtMatmulPreferenceAttributes_t, const void*,  \
                   size_t))                                                                        \
  X(cublasLtMatmulAlgoGetHeuristic,                                                                \
    cublasStatus_t(cublasLtHandle_t, cublasLtMatmulDesc_t, cublasLtMatrixLayout_t,                 \
                   cublasLtMatrixLayout_t, cublasLtMatrixLayout_t, cublasLtMatrixLayout_t,         \
                   cublasLtMatmulPreference_t, int, cublasLtMatmulHeuristicResult_t*, int*))       \
  X(cublasLtMatmul,                                                                                \
    cublasStatus_t(cublasLtHandle_t, cublasLtMatmulDesc_t, const void*, const void*,               \
                   cublasLtMatrixLayout_t, const void*, cublasLtMatrixLayout_t, const void*,       \
                   const void*, cublasLtMatrixLayout_t, void*, cublasLtMatrixLayout_t,             \
                   const cublasLtMatmulAlgo_t*, void*, size_t, CUstream))
// clang-format on

FUSELINE_CUBLAS_ENUMS(FUSELINE_DECLARE_ENUM)
FUSELINE_CUBLAS_CONSTANTS(FUSELINE_DECLARE_CONSTANT)

struct cublasLtMatmulAlgo_t {
  std::array<uint64_t, 8> data;
};

struct cublasLtMatmulHeuristicResult_t {
  cublasLtMatmulAlgo_t algo;
  size_t workspaceSize;
  cublasStatus_t state;
  float wavesCount;
  std::array<int, 4> reserved;
};

[[noreturn]] void throw_status(cublasStatus_t status, const char* call);

struct Cublas {
  Library library{versions_of("libcublasLt"), install_libraries};
  FUSELINE_CUBLAS_FUNCTIONS(FUSELINE_DECLARE_FUNCTION)
};

const Cublas& cublas();

}  // namespace fuseline::cuda
