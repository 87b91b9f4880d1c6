#include "python/signals.h"

#include <ctime>

#include "python/frameworks.h"
#include "python/gil.h"

namespace fuseline::python {
namespace {

// Another thread may keep the GIL for 5 ms before it lets go.
constexpr std::chrono::milliseconds kPollInterval(100);

// Good to a few milliseconds, and several times quicker to read than the steady clock.
std::chrono::nanoseconds coarse_time() {
  timespec now{};
#ifdef __APPLE__
  clock_gettime(CLOCK_MONOTONIC_RAW_APPROX, &now);
#else
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#endif
  return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
}

bool on_main_thread() {
  const py::object main = py::module_::import("threading").attr("main_thread")();
  return main.attr("ident").cast<unsigned long>() == PyThread_get_thread_ident();
}

}  // namespace

void SignalPoll::operator()() {
  const auto now = coarse_time();
  if (due_.count() == 0) due_ = now + kPollInterval;
  if (now < due_) return;
  const WithGil acquired;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  // No other thread runs handlers.
  due_ = on_main_thread() ? coarse_time() + kPollInterval : std::chrono::nanoseconds::max();
}

}  // namespace fuseline::python
