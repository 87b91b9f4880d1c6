#include "api/session.h"

#include "core/signature.h"

using namespace fuseline;
using namespace fuseline::api;

fuseline_session::fuseline_session(const fuseline_program& loaded)
    : session(std::make_shared<Session>(loaded.program)), fallbacks(loaded.fallbacks) {
  const Plan& plan = loaded.program->plan();
  if (plan.generation) {
    scheduler = Scheduler::create(session);
  } else {
    for (const Method& method : plan.methods) session->prepare(method);
  }
}

namespace {

void launch(fuseline_session& self, size_t index, std::span<const fuseline_tensor> inputs,
            std::span<const fuseline_tensor> outputs, Stream stream) {
  const Method& method = method_at(self.session->program().plan(), index);
  check_input_count(method, inputs.size());
  check_output_count(method, outputs.size());
  import_tensors(inputs.data(), method.inputs, self.inputs);
  import_tensors(outputs.data(), method.outputs, self.outputs);
  check_memory(self.inputs, method.inputs);
  check_memory(self.outputs, method.outputs);
  self.session->run(
      method, self.inputs, self.outputs, {}, stream,
      [&self, stream](const HostStep& step, const Call& call) {
        self.fallbacks.run(step, call, stream, self.scratch);
      },
      self.poll);
}

std::vector<Tensor> import_state(const fuseline_session& self, const fuseline_tensor* given,
                                 size_t count) {
  if (self.scheduler) {
    fail<BadInput>("The program is a language model, whose cache follows from its prompts.");
  }
  const Plan& plan = self.session->program().plan();
  check_state_count(plan, count);
  std::vector<Tensor> tensors;
  import_tensors(given, plan.state_ports, tensors);
  check_memory(tensors, plan.state_ports);
  return tensors;
}

}  // namespace

fuseline_status fuseline_session_create(const fuseline_program* program,
                                        fuseline_session** session) {
  return guarded([&] {
    *required(session, "session") = nullptr;
    *session = new fuseline_session(*required(program, "program"));
  });
}

void fuseline_session_free(fuseline_session* session) { delete session; }

fuseline_status fuseline_run(fuseline_session* session, size_t method,
                             const fuseline_tensor* inputs, size_t input_count,
                             const fuseline_tensor* outputs, size_t output_count, void* stream) {
  return in_turn(session, [&](fuseline_session& self) {
    launch(self, method, required(inputs, input_count, "inputs"),
           required(outputs, output_count, "outputs"), stream);
    self.session->synchronize("this call");
  });
}

fuseline_status fuseline_enqueue(fuseline_session* session, size_t method,
                                 const fuseline_tensor* inputs, size_t input_count,
                                 const fuseline_tensor* outputs, size_t output_count,
                                 void* stream) {
  return in_turn(session, [&](fuseline_session& self) {
    launch(self, method, required(inputs, input_count, "inputs"),
           required(outputs, output_count, "outputs"), stream);
  });
}

fuseline_status fuseline_synchronize(fuseline_session* session) {
  return in_turn(session, [](fuseline_session& self) { self.session->synchronize(); });
}

fuseline_status fuseline_reset(fuseline_session* session) {
  return in_turn(session, [](fuseline_session& self) {
    self.scheduler ? self.scheduler->reset() : self.session->reset();
  });
}

fuseline_status fuseline_seed(fuseline_session* session, uint64_t seed) {
  return in_turn(session, [seed](fuseline_session& self) { self.session->seed(seed); });
}

fuseline_status fuseline_get_state(fuseline_session* session, const fuseline_tensor* tensors,
                                   size_t count, void* stream) {
  return in_turn(session, [&](fuseline_session& self) {
    self.session->get_state(import_state(self, tensors, count), stream);
  });
}

fuseline_status fuseline_set_state(fuseline_session* session, const fuseline_tensor* tensors,
                                   size_t count, void* stream) {
  return in_turn(session, [&](fuseline_session& self) {
    self.session->set_state(import_state(self, tensors, count), stream);
  });
}

void fuseline_interrupt(fuseline_session* session) {
  if (session) session->interrupted.store(true, std::memory_order_relaxed);
}
