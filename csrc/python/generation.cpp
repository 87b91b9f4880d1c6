#include "python/generation.h"

#include <pybind11/stl.h>

#include <chrono>

#include "core/generator.h"

namespace fuseline::python {
namespace {

namespace py = pybind11;
using ReleaseGil = py::call_guard<py::gil_scoped_release>;
using Tokens = std::vector<int64_t>;

// Runs Python's signal handlers, so that Ctrl-C raises. Only now and then, because another thread
// may keep the GIL for longer than the queued steps last.
class SignalCheck {
 public:
  void operator()() {
    if (Clock::now() < due_) return;
    const py::gil_scoped_acquire acquired;
    due_ = Clock::now() + std::chrono::milliseconds(50);
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point due_;
};

void start(Generator& self, const std::vector<Tokens>& prompts, int64_t max_new_tokens,
           float temperature, int64_t top_k, float top_p, int64_t seed, std::string config,
           std::vector<Tokens> padding) {
  self.start(prompts, {max_new_tokens, temperature, top_k, top_p, seed, std::move(config),
                       std::move(padding)});
}

Tokens next(Generator& self) {
  const auto tokens = self.next();
  return {tokens.begin(), tokens.end()};
}

Tokens rest(Generator& self) {
  Tokens all;
  for (auto tokens = self.next(); !tokens.empty(); tokens = self.next()) {
    all.insert(all.end(), tokens.begin(), tokens.end());
  }
  return all;
}

py::bytearray logits(Generator& self, const std::vector<Tokens>& prompts) {
  std::vector<float> values;
  {
    const py::gil_scoped_release released;
    values = self.logits(prompts);
  }
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)};
}

}  // namespace

void define_generator(py::module_& module) {
  py::class_<Generator>(module, "Generator")
      .def(py::init([](const std::shared_ptr<Session>& session) {
        return std::make_unique<Generator>(session, SignalCheck());
      }))
      .def_property_readonly("epoch", &Generator::epoch)
      .def_property_readonly("speculation",
                             [](const Generator& self) {
                               const auto [steps, proposed, accepted] = self.speculation();
                               return py::make_tuple(steps, proposed, accepted);
                             })
      .def("start", &start, ReleaseGil())
      .def("next", &next, ReleaseGil())
      .def("rest", &rest, ReleaseGil())
      .def("stop", &Generator::stop, ReleaseGil())
      .def("reset", &Generator::reset, ReleaseGil())
      .def("logits", &logits);
}

}  // namespace fuseline::python
