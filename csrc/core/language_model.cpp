#include "core/language_model.h"

#include <algorithm>

#include "core/error.h"

namespace fuseline {
namespace {

constexpr size_t kInputAlignment = 16;

size_t aligned(size_t bytes) {
  return (bytes + kInputAlignment - 1) / kInputAlignment * kInputAlignment;
}

size_t input_bytes(const Method& method) {
  size_t total = 0;
  for (const Port& port : method.inputs) total += aligned(port.max_bytes);
  return total;
}

const Generation& generation_of(const Plan& plan) {
  if (!plan.generation) {
    fail(
        "The program is not a language model, so it cannot generate.\nOpen it with fuseline.load, "
        "or compile the model with fuseline.llm.compile.");
  }
  return *plan.generation;
}

}  // namespace

LanguageModel::LanguageModel(std::shared_ptr<Session> session)
    : session_(std::move(session)),
      limits_(generation_of(session_->program().plan())),
      asynchronous_(!session_->program().device().info().uses_host_memory),
      prefill_(session_->program().method("prefill")),
      configure_(session_->program().method("configure")),
      greedy_(session_->program().method("greedy")),
      sample_(session_->program().method("sample")),
      decode_(session_->program().method("decode")),
      decode_batch_(limits_.max_batch > 1 ? session_->program().method("decode_batch") : decode_),
      token_(state("token", sizeof(int32_t))),
      position_(state("position", sizeof(int32_t))),
      logits_(state("logits", checked_multiply(limits_.vocabulary, sizeof(float)))),
      log_(reinterpret_cast<int32_t*>(
          state("log", checked_multiply(limits_.max_length, sizeof(int32_t)), true))),
      packed_(std::max({input_bytes(prefill_), input_bytes(configure_), kInputAlignment})),
      inputs_(session_->program().device().allocate(packed_.size())) {
  if (!limits_.config) return;
  process_ = &session_->program().method("process");
  penalty_ = state("penalty", sizeof(float));
  marks_ = state("marks", limits_.vocabulary);
  schedule_ = state("schedule", sizeof(Processing::Schedule));
}

std::byte* LanguageModel::state(std::string_view name, int64_t row_bytes, bool visible) const {
  const auto& states = session_->program().plan().states;
  const auto found = std::ranges::find(states, name, &Plan::State::name);
  const int64_t bytes = checked_multiply(limits_.max_batch, row_bytes);
  if (found == states.end() || found->bytes < bytes || (visible && !found->visible)) {
    fail("The program is malformed: a language model needs a ", visible ? "visible " : "",
         "state '", name, "' of ", bytes, " bytes.");
  }
  return session_->state(found - states.begin());
}

void LanguageModel::prefill(std::span<const int32_t> ids, std::span<const int32_t> start,
                            std::span<const int32_t> count) {
  const int64_t rows = std::ssize(start);
  run(prefill_, {{DType::Int32, {rows, std::ssize(ids) / rows}, std::as_bytes(ids)},
                 {DType::Int32, {rows}, std::as_bytes(start)},
                 {DType::Int32, {rows}, std::as_bytes(count)}});
}

void LanguageModel::configure(float temperature, float top_p, int64_t top_k, int64_t seed) {
  const std::array settings{temperature, top_p, static_cast<float>(top_k)};
  run(configure_, {{DType::Float32, {3}, std::as_bytes(std::span(settings))},
                   {DType::Int64, {1}, std::as_bytes(std::span(&seed, 1))}});
}

void LanguageModel::configure(const Processing& processing) {
  const std::vector<float> penalties(processing.schedules.size(), processing.repetition_penalty);
  session_->upload(penalty_, std::as_bytes(std::span(penalties)));
  session_->upload(marks_, std::as_bytes(std::span(processing.marks)));
  session_->upload(schedule_, std::as_bytes(std::span(processing.schedules)));
}

void LanguageModel::decode(int64_t rows) {
  rows == 1 ? session_->run(decode_, {}, {}) : run_rows(decode_batch_, rows);
}

void LanguageModel::force(std::span<const int32_t> tokens, std::span<const int32_t> positions) {
  session_->upload(token_, std::as_bytes(tokens));
  session_->upload(position_, std::as_bytes(positions));
}

std::vector<float> LanguageModel::logits(int64_t rows) {
  std::vector<float> values(rows * limits_.vocabulary);
  session_->synchronize();
  session_->download(std::as_writable_bytes(std::span(values)), logits_);
  return values;
}

// Given host tensors, the session would copy each by itself and wait for the call. Here one copy
// serves all, and a shape always has the same addresses, so that its graph is never patched.
void LanguageModel::run(const Method& method, std::initializer_list<Input> inputs) {
  std::vector<Tensor> tensors;
  size_t end = 0;
  for (const Input& input : inputs) {
    if (end + aligned(input.bytes.size()) > packed_.size()) {
      fail("The program is malformed: the inputs of '", method.name, "' are too small.");
    }
    std::ranges::copy(input.bytes, packed_.data() + end);
    tensors.push_back({inputs_.get() + end, input.dtype, input.shape, {}, asynchronous_});
    end += aligned(input.bytes.size());
  }
  session_->upload(inputs_.get(), std::span(packed_).first(end));
  session_->run(method, tensors, {});
}

void LanguageModel::run_rows(const Method& method, int64_t rows) {
  session_->run(method, {}, {}, {&rows, 1});
}

}  // namespace fuseline
