#include "core/hazards.h"

#include <algorithm>

namespace fuseline {
namespace {

struct UseCollector {
  void operator()(const KernelStep& step) {
    for (const Ref& ref : step.buffers) add(ref, ref.writes);
  }

  void operator()(const GemmStep& step) {
    add(step.a.ref, false);
    add(step.b.ref, false);
    add(step.out.ref, true);
    if (step.residual) add(step.residual->ref, false);
    if (step.bias) add(*step.bias, false);
  }

  void operator()(const ConvStep& step) {
    add(step.x, false);
    add(step.w, false);
    add(step.out, true);
    if (step.residual) add(*step.residual, false);
    if (step.bias) add(*step.bias, false);
  }

  void operator()(const HostStep& step) {
    for (const auto& input : step.inputs) add(input.ref, false);
    for (const auto& output : step.outputs) add(output.ref, true);
  }

  void operator()(const auto& /*nests*/) {}  // No executor sees one.

  void add(const Ref& ref, bool writes) {
    // Nothing writes to a weight. Kernels only ever store 1 in the flag, so any order will do.
    if (ref.space == Space::Weight || ref.space == Space::Flag) return;
    const int64_t begin = ref.offset(symbols);
    // `bytes` was checked against the extent only where the offset is a constant.
    const int64_t end = ref.offset.is_constant() ? begin + ref.bytes : ref.extent;
    const bool is_single = ref.space == Space::Arena || ref.space == Space::Workspace;
    uses.push_back({ref.space, is_single ? 0 : ref.index, begin, end, writes});
  }

  Symbols symbols;
  std::vector<Use> uses;
};

}  // namespace

std::vector<Use> uses_of(const Step& step, Symbols symbols) {
  UseCollector collector{symbols, {}};
  std::visit(collector, step.work);
  return std::move(collector.uses);
}

bool conflict(std::span<const Use> first, std::span<const Use> second) {
  return std::ranges::any_of(first, [&](const Use& a) {
    return std::ranges::any_of(second, [&](const Use& b) {
      return (a.writes || b.writes) && a.space == b.space && a.index == b.index &&
             std::max(a.begin, b.begin) < std::min(a.end, b.end);
    });
  });
}

}  // namespace fuseline
