// The GIL, for threads that may outlive the interpreter. Python ends such a thread when it asks for
// the GIL, by unwinding it, which would abort the process here. These leave it asleep instead.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

namespace fuseline::python {

template <class Take>
void take_gil(const Take& take) {
  try {
    take();
  } catch (...) {
    for (;;) pause();
  }
}

class WithGil {
 public:
  WithGil() {
    take_gil([&] { state_ = PyGILState_Ensure(); });
  }
  WithGil(const WithGil&) = delete;
  ~WithGil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    take_gil([&] { PyEval_RestoreThread(state_); });
  }

 private:
  PyThreadState* state_;
};

}  // namespace fuseline::python
