#include "cuda/recording.h"

#include <algorithm>

#include "core/extents.h"
#include "cuda/edges.h"
#include "cuda/explain.h"

namespace fuseline::cuda {
namespace {

// Makes the next work on a capturing stream follow just these nodes.
void continue_from(CUstream stream, const std::vector<CUgraphNode>& nodes) {
  // A library step with nothing to do ends in its predecessors' nodes, which may then come twice.
  std::vector<CUgraphNode> distinct;
  for (CUgraphNode node : nodes) {
    if (std::ranges::count(distinct, node) == 0) distinct.push_back(node);
  }
  if (distinct == capture_ends(stream)) return;
  driver().cuStreamUpdateCaptureDependencies_v2(stream, distinct.data(), nullptr, distinct.size(),
                                                CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

}  // namespace

Recording::Recording(const Kernels& kernels, Workspace& workspace, const Call& call, int64_t turns)
    : gpu_(kernels.gpu),
      first_(call.steps.data()),
      turns_(turns),
      sizes_(call.sizes().begin(), call.sizes().end()),
      segments_(1) {
  check_extents(call.steps, sizes_);
  const auto lock = gpu_.lock();
  std::vector<int64_t> symbols(call.symbols.begin(), call.symbols.end());
  Call counted = call;
  counted.symbols = symbols;
  for (int64_t turn = 0; turn < std::max<int64_t>(turns, 1); ++turn) {
    if (turns > 0) symbols[sizes_.size()] = turn;
    for (const Step& step : call.steps) {
      if (step.runs(sizes_)) add(step, kernels, workspace, counted);
    }
  }
  for (Segment& segment : segments_) {
    // A lone kernel is quicker to launch than to patch into a graph, and so is one that counts.
    const bool lone_kernel = segment.work.size() == 1 && segment.work.front().kernel;
    const bool counts = turns == 0 && std::ranges::any_of(segment.work, [](const Work& work) {
                          return work.kernel && work.kernel->counts();
                        });
    if (kernels.graphs && !segment.work.empty() && !lone_kernel && !counts) capture(segment);
  }
}

void Recording::add(const Step& step, const Kernels& kernels, Workspace& workspace,
                    const Call& call) {
  if (const auto* host = std::get_if<HostStep>(&step.work)) {
    segments_.back().host = host;
    segments_.emplace_back();
    return;
  }
  Work& work = segments_.back().work.emplace_back(Work{.step = &step});
  explaining(step, [&] {
    if (const auto* kernel = std::get_if<KernelStep>(&step.work)) {
      work.kernel = std::make_unique<KernelLaunch>(kernels.functions[kernel->kernel], *kernel, call,
                                                   kernel->dependent && kernels.dependent_launch);
    } else if (const auto* gemm = std::get_if<GemmStep>(&step.work)) {
      work.library = plan_gemm(gpu_, workspace, *gemm, call);
    } else {
      work.library = plan_conv(gpu_, workspace, std::get<ConvStep>(step.work), call);
    }
  });
}

bool Recording::serves(const Call& call, int64_t turns) const {
  return has_steps_of(call) && turns == turns_ && std::ranges::equal(call.sizes(), sizes_);
}

void Recording::replay(const Call& call, CUstream stream) {
  for (Segment& segment : segments_) {
    launch(segment, call, stream);
    if (segment.host) call.host(*segment.host, call);
  }
}

void Recording::Work::capture(CUstream stream, bool early) const {
  explaining(*step, [&] { kernel ? kernel->capture(stream, early) : library(stream); });
}

void Recording::capture(Segment& segment) {
  const bool forks = std::ranges::any_of(segment.work, [&](const Work& work) {
    return work.step->branch != segment.work.front().step->branch;
  });
  segment.graph = gpu_.capture([&](CUstream stream) {
    if (forks) return capture_branches(segment, stream);
    for (const Work& work : segment.work) work.capture(stream, true);
  });
  for (const Work& work : segment.work) {
    if (work.kernel && work.kernel->touches_callers()) segment.patched.push_back(work.kernel.get());
  }
  CUgraphExec executable = nullptr;
  driver().cuGraphInstantiateWithFlags(&executable, segment.graph.get(), 0);
  segment.executable = gpu_.own(executable, driver().cuGraphExecDestroy);
}

void Recording::capture_branches(const Segment& segment, CUstream stream) const {
  std::vector<const Step*> steps;
  steps.reserve(segment.work.size());
  for (const Work& work : segment.work) steps.push_back(work.step);
  const std::vector<Edges> edges = find_edges(steps, sizes_);
  std::vector<std::vector<CUgraphNode>> ends(steps.size());
  std::vector<bool> followed(steps.size());
  for (size_t n = 0; n < steps.size(); ++n) {
    std::vector<CUgraphNode> nodes;
    for (const size_t earlier : edges[n].after) {
      nodes.insert(nodes.end(), ends[earlier].begin(), ends[earlier].end());
      followed[earlier] = true;
    }
    continue_from(stream, nodes);
    // A library may end in no node, or in several of any kind.
    segment.work[n].capture(stream, edges[n].early && nodes.size() == edges[n].after.size());
    ends[n] = capture_ends(stream);
  }
  std::vector<CUgraphNode> last;
  for (size_t n = 0; n < steps.size(); ++n) {
    if (!followed[n]) last.insert(last.end(), ends[n].begin(), ends[n].end());
  }
  continue_from(stream, last);
}

void Recording::launch(Segment& segment, const Call& call, CUstream stream) {
  const Gpu::Current current(gpu_);
  if (segment.executable) {
    for (KernelLaunch* kernel : segment.patched) {
      if (kernel->bind(call)) kernel->patch(segment.executable.get());
    }
    driver().cuGraphLaunch(segment.executable.get(), stream);
    return;
  }
  for (Work& work : segment.work) {
    explaining(*work.step, [&] {
      if (work.kernel) {
        work.kernel->bind(call);
        if (turns_ == 0 && work.kernel->counts()) work.kernel->count(call);
        work.kernel->enqueue(stream);
      } else {
        const auto lock = gpu_.lock();
        work.library(stream);
      }
    });
  }
}

}  // namespace fuseline::cuda
