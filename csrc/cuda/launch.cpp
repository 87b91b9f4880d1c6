#include "cuda/launch.h"

#include <utility>

#include "core/error.h"

namespace fuseline::cuda {
namespace {

unsigned grid_size(const KernelStep& step, size_t axis, Symbols symbols) {
  constexpr std::array<int64_t, 3> limits{0x7fffffff, 0xffff, 0xffff};
  const int64_t size = step.grid[axis](symbols);
  if (size > limits[axis]) {
    fail("the grid has ", size, " blocks on axis ", axis, ", where CUDA allows ", limits[axis]);
  }
  return size;
}

}  // namespace

std::vector<CUgraphNode> capture_ends(CUstream stream) {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData_st* edges = nullptr;
  size_t count = 0;
  driver().cuStreamGetCaptureInfo_v3(stream, &status, nullptr, nullptr, &nodes, &edges, &count);
  return {nodes, nodes + count};
}

KernelLaunch::KernelLaunch(CUfunction function, const KernelStep& step, const Call& call,
                           bool dependent)
    : step_(step), dependent_(dependent), tensor_maps_(step.tensor_maps.size()) {
  for (const Ref& buffer : step.buffers) {
    if (buffer.is_callers()) callers_slots_.push_back(arguments_.size());
    arguments_.push_back(device_pointer(call.address(buffer)));
  }
  arguments_.resize(arguments_.size() + step.scalars.size());
  count(call);
  for (uint64_t& argument : arguments_) argument_addresses_.push_back(&argument);
  encode_tensor_maps(call);
  for (CUtensorMap& map : tensor_maps_) argument_addresses_.push_back(&map);
  parameters_ = {.func = function,
                 .gridDimX = grid_size(step, 0, call.symbols),
                 .gridDimY = grid_size(step, 1, call.symbols),
                 .gridDimZ = grid_size(step, 2, call.symbols),
                 .blockDimX = static_cast<unsigned>(step.block[0]),
                 .blockDimY = static_cast<unsigned>(step.block[1]),
                 .blockDimZ = static_cast<unsigned>(step.block[2]),
                 .sharedMemBytes = static_cast<unsigned>(step.scratch),
                 .kernelParams = argument_addresses_.data()};
}

// The third axis steps by 16 bytes, so that a kernel can have a matrix start anywhere.
void KernelLaunch::encode_tensor_maps(const Call& call) {
  for (size_t n = 0; n < tensor_maps_.size(); ++n) {
    const TensorMap& map = step_.tensor_maps[n];
    const Ref& buffer = step_.buffers[map.buffer];
    const std::array<uint64_t, 3> sizes{static_cast<uint64_t>(map.columns),
                                        static_cast<uint64_t>(map.rows(call.symbols)),
                                        static_cast<uint64_t>(buffer.bytes / 16)};
    const std::array<uint64_t, 2> strides{static_cast<uint64_t>(map.stride(call.symbols)), 16};
    const std::array<uint32_t, 3> box{64, static_cast<uint32_t>(map.box_rows), 1}, steps{1, 1, 1};
    driver().cuTensorMapEncodeTiled(&tensor_maps_[n], CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
                                    call.address(buffer), sizes.data(), strides.data(), box.data(),
                                    steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                                    CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
}

void KernelLaunch::count(const Call& call) {
  size_t slot = step_.buffers.size();
  for (const Expr& scalar : step_.scalars) arguments_[slot++] = scalar(call.symbols);
}

bool KernelLaunch::bind(const Call& call) {
  bool moved = false;
  for (const size_t slot : callers_slots_) {
    const uint64_t address = device_pointer(call.address(step_.buffers[slot]));
    moved |= std::exchange(arguments_[slot], address) != address;
  }
  if (moved) encode_tensor_maps(call);
  return moved;
}

void KernelLaunch::enqueue(CUstream stream, bool early) {
  const bool dependent = dependent_ && early;
  CUlaunchAttribute attribute{CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, {1}};
  const CUlaunchConfig config{.gridDimX = parameters_.gridDimX,
                              .gridDimY = parameters_.gridDimY,
                              .gridDimZ = parameters_.gridDimZ,
                              .blockDimX = parameters_.blockDimX,
                              .blockDimY = parameters_.blockDimY,
                              .blockDimZ = parameters_.blockDimZ,
                              .sharedMemBytes = parameters_.sharedMemBytes,
                              .hStream = stream,
                              .attrs = dependent ? &attribute : nullptr,
                              .numAttrs = dependent ? 1U : 0U};
  driver().cuLaunchKernelEx(&config, parameters_.func, parameters_.kernelParams, nullptr);
}

void KernelLaunch::capture(CUstream stream, bool early) {
  enqueue(stream, early);
  const std::vector<CUgraphNode> nodes = capture_ends(stream);
  if (nodes.size() != 1) {
    fail("capturing a kernel left ", nodes.size(), " nodes at the graph's end, not one");
  }
  node_ = nodes[0];
}

void KernelLaunch::patch(CUgraphExec graph) const {
  driver().cuGraphExecKernelNodeSetParams_v2(graph, node_, &parameters_);
}

}  // namespace fuseline::cuda
