// Convolutions on cuDNN: one fused kernel if it has one, else a plain convolution and our epilogue.

#include <optional>

#include "cuda/builtins.h"
#include "cuda/conv_graph.h"
#include "cuda/explain.h"
#include "cuda/library_steps.h"

namespace fuseline::cuda {
namespace {

using backend::Descriptor;

constexpr size_t max_cached_plans = 1024;
constexpr int64_t max_workspace = int64_t{1} << 30;
constexpr uint32_t max_alignment = 16;  // No engine asks for more.

struct ConvPlan {
  Descriptor execution;
  int64_t workspace_bytes;
  bool fused;
};

struct Planner {
  explicit Planner(const Gpu& /*gpu*/) { cudnn().cudnnCreate(&handle); }

  cudnnHandle_t handle = nullptr;
  std::map<ConvProblem, ConvPlan> plans;
};

struct Route {
  bool fused;
  cudnnBackendHeurMode_t heuristic;
  bool may_compile;
};

// Best first. A fused engine from the fallback list is slower than a good plain one and an
// epilogue.
constexpr std::array<Route, 4> routes{{{true, CUDNN_HEUR_MODE_A, false},
                                       {false, CUDNN_HEUR_MODE_A, false},
                                       {false, CUDNN_HEUR_MODE_A, true},
                                       {false, CUDNN_HEUR_MODE_FALLBACK, true}}};

std::array<int64_t, 4> sizes(const std::array<Expr, 4>& shape, Symbols symbols) {
  return {shape[0](symbols), shape[1](symbols), shape[2](symbols), shape[3](symbols)};
}

// A conv step with its sizes and addresses worked out.
class Conv {
 public:
  Conv(const Gpu& gpu, Workspace& workspace, const ConvStep& step, const Call& call)
      : gpu_(gpu),
        workspace_(workspace),
        planner_(shared<Planner>(gpu)),
        x_(call.address(step.x)),
        w_(call.address(step.w)),
        out_(call.address(step.out)),
        bias_(step.bias ? call.address(*step.bias) : nullptr),
        residual_(step.residual ? call.address(*step.residual) : nullptr),
        problem_{.dtype = step.dtype,
                 .x = sizes(step.x_shape, call.symbols),
                 .w = sizes(step.w_shape, call.symbols),
                 .out = sizes(step.out_shape, call.symbols),
                 .stride = step.stride,
                 .padding = step.padding,
                 .dilation = step.dilation,
                 .bias = step.bias.has_value(),
                 .residual = step.residual.has_value(),
                 .relu = step.activation == Activation::Relu,
                 .alignment = alignment_of({x_, w_, out_, bias_, residual_}, max_alignment)} {}

  Enqueue plan() {
    if (pixels() * channels() == 0) return [](CUstream) {};
    auto found = planner_.plans.find(problem_);
    if (found == planner_.plans.end()) {
      if (planner_.plans.size() == max_cached_plans) planner_.plans.clear();
      found = planner_.plans.emplace(problem_, choose()).first;
    }
    const ConvPlan& plan = found->second;
    if (plan.fused || !has_epilogue()) return execute(plan, out_);
    warn_unfused("cuDNN", problem_.describe());
    return execute_then_finish(plan);
  }

 private:
  int64_t pixels() const { return problem_.out[0] * problem_.out[1] * problem_.out[2]; }
  int64_t channels() const { return problem_.out[3]; }
  bool has_epilogue() const { return problem_.bias || problem_.residual || problem_.relu; }

  ConvPlan choose() {
    std::string refusal = "none that it offers is deterministic and sums in float32";
    for (const Route& route : routes) {
      if (route.fused && !has_epilogue()) continue;
      std::vector<Descriptor> engines;
      succeeds(refusal, [&] {
        engines =
            ranked_engines(conv_graph(planner_.handle, problem_, route.fused), route.heuristic);
      });
      for (const Descriptor& engine : engines) {
        std::optional<ConvPlan> plan;
        succeeds(refusal, [&] {
          if (qualifies(engine, problem_.dtype, route.may_compile))
            plan = prepare(engine, route.fused);
        });
        if (!plan || plan->workspace_bytes > max_workspace) continue;
        // An engine may still refuse when it is launched. A capture asks it, and runs nothing.
        const Enqueue enqueue = execute(*plan, out_);
        if (succeeds(refusal, [&] { gpu_.capture(enqueue); })) return *plan;
      }
    }
    fail("cuDNN has no engine for ", problem_.describe(), ": ", refusal);
  }

  ConvPlan prepare(const Descriptor& engine, bool fused) const {
    const Descriptor execution =
        Descriptor(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR)
            .set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine)
            .set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, planner_.handle)
            .finalize();
    const auto bytes =
        execution.values<int64_t>(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1);
    return {execution, bytes.at(0), fused};
  }

  // The bias of a fused convolution that has none.
  Memory zeros() const {
    const size_t bytes = channels() * size_of(problem_.dtype);
    Memory memory = gpu_.allocate(bytes);
    driver().cuMemsetD8Async(device_pointer(memory.get()), 0, bytes, nullptr);
    driver().cuStreamSynchronize(nullptr);
    return memory;
  }

  Enqueue execute(const ConvPlan& plan, std::byte* out) const {
    const Memory scratch = workspace_.reserve(plan.workspace_bytes);
    const Memory no_bias = plan.fused && !bias_ ? zeros() : nullptr;
    const std::array data{x_, w_, out, residual_ ? residual_ : out, bias_ ? bias_ : no_bias.get()};
    return [handle = planner_.handle, plan, data, scratch, no_bias](CUstream stream) {
      const int64_t count = plan.fused ? 5 : 3;
      Descriptor arguments(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
      arguments.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, count, data.data())
          .set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, count, conv_tensor_ids.data())
          .set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, scratch.get())
          .finalize();
      cudnn().cudnnSetStream(handle, stream);
      cudnn().cudnnBackendExecute(handle, plan.execution.handle(), arguments.handle());
    };
  }

  Enqueue execute_then_finish(const ConvPlan& plan) const {
    // The sums wait in the output, unless that holds the residual. Then they follow the engine's
    // own part of the workspace.
    std::byte* sums = out_;
    if (residual_ == out_) {
      const int64_t offset = (plan.workspace_bytes + 255) / 256 * 256;
      sums = workspace_.reserve(offset + pixels() * channels() * size_of(problem_.dtype)).get() +
             offset;
    }
    const Epilogue epilogue{.out = {out_, channels()},
                            .sums = {sums, channels()},
                            .bias = {bias_},
                            .residual = {residual_, channels()},
                            .batch = 1,
                            .rows = pixels(),
                            .columns = channels(),
                            .dtype = problem_.dtype,
                            .activation = problem_.relu ? Activation::Relu : Activation::None};
    return
        [convolve = execute(plan, sums), finish = plan_epilogue(gpu_, epilogue)](CUstream stream) {
          convolve(stream);
          finish(stream);
        };
  }

  const Gpu& gpu_;
  Workspace& workspace_;
  Planner& planner_;
  std::byte *x_, *w_, *out_, *bias_, *residual_;
  ConvProblem problem_;
};

}  // namespace

Enqueue plan_conv(const Gpu& gpu, Workspace& workspace, const ConvStep& step, const Call& call) {
  return Conv(gpu, workspace, step, call).plan();
}

}  // namespace fuseline::cuda
