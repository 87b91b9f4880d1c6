#pragma once

#include <vector>

#include "cuda/launch.h"
#include "cuda/library_steps.h"

namespace fuseline::cuda {

// The loaded kernels of a plan, and how to launch them.
struct Kernels {
  Gpu& gpu;
  bool graphs;
  bool dependent_launch;
  std::vector<CUfunction> functions;
};

// A stretch of steps of one session at one set of sizes: a CUDA graph, or several with host steps
// between them.
class Recording {
 public:
  // With `turns` above 0, the steps are a loop's body, which is unrolled. The context must be
  // current.
  Recording(const Kernels& kernels, Workspace& workspace, const Call& call, int64_t turns);

  bool has_steps_of(const Call& call) const { return call.steps.data() == first_; }
  bool serves(const Call& call, int64_t turns) const;
  void replay(const Call& call, CUstream stream);

 private:
  struct Work {
    const Step* step;
    std::unique_ptr<KernelLaunch> kernel;
    Enqueue library;  // Where there is no kernel.

    void capture(CUstream stream, bool early) const;
  };

  // The work up to a host step, or up to the end.
  struct Segment {
    std::vector<Work> work;
    const HostStep* host = nullptr;
    std::shared_ptr<CUgraph_st> graph;  // Patching names the nodes of this original.
    std::shared_ptr<CUgraphExec_st> executable;
    std::vector<KernelLaunch*> patched;
  };

  void add(const Step& step, const Kernels& kernels, Workspace& workspace, const Call& call);
  void capture(Segment& segment);
  void capture_branches(const Segment& segment, CUstream stream) const;
  void launch(Segment& segment, const Call& call, CUstream stream);

  Gpu& gpu_;
  const Step* first_;
  int64_t turns_;
  std::vector<int64_t> sizes_;
  std::vector<Segment> segments_;
};

}  // namespace fuseline::cuda
