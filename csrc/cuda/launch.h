#pragma once

#include <vector>

#include "cuda/gpu.h"

namespace fuseline::cuda {

// The nodes that the next work on a capturing stream would follow: at first, those just added.
std::vector<CUgraphNode> capture_ends(CUstream stream);

// A kernel step with its sizes worked out. Only the caller's addresses and counters still change.
class KernelLaunch {
 public:
  KernelLaunch(CUfunction function, const KernelStep& step, const Call& call, bool dependent);
  KernelLaunch(const KernelLaunch&) = delete;
  KernelLaunch& operator=(const KernelLaunch&) = delete;

  bool touches_callers() const { return !callers_slots_.empty(); }
  bool counts() const { return step_.counts; }

  // Takes the scalars anew.
  void count(const Call& call);
  // Takes the addresses of this call's inputs and outputs, and says whether any has moved.
  bool bind(const Call& call);

  // Without `early`, even a dependent kernel starts only when its predecessors are over.
  void enqueue(CUstream stream, bool early = true);

  // Enqueues on a stream that is being captured, and remembers the node for `patch`.
  void capture(CUstream stream, bool early);

  // Gives the node the bound addresses. Launches that are already queued keep theirs.
  void patch(CUgraphExec graph) const;

 private:
  void encode_tensor_maps(const Call& call);

  const KernelStep& step_;
  bool dependent_;
  std::vector<uint64_t> arguments_;
  std::vector<CUtensorMap> tensor_maps_;
  std::vector<void*> argument_addresses_;
  std::vector<size_t> callers_slots_;
  CUDA_KERNEL_NODE_PARAMS_v2 parameters_{};
  CUgraphNode node_ = nullptr;
};

}  // namespace fuseline::cuda
