#include "core/plan.h"

#include <algorithm>

#include "core/device.h"
#include "core/error.h"

namespace fuseline {

bool Step::nests() const {
  return std::holds_alternative<IfStep>(work) || std::holds_alternative<WhileStep>(work) ||
         std::holds_alternative<RepeatStep>(work);
}

bool Step::runs(Symbols symbols) const {
  if (guard(symbols) <= 0) return false;
  const auto* kernel = std::get_if<KernelStep>(&work);
  return !kernel ||
         std::ranges::all_of(kernel->grid, [&](const Expr& size) { return size(symbols) > 0; });
}

std::string Step::describe() const {
  return concat("'", label, "'", module.empty() ? "" : " in ", module, source.empty() ? "" : " at ",
                source);
}

void Device::refuse_if_inherited() const {
  if (!inherited()) return;
  fail(info().name, " cannot be used here, because it was opened before the process forked.\n",
       "Start workers with spawn, or fork before the first use of the GPU.");
}

std::byte* Call::address(const Ref& ref) const {
  const int64_t offset = ref.offset(symbols);
  if (offset < 0 || offset > ref.extent) {
    fail<BadFile>("The program is damaged: offset ", offset, " is outside a buffer of ", ref.extent,
                  " bytes.");
  }
  switch (ref.space) {
    case Space::Arena:
      return storage.arena + offset;
    case Space::Weight:
      return storage.weights[ref.index] + offset;
    case Space::State:
      return storage.states[ref.index] + offset;
    case Space::Workspace:
      return storage.workspace + offset;
    case Space::Input:
      return inputs[ref.index] + offset;
    case Space::Output:
      return outputs[ref.index] + offset;
    default:
      return storage.flag + offset;
  }
}

}  // namespace fuseline
