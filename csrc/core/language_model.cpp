#include "core/language_model.h"

#include <algorithm>
#include <numeric>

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

Generation generation_of(const Plan& plan, LanguageModel::Role role) {
  if (!plan.generation) {
    fail(
        "The program is not a language model, so it cannot generate.\nOpen it with fuseline.load, "
        "or compile the model with fuseline.llm.compile.");
  }
  const Generation& own = *plan.generation;
  if (role == LanguageModel::Role::Model) return own;
  return {.max_length = own.max_length,
          .max_batch = own.max_batch,
          .chunk = own.chunk,
          .vocabulary = own.draft_vocabulary.value_or(1),
          .step_rows = own.step_rows};
}

}  // namespace

void LanguageModel::Rows::add(int64_t token, int64_t position, int64_t slot) {
  tokens.push_back(static_cast<int32_t>(token));
  positions.push_back(static_cast<int32_t>(position));
  slots.push_back(static_cast<int32_t>(slot));
}

LanguageModel::LanguageModel(std::shared_ptr<Session> session, Role role)
    : session_(std::move(session)),
      limits_(generation_of(session_->program().plan(), role)),
      prefix_(role == Role::Draft ? "draft." : ""),
      most_rows_(std::max(limits_.max_batch * limits_.max_beams, limits_.step_rows)),
      asynchronous_(!session_->program().device().info().uses_host_memory),
      prefill_(method("prefill")),
      configure_(method("configure")),
      greedy_(method("greedy")),
      sample_(method("sample")),
      decode_(method("decode")),
      decode_batch_(most_rows_ > limits_.step_rows ? method("decode_batch") : decode_),
      token_(state("token", most_rows_, sizeof(int32_t))),
      position_(state("position", most_rows_, sizeof(int32_t))),
      slot_(limits_.step_rows > 1 ? state("slot", most_rows_, sizeof(int32_t)) : nullptr),
      logits_(state("logits", most_rows_, checked_multiply(limits_.vocabulary, sizeof(float)))),
      log_(reinterpret_cast<int32_t*>(state(
          "log", limits_.max_batch, checked_multiply(limits_.max_length, sizeof(int32_t)), true))),
      fork_(limits_.max_beams > 1 ? &method("fork") : nullptr),
      modes_(setting("modes", 1)),
      offsets_(setting("offsets", 3 * limits_.max_length)) {
  const size_t bytes = std::max({input_bytes(prefill_), input_bytes(configure_),
                                 fork_ ? input_bytes(*fork_) : kInputAlignment});
  inputs_ = session_->program().device().allocate(bytes);  // Which refuses an absurd size.
  packed_.resize(bytes);
  if (!limits_.config) return;
  process_ = &method("process");
  penalty_ = state("penalty", limits_.max_batch, sizeof(float));
  marks_ = state("marks", limits_.max_batch, limits_.vocabulary);
  schedule_ = state("schedule", limits_.max_batch, sizeof(Processing::Schedule));
}

const Method& LanguageModel::method(const std::string& name) const {
  return session_->program().method(prefix_ + name);
}

std::byte* LanguageModel::state(const std::string& name, int64_t rows, int64_t row_bytes,
                                bool visible) const {
  const auto& states = session_->program().plan().states;
  const auto found = std::ranges::find(states, prefix_ + name, &Plan::State::name);
  const int64_t bytes = checked_multiply(rows, row_bytes);
  if (found == states.end() || found->bytes < bytes || (visible && !found->visible)) {
    fail("The program is malformed: a language model needs a ", visible ? "visible " : "",
         "state '", prefix_, name, "' of ", bytes, " bytes.");
  }
  return session_->state(found - states.begin());
}

void LanguageModel::prefill(std::span<const int32_t> ids, std::span<const int32_t> start,
                            std::span<const int32_t> count, std::span<const int32_t> ahead) {
  const int64_t rows = std::ssize(start);
  std::vector<int32_t> slots(rows);
  std::iota(slots.begin(), slots.end(), 0);
  const Input inputs[] = {{DType::Int32, {rows, std::ssize(ids) / rows}, std::as_bytes(ids)},
                          {DType::Int32, {rows}, std::as_bytes(start)},
                          {DType::Int32, {rows}, std::as_bytes(count)},
                          {DType::Int32, {rows}, std::as_bytes(std::span(slots))},
                          {DType::Int32, {rows, std::ssize(ids) / rows}, std::as_bytes(ahead)}};
  run(prefill_, std::span(inputs).first(std::min(std::size(inputs), prefill_.inputs.size())));
}

void LanguageModel::fork(std::span<const int32_t> sources, std::span<const int32_t> targets,
                         int64_t length) {
  const Input inputs[] = {{DType::Int32, {std::ssize(sources)}, std::as_bytes(sources)},
                          {DType::Int32, {std::ssize(targets)}, std::as_bytes(targets)}};
  const int64_t rounded = std::min(rounded_width(length), limits_.max_length);
  run(*fork_, inputs, {&rounded, 1});
}

LanguageModel::Setting LanguageModel::setting(const std::string& name, int64_t each_prompt) const {
  const auto& states = session_->program().plan().states;
  if (!std::ranges::count(states, prefix_ + name, &Plan::State::name)) return {};
  return {state(name, limits_.max_batch, checked_multiply(each_prompt, sizeof(int32_t)))};
}

void LanguageModel::set(Setting& setting, std::vector<int32_t> value) {
  if (!setting.address || value == setting.value) return;
  session_->upload(setting.address, std::as_bytes(std::span(value)));
  setting.value = std::move(value);
}

void LanguageModel::set_modes(std::vector<int32_t> modes) { set(modes_, std::move(modes)); }

void LanguageModel::set_offsets(std::vector<int32_t> offsets) { set(offsets_, std::move(offsets)); }

void LanguageModel::set_logits(std::span<const float> values) {
  session_->upload(logits_, std::as_bytes(values));
}

void LanguageModel::configure(float temperature, float top_p, int64_t top_k, int64_t seed) {
  const std::array settings{temperature, top_p, static_cast<float>(top_k)};
  const Input inputs[] = {{DType::Float32, {3}, std::as_bytes(std::span(settings))},
                          {DType::Int64, {1}, std::as_bytes(std::span(&seed, 1))}};
  run(configure_, inputs);
}

void LanguageModel::configure(const Processing& processing) {
  const std::vector<float> penalties(processing.schedules.size(), processing.repetition_penalty);
  session_->upload(penalty_, std::as_bytes(std::span(penalties)));
  session_->upload(marks_, std::as_bytes(std::span(processing.marks)));
  session_->upload(schedule_, std::as_bytes(std::span(processing.schedules)));
}

void LanguageModel::force(const Rows& rows) {
  session_->upload(token_, std::as_bytes(std::span(rows.tokens)));
  session_->upload(position_, std::as_bytes(std::span(rows.positions)));
  if (slot_) session_->upload(slot_, std::as_bytes(std::span(rows.slots)));
}

std::vector<float> LanguageModel::logits(int64_t rows) {
  std::vector<float> values(rows * limits_.vocabulary);
  session_->synchronize();
  session_->download(std::as_writable_bytes(std::span(values)), logits_);
  return values;
}

// Given host tensors, the session would copy each by itself and wait for the call. Here one copy
// serves all, and a shape always has the same addresses, so that its graph is never patched.
void LanguageModel::run(const Method& method, std::span<const Input> inputs, Symbols scalars) {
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
  session_->run(method, tensors, {}, scalars);
}

void LanguageModel::run_rows(const Method& method, int64_t rows) {
  session_->run(method, {}, {}, {&rows, 1});
}

}  // namespace fuseline
