#pragma once

#include "core/device.h"

namespace fuseline {

// Runs all of a call's steps. The executor gets each stretch in which none nests, and the host
// reads conditions and counts. `symbols` is the memory of `call.symbols`.
void run_nested(Executor& executor, const Call& call, std::span<int64_t> symbols);

}  // namespace fuseline
