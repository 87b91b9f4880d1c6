#include "python/generation.h"

#include <pybind11/stl.h>

#include <cstring>

#include "core/scheduler.h"
#include "python/frameworks.h"
#include "python/gil.h"
#include "python/signals.h"

namespace fuseline::python {
namespace {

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

// Its last reference waits for its thread, which may be waiting for the GIL.
struct SchedulerHandle {
  explicit SchedulerHandle(const std::shared_ptr<Session>& session)
      : scheduler(Scheduler::create(session)) {}
  ~SchedulerHandle() {
    const WithoutGil released;
    scheduler.reset();
  }

  std::shared_ptr<Scheduler> scheduler;
};

// A reference that any thread may drop.
std::shared_ptr<PyObject> shared(py::handle object) {
  return {object.inc_ref().ptr(), [](PyObject* held) {
            const WithGil acquired;
            Py_DECREF(held);
          }};
}

// Python gets a copy, since it may keep what it is given.
template <class... Leading>
void call_on(py::handle function, std::span<std::byte> bytes, const Leading&... leading) {
  const py::bytearray copy(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  function(leading..., copy);
  if (copy.size() != bytes.size()) fail("A callback has changed the size of its array.");
  std::memcpy(bytes.data(), PyByteArray_AS_STRING(copy.ptr()), bytes.size());
}

LogitsProcessor processor_of(py::handle function) {
  if (function.is_none()) return nullptr;
  return [held = shared(function)](Prompts prompts, Prompts replies, std::span<float> scores) {
    const WithGil acquired;
    call_on(held.get(), std::as_writable_bytes(scores), Texts(prompts.begin(), prompts.end()),
            Texts(replies.begin(), replies.end()));
  };
}

std::optional<Constraint> constraint_of(py::handle object) {
  if (object.is_none()) return std::nullopt;
  const auto held = shared(object);
  const auto fill = [held](std::span<uint32_t> mask) {
    const WithGil acquired;
    call_on(py::handle(held.get()).attr("fill"), std::as_writable_bytes(mask));
  };
  const auto accept = [held](int64_t token) {
    const WithGil acquired;
    py::handle(held.get()).attr("accept")(token);
  };
  return Constraint{fill, accept};
}

std::unique_ptr<Reply> submit(SchedulerHandle& self, const Texts& prompts, int64_t max_new_tokens,
                              float temperature, int64_t top_k, float top_p, int64_t seed,
                              std::string config, Texts padding, const py::dict& arrays,
                              py::handle processor, std::optional<int64_t> logprobs,
                              py::handle constraint, bool is_eager) {
  const Inputs inputs(arrays);
  return self.scheduler->submit(
      prompts,
      {max_new_tokens, temperature, top_k, top_p, seed, std::move(config), std::move(padding),
       inputs.tensors, processor_of(processor), logprobs, constraint_of(constraint), is_eager},
      is_eager ? Scheduler::Pace::Eager : Scheduler::Pace::AsRead);
}

Texts own_prompts(SchedulerHandle& self, const py::dict& arrays, const std::string& config) {
  const LanguageModel& model = self.scheduler->model();
  return decoder_prompts(model, Inputs(arrays).tensors, read_config(model.limits(), config));
}

// Those after each prompt in one part, or a part for each with those after `all` its tokens.
py::list logits(SchedulerHandle& self, const Texts& prompts, const py::dict& arrays, bool all) {
  const Inputs inputs(arrays);
  std::vector<std::vector<float>> parts;
  {
    const WithoutGil released;
    const Poll poll = SignalPoll();
    const auto work = [&](Generator& generator) {
      parts = all ? generator.all_logits(prompts, inputs.tensors, poll)
                  : decltype(parts)(1, generator.logits(prompts, inputs.tensors, poll));
    };
    self.scheduler->run_alone(work, poll);
  }
  py::list found;
  for (const auto& x : parts) {
    found.append(py::bytearray(reinterpret_cast<const char*>(x.data()), x.size() * sizeof(float)));
  }
  return found;
}

py::list read_tokens(Reply& self, size_t most) {
  py::list found;
  for (const Token& x : self.read(most)) found.append(py::make_tuple(x.id, x.logprob, x.top));
  return found;
}

std::vector<int64_t> read_ids(Reply& self, size_t steps) {
  std::vector<int64_t> ids;
  const Poll poll = SignalPoll();
  for (; steps > 0 && self.wait(poll); --steps) {
    for (const Token& token : self.read(self.rows())) ids.push_back(token.id);
  }
  return ids;
}

std::optional<std::string_view> finish_reason(Reply& self) {
  switch (self.finish()) {
    case Finish::Stop:
      return "stop";
    case Finish::Length:
      return "length";
    case Finish::Cancelled:
      return "cancelled";
    default:
      return std::nullopt;
  }
}

}  // namespace

void define_scheduler(py::module_& module) {
  using Released = py::call_guard<WithoutGil>;
  py::class_<Reply>(module, "Reply")
      .def(
          "wait", [](Reply& self) { return self.wait(SignalPoll()); }, Released())
      .def("read", &read_tokens)
      .def("ids", &read_ids, Released())
      .def("cancel", &Reply::cancel)
      .def("fileno", &Reply::descriptor)
      .def_property_readonly("finish_reason", &finish_reason)
      .def_property_readonly("prompt_tokens", &Reply::prompt_tokens)
      .def_property_readonly("cached_tokens", &Reply::cached_tokens);
  py::class_<SchedulerHandle>(module, "Scheduler")
      .def(py::init<std::shared_ptr<Session>>())
      .def_property_readonly("load",
                             [](SchedulerHandle& self) {
                               const auto [slots, running, waiting] = self.scheduler->load();
                               return py::make_tuple(slots, running, waiting);
                             })
      .def_property(
          "max_waiting", [](SchedulerHandle& self) { return self.scheduler->max_waiting(); },
          [](SchedulerHandle& self, int64_t count) { self.scheduler->set_max_waiting(count); })
      .def_property_readonly("speculation",
                             [](SchedulerHandle& self) {
                               const Speculation x = self.scheduler->speculation();
                               return py::make_tuple(x.steps, x.proposed, x.accepted);
                             })
      .def("decoder_prompts", &own_prompts)
      .def("submit", &submit, py::keep_alive<0, 1>())
      .def("logits", &logits)
      .def("reset", [](SchedulerHandle& self) { self.scheduler->reset(); })
      .def(
          "stop_thread", [](SchedulerHandle& self) { self.scheduler->stop_thread(SignalPoll()); },
          Released());
}

}  // namespace fuseline::python
