#pragma once

#include <algorithm>
#include <map>

#include "core/device.h"
#include "core/extents.h"

namespace fuseline {

// What an executor has worked out for each stretch of steps and each set of its sizes.
template <class Schedule>
class Schedules {
 public:
  // Calls `resolve` for sizes that are new. Otherwise it allocates nothing.
  template <class Resolve>
  Schedule& get(const Call& call, const Resolve& resolve) {
    auto& known = stretches_[call.steps.data()];
    if (const auto found = known.find(call.sizes()); found != known.end()) return found->second;
    check_extents(call.steps, call.symbols);
    if (known.size() == kMaxSchedules) known.clear();
    std::vector<int64_t> key(call.sizes().begin(), call.sizes().end());
    return known.emplace(std::move(key), resolve()).first->second;
  }

 private:
  // For each stretch. Resolving again takes microseconds, so a full cache simply starts afresh.
  static constexpr size_t kMaxSchedules = 64;

  // Finds a vector of values by a span, with no copy.
  struct SymbolOrder {
    using is_transparent = void;
    bool operator()(Symbols a, Symbols b) const {
      return std::ranges::lexicographical_compare(a, b);
    }
  };

  std::map<const Step*, std::map<std::vector<int64_t>, Schedule, SymbolOrder>> stretches_;
};

}  // namespace fuseline
