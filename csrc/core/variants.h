// Which of a bundle's variants a device runs, and in what form.
#pragma once

#include "core/device.h"

namespace fuseline {

struct Variant {
  size_t index = 0;  // In the header.
  Plan plan;         // With portable kernels in the place of those that the device cannot launch.
  size_t portable_modules = 0;
};

// Those for the device's target, best first: its own architecture, then those with the fewest
// portable kernels, then those that need no compiler. Throws if there is none.
std::vector<Variant> variants_for(const Bundle& bundle, const Device& device);

// Whether the device can launch all of the plan's kernels.
bool can_launch(const Plan& plan, const Device& device);

}  // namespace fuseline
