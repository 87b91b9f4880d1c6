#include "python/generation.h"

#include <pybind11/stl.h>

#include <chrono>
#include <cstring>

#include "core/generator.h"
#include "python/frameworks.h"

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

// Views of NumPy's arrays, which the caller keeps.
struct Inputs {
  explicit Inputs(const py::dict& arrays) {
    for (const auto& [key, array] : arrays) {
      const auto name = key.cast<std::string>();
      tensors[name] = NumPy::get().read(array, {.label = concat("input '", name, "'")}, scratch);
    }
  }

  Scratch scratch;
  NamedTensors tensors;
};

// It holds no reference, since the generator may drop it without the GIL. The caller keeps one.
LogitsProcessor processor_of(py::handle function) {
  if (function.is_none()) return nullptr;
  return [function](Prompts replies, std::span<float> scores) {
    const py::gil_scoped_acquire acquired;
    const auto bytes = std::as_writable_bytes(scores);
    const py::bytearray copy(reinterpret_cast<const char*>(bytes.data()), bytes.size());
    function(Texts(replies.begin(), replies.end()), copy);
    if (copy.size() != bytes.size()) fail("The logits have changed in number.");
    std::memcpy(bytes.data(), PyByteArray_AS_STRING(copy.ptr()), bytes.size());
  };
}

void start(Generator& self, const Texts& prompts, int64_t max_new_tokens, float temperature,
           int64_t top_k, float top_p, int64_t seed, std::string config, Texts padding,
           const py::dict& arrays, py::handle processor) {
  const Inputs inputs(arrays);
  const GenerationOptions options{max_new_tokens,
                                  temperature,
                                  top_k,
                                  top_p,
                                  seed,
                                  std::move(config),
                                  std::move(padding),
                                  inputs.tensors,
                                  processor_of(processor)};
  const py::gil_scoped_release released;
  self.start(prompts, options);
}

Texts decoder_prompts(Generator& self, const py::dict& arrays, const std::string& config) {
  const Inputs inputs(arrays);
  const py::gil_scoped_release released;
  return self.decoder_prompts(inputs.tensors, config);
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

// Those after each prompt in one part, or a part for each with those after `all` its tokens.
py::list logits(Generator& self, const Texts& prompts, const py::dict& arrays, bool all) {
  const Inputs inputs(arrays);
  std::vector<std::vector<float>> parts;
  {
    const py::gil_scoped_release released;
    parts = all ? self.all_logits(prompts, inputs.tensors)
                : decltype(parts)(1, self.logits(prompts, inputs.tensors));
  }
  py::list found;
  for (const auto& x : parts) {
    found.append(py::bytearray(reinterpret_cast<const char*>(x.data()), x.size() * sizeof(float)));
  }
  return found;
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
      .def("decoder_prompts", &decoder_prompts)
      .def("start", &start)
      .def("next", &next, ReleaseGil())
      .def("rest", &rest, ReleaseGil())
      .def("stop", &Generator::stop, ReleaseGil())
      .def("reset", &Generator::reset, ReleaseGil())
      .def("logits", &logits);
}

}  // namespace fuseline::python
