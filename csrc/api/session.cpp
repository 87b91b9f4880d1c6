#include "core/session.h"

#include "api/boundary.h"
#include "api/program.h"
#include "core/generator.h"
#include "core/signature.h"

using namespace fuseline;
using namespace fuseline::api;

struct fuseline_session {
  explicit fuseline_session(const fuseline_program& loaded)
      : session(std::make_shared<Session>(loaded.program)), fallbacks(loaded.fallbacks) {
    const Plan& plan = loaded.program->plan();
    if (plan.generation) {
      generator.emplace(session, poll);
    } else {
      for (const Method& method : plan.methods) session->prepare(method);
    }
  }

  static_assert(std::atomic<bool>::is_always_lock_free, "A signal handler sets it.");
  std::atomic<bool> interrupted = false;
  Poll poll = [this] {
    if (interrupted.load(std::memory_order_relaxed)) fail<Interrupted>("The call was interrupted.");
  };

  Turns turns;
  std::shared_ptr<Session> session;
  std::optional<Generator> generator;
  Fallbacks fallbacks;

  // For the call in progress. They are kept so that it allocates nothing.
  std::vector<Tensor> inputs, outputs;
  Fallbacks::Scratch scratch;
};

namespace {

template <class Work>
fuseline_status in_turn(fuseline_session* session, const Work& work) {
  return guarded([&] {
    const std::lock_guard turn(required(session, "session")->turns);
    session->interrupted.store(false, std::memory_order_relaxed);
    work(*session);
  });
}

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
  if (self.generator) {
    fail<BadInput>("The program is a language model, whose cache follows from its prompts.");
  }
  const Plan& plan = self.session->program().plan();
  check_state_count(plan, count);
  std::vector<Tensor> tensors;
  import_tensors(given, plan.state_ports, tensors);
  check_memory(tensors, plan.state_ports);
  return tensors;
}

NamedTensors import_inputs(std::span<const fuseline_input> inputs) {
  NamedTensors named;
  std::vector<Tensor> tensors;
  for (const fuseline_input& input : inputs) {
    const Port port{.label = concat("input '", required(input.name, "an input's name"), "'")};
    import_tensors(&input.tensor, {&port, 1}, tensors);
    check_memory(tensors, {&port, 1});
    if (!named.emplace(input.name, tensors[0]).second) fail<BadInput>(port.label, " comes twice.");
  }
  return named;
}

GenerationOptions options_of(int64_t max_new_tokens, const fuseline_sampling* sampling) {
  if (!sampling) return {max_new_tokens};
  return {max_new_tokens, sampling->temperature, sampling->top_k,
          sampling->top_p == 0 ? 1 : sampling->top_p, sampling->seed};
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
    self.generator ? self.generator->reset() : self.session->reset();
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

fuseline_status fuseline_generate(fuseline_session* session, const int64_t* prompt, size_t length,
                                  int64_t max_new_tokens, const fuseline_sampling* sampling,
                                  int (*on_token)(void* context, int64_t token), void* context) {
  return fuseline_generate_with(session, prompt, length, max_new_tokens, sampling, nullptr,
                                on_token, context);
}

fuseline_status fuseline_generate_with(fuseline_session* session, const int64_t* prompt,
                                       size_t length, int64_t max_new_tokens,
                                       const fuseline_sampling* sampling, const char* config,
                                       int (*on_token)(void* context, int64_t token),
                                       void* context) {
  return fuseline_generate_from(session, nullptr, 0, prompt, length, max_new_tokens, sampling,
                                config, on_token, context);
}

fuseline_status fuseline_generate_from(fuseline_session* session, const fuseline_input* inputs,
                                       size_t input_count, const int64_t* prompt, size_t length,
                                       int64_t max_new_tokens, const fuseline_sampling* sampling,
                                       const char* config,
                                       int (*on_token)(void* context, int64_t token),
                                       void* context) {
  return in_turn(session, [&](fuseline_session& self) {
    if (!self.generator) {
      fail<BadInput>("The program is not a language model, so it cannot generate.\n",
                     "Compile the model with fuseline.llm.compile.");
    }
    required(on_token, "on_token");
    const auto ids = required(prompt, length, "prompt");
    std::vector<int64_t> row(ids.begin(), ids.end());
    Generator& generator = *self.generator;
    GenerationOptions options = options_of(max_new_tokens, sampling);
    if (config) options.config = config;
    options.inputs = import_inputs(required(inputs, input_count, "inputs"));
    const int64_t shape[] = {1, std::ssize(row)};
    const bool has_encoder = generator.limits().source.has_value();
    Texts prompts(row.empty() && input_count > 0 ? 0 : 1, row);
    if (has_encoder && input_count == 0) {
      options.inputs["input_ids"] = {reinterpret_cast<std::byte*>(row.data()), DType::Int64, shape};
      prompts.clear();
    }
    if (has_encoder && prompts.empty()) {
      prompts = generator.decoder_prompts(options.inputs, options.config);
    }
    generator.start(prompts, options);
    for (auto tokens = generator.next(); !tokens.empty(); tokens = generator.next()) {
      if (tokens.size() > 1) fail<BadInput>("The inputs must have a batch of one.");
      if (on_token(context, tokens[0]) != 0) break;
    }
    generator.stop();
  });
}
