#include "api/session.h"

using namespace fuseline;
using namespace fuseline::api;

struct fuseline_reply {
  std::unique_ptr<Reply> reply;
};

namespace {

static_assert(FUSELINE_MAX_TOP_TOKENS == kMaxTopTokens);

Scheduler& scheduler_of(fuseline_session* session) {
  if (!required(session, "session")->scheduler) {
    fail<BadInput>("The program is not a language model, so it cannot generate.\n",
                   "Compile the model with fuseline.llm.compile.");
  }
  return *session->scheduler;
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

Constraint import_constraint(const fuseline_constraint& given) {
  required(given.fill, "the constraint's fill");
  const auto check = [](const char* message) {
    if (message) fail("The constraint has failed: ", message);
  };
  return {
      [=](std::span<uint32_t> mask) { check(given.fill(given.context, mask.data(), mask.size())); },
      [=](int64_t token) { check(given.accept ? given.accept(given.context, token) : nullptr); }};
}

std::unique_ptr<Reply> submit(Scheduler& scheduler, const fuseline_request& request,
                              Scheduler::Pace pace) {
  const fuseline_sampling& sampling = request.sampling;
  GenerationOptions options{request.max_new_tokens, sampling.temperature, sampling.top_k,
                            sampling.top_p == 0 ? 1 : sampling.top_p, sampling.seed};
  if (request.config) options.config = request.config;
  if (request.logprobs || request.top_count != 0) options.logprobs = request.top_count;
  if (request.constraint) options.constraint = import_constraint(*request.constraint);
  options.inputs = import_inputs(required(request.inputs, request.input_count, "inputs"));
  const auto ids = required(request.prompt, request.length, "prompt");
  std::vector<int64_t> row(ids.begin(), ids.end());
  const int64_t shape[] = {1, std::ssize(row)};
  Texts prompts(row.empty() && request.input_count > 0 ? 0 : 1, row);
  if (scheduler.model().limits().source && request.input_count == 0) {
    options.inputs["input_ids"] = {reinterpret_cast<std::byte*>(row.data()), DType::Int64, shape};
    prompts.clear();
  }
  options.is_single = true;
  return scheduler.submit(prompts, std::move(options), pace);
}

fuseline_token export_token(const Token& token) {
  fuseline_token found{token.id, token.logprob.value_or(0), static_cast<int32_t>(token.top.size())};
  for (size_t n = 0; n < token.top.size(); ++n) {
    std::tie(found.top_ids[n], found.top_logprobs[n]) = token.top[n];
  }
  return found;
}

}  // namespace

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
    Scheduler& scheduler = scheduler_of(session);
    required(on_token, "on_token");
    const fuseline_request request{
        prompt, length, max_new_tokens, sampling ? *sampling : fuseline_sampling{},
        config, inputs, input_count};
    const auto reply = submit(scheduler, request, Scheduler::Pace::AsRead);
    while (reply->wait(self.poll)) {
      self.poll();
      if (on_token(context, reply->read(1)[0].id) != 0) break;
    }
  });
}

fuseline_status fuseline_submit(fuseline_session* session, const fuseline_request* request,
                                fuseline_reply** reply) {
  return guarded([&] {
    *required(reply, "reply") = nullptr;
    *reply = new fuseline_reply{
        submit(scheduler_of(session), *required(request, "request"), Scheduler::Pace::Eager)};
  });
}

fuseline_status fuseline_reply_read(fuseline_reply* reply, int32_t wait, fuseline_token* tokens,
                                    size_t capacity, size_t* count) {
  return guarded([&] {
    *required(count, "count") = 0;
    required(tokens, "tokens");
    if (capacity == 0) fail<BadInput>("'capacity' is 0.");
    Reply& own = *required(reply, "reply")->reply;
    if (wait) own.wait();
    for (const Token& token : own.read(capacity)) tokens[(*count)++] = export_token(token);
  });
}

fuseline_status fuseline_reply_progress(fuseline_reply* reply, fuseline_progress* progress) {
  static_assert(Finish{FUSELINE_FINISH_STOP} == Finish::Stop &&
                Finish{FUSELINE_FINISH_FAILED} == Finish::Failed);
  return guarded([&] {
    Reply& own = *required(reply, "reply")->reply;
    *required(progress, "progress") = {static_cast<fuseline_finish>(own.finish()),
                                       own.prompt_tokens(), own.cached_tokens()};
  });
}

fuseline_status fuseline_reply_descriptor(fuseline_reply* reply, int* descriptor) {
  return guarded(
      [&] { *required(descriptor, "descriptor") = required(reply, "reply")->reply->descriptor(); });
}

void fuseline_reply_cancel(fuseline_reply* reply) {
  if (reply) reply->reply->cancel();
}

void fuseline_reply_free(fuseline_reply* reply) {
  if (reply) reply->reply->close();
  delete reply;
}

fuseline_status fuseline_get_occupancy(fuseline_session* session, fuseline_occupancy* occupancy) {
  return guarded([&] {
    const auto [slots, running, waiting] = scheduler_of(session).load();
    *required(occupancy, "occupancy") = {slots, running, waiting};
  });
}

fuseline_status fuseline_set_max_waiting(fuseline_session* session, int64_t count) {
  return guarded([&] { scheduler_of(session).set_max_waiting(count); });
}
