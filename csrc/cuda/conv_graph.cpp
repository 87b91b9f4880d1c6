#include "cuda/conv_graph.h"

#include "core/error.h"

namespace fuseline::cuda {
namespace {

using backend::Descriptor;

cudnnDataType_t data_type(DType dtype) {
  if (dtype == DType::Float16) return CUDNN_DATA_HALF;
  if (dtype == DType::BFloat16) return CUDNN_DATA_BFLOAT16;
  if (dtype == DType::Float32) return CUDNN_DATA_FLOAT;
  fail("a conv step is float16, bfloat16 or float32, not ", name_of(dtype));
}

// A virtual tensor is an intermediate that stays in registers, as float32.
Descriptor tensor(const ConvProblem& problem, int64_t id, const std::array<int64_t, 4>& shape,
                  bool is_virtual = false) {
  // cuDNN lists axes as NCHW whatever their order in memory.
  const auto [n, h, w, c] = shape;
  return Descriptor(CUDNN_BACKEND_TENSOR_DESCRIPTOR)
      .set(CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE,
           is_virtual ? CUDNN_DATA_FLOAT : data_type(problem.dtype))
      .set(CUDNN_ATTR_TENSOR_DIMENSIONS, std::array{n, c, h, w})
      .set(CUDNN_ATTR_TENSOR_STRIDES, std::array{h * w * c, int64_t{1}, w * c, c})
      .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, id)
      .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, problem.alignment)
      .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, CUDNN_TYPE_BOOLEAN, is_virtual)
      .finalize();
}

Descriptor convolve(const ConvProblem& problem, const Descriptor& x, const Descriptor& w,
                    const Descriptor& y) {
  const Descriptor convolution =
      Descriptor(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)
          .set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT)
          .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE,
               CUDNN_CROSS_CORRELATION)
          .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, int64_t{2})
          .set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, problem.padding)
          .set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, problem.padding)
          .set(CUDNN_ATTR_CONVOLUTION_DILATIONS, problem.dilation)
          .set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, problem.stride)
          .finalize();
  return Descriptor(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, x)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, w)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, y)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, convolution)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, CUDNN_TYPE_FLOAT, 1.0F)
      .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, CUDNN_TYPE_FLOAT, 0.0F)
      .finalize();
}

// Not yet finalized, so that a second operand can be added.
Descriptor pointwise(cudnnPointwiseMode_t mode, const Descriptor& x, const Descriptor& y) {
  Descriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
  function.set(CUDNN_ATTR_POINTWISE_MODE, CUDNN_TYPE_POINTWISE_MODE, mode)
      .set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_TYPE_DATA_TYPE, CUDNN_DATA_FLOAT);
  if (mode == CUDNN_POINTWISE_RELU_FWD) {
    function.set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_TYPE_NAN_PROPOGATION,
                 CUDNN_PROPAGATE_NAN);
  }
  return Descriptor(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, function.finalize())
      .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, x)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, y)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA1, CUDNN_TYPE_FLOAT, 1.0F);
}

// y = x + scale * b
Descriptor add(const Descriptor& x, float scale, const Descriptor& b, const Descriptor& y) {
  return pointwise(CUDNN_POINTWISE_ADD, x, y)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, b)
      .set(CUDNN_ATTR_OPERATION_POINTWISE_ALPHA2, CUDNN_TYPE_FLOAT, scale)
      .finalize();
}

std::vector<Descriptor> operations(const ConvProblem& problem, bool fused) {
  const auto [x_id, w_id, out_id, residual_id, bias_id] = conv_tensor_ids;
  const Descriptor x = tensor(problem, x_id, problem.x);
  const Descriptor w = tensor(problem, w_id, problem.w);
  const Descriptor out = tensor(problem, out_id, problem.out);
  if (!fused) return {convolve(problem, x, w, out)};

  const Descriptor residual = tensor(problem, residual_id, problem.out);
  const Descriptor bias = tensor(problem, bias_id, {1, 1, 1, problem.out[3]});
  const Descriptor sums = tensor(problem, 'C', problem.out, true);
  const Descriptor added = tensor(problem, 'A', problem.out, true);
  const Descriptor biased = problem.relu ? tensor(problem, 'B', problem.out, true) : out;
  std::vector chain{convolve(problem, x, w, sums),
                    add(sums, problem.residual ? 1 : 0, residual, added),
                    add(added, 1, bias, biased)};
  if (problem.relu) chain.push_back(pointwise(CUDNN_POINTWISE_RELU_FWD, biased, out).finalize());
  return chain;
}

}  // namespace

std::string ConvProblem::describe() const {
  const auto sizes = [](const std::array<int64_t, 4>& shape) {
    return concat("[", shape[0], ", ", shape[1], ", ", shape[2], ", ", shape[3], "]");
  };
  return concat(name_of(dtype), " conv ", sizes(x), " * ", sizes(w), " -> ", sizes(out),
                bias ? " + bias" : "", residual ? " + residual" : "", relu ? " + relu" : "");
}

Descriptor conv_graph(cudnnHandle_t handle, const ConvProblem& problem, bool fused) {
  return Descriptor(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
      .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations(problem, fused))
      .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, handle)
      .finalize();
}

std::vector<Descriptor> ranked_engines(const Descriptor& graph, cudnnBackendHeurMode_t heuristic) {
  const Descriptor ranking = Descriptor(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR)
                                 .set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph)
                                 .set(CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, heuristic)
                                 .finalize();
  const int64_t count = ranking.count(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_TYPE_BACKEND_DESCRIPTOR);
  return ranking.descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                             count);
}

bool qualifies(const Descriptor& configuration, DType dtype, bool may_compile) {
  constexpr int64_t max_notes = 32;
  const Descriptor engine =
      configuration.descriptors(CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
          .at(0);
  const auto numerics = engine.values<cudnnBackendNumericalNote_t>(
      CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE, max_notes);
  const auto behavior = engine.values<cudnnBackendBehaviorNote_t>(
      CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE, max_notes);
  const auto inexact = [&](cudnnBackendNumericalNote_t note) {
    return note == CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC ||
           note == CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS ||
           note == CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION ||
           note == CUDNN_NUMERICAL_NOTE_FFT || note == CUDNN_NUMERICAL_NOTE_WINOGRAD ||
           (note == CUDNN_NUMERICAL_NOTE_TENSOR_CORE && dtype == DType::Float32);  // TF32
  };
  return std::ranges::none_of(numerics, inexact) &&
         (may_compile ||
          std::ranges::count(behavior, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0);
}

}  // namespace fuseline::cuda
