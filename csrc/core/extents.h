#pragma once

#include "core/plan.h"

namespace fuseline {

// Throws unless, at these sizes, each tensor of each library step and host step lies within the
// memory that it points into. A kernel's own code decides what it touches.
void check_extents(Steps steps, Symbols symbols);

}  // namespace fuseline
