#pragma once

#include <chrono>

namespace fuseline::python {

// Runs Python's signal handlers during one call, and throws what they raise, so that Ctrl-C stops
// it. It is polled without the GIL, which it takes only now and then, and never in a short call.
class SignalPoll {
 public:
  void operator()();

 private:
  std::chrono::nanoseconds due_{0};  // Zero until the first poll.
};

}  // namespace fuseline::python
