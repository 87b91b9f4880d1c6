#include "cuda_api.h"

// Ours come first, because NVIDIA's headers define some of the same names as macros.
#include "cuda/api/cublas.h"
#include "cuda/api/cudnn.h"

#if __has_include(<cublasLt.h>) && __has_include(<cudnn.h>)
#include <cublasLt.h>
#include <cudnn.h>

// clang-format off
FUSELINE_CUBLAS_ENUMS(SAME_TYPE)
FUSELINE_CUBLAS_CONSTANTS(SAME_CONSTANT)
CORRESPONDS(cublasLtMatmulDescOpaque_t)
CORRESPONDS(cublasLtMatmulPreferenceOpaque_t)
CORRESPONDS(cublasLtMatrixLayoutOpaque_t)
SAME_TYPE(cublasLtMatmulAlgo_t)
SAME_FIELD(cublasLtMatmulAlgo_t, data)
SAME_TYPE(cublasLtMatmulHeuristicResult_t)
SAME_FIELD(cublasLtMatmulHeuristicResult_t, algo)
SAME_FIELD(cublasLtMatmulHeuristicResult_t, workspaceSize)
SAME_FIELD(cublasLtMatmulHeuristicResult_t, state)
SAME_FIELD(cublasLtMatmulHeuristicResult_t, wavesCount)
SAME_FIELD(cublasLtMatmulHeuristicResult_t, reserved)
FUSELINE_CUBLAS_FUNCTIONS(SAME_FUNCTION)

FUSELINE_CUDNN_ENUMS(SAME_TYPE)
FUSELINE_CUDNN_CONSTANTS(SAME_CONSTANT)
static_assert(CUDNN_STATUS_SUCCESS == 0);
FUSELINE_CUDNN_FUNCTIONS(SAME_FUNCTION)
// clang-format on

int main() { return 0; }
#else
int main() { return skip("cublasLt.h or cudnn.h"); }
#endif
