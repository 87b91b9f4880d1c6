#include "core/language_model.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace fuseline {
namespace {

constexpr size_t kInputAlignment = 16;
constexpr int64_t kReportSize = 1 + 2 * kMaxTopTokens;
// Which of a slot's states `process` applies.
enum Control : int32_t { kMarked = 1, kCounted = 2, kBiased = 4, kMasked = 8 };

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
      greedy_(method("greedy")),
      sample_(method("sample")),
      decode_(method("decode")),
      decode_batch_(most_rows_ > limits_.step_rows ? method("decode_batch") : decode_),
      token_(state("token", most_rows_, sizeof(int32_t))),
      position_(state("position", most_rows_, sizeof(int32_t))),
      slot_(limits_.has_slots() ? state("slot", most_rows_, sizeof(int32_t)) : nullptr),
      logits_(state("logits", most_rows_, checked_multiply(limits_.vocabulary, sizeof(float)))),
      log_(reinterpret_cast<int32_t*>(state(
          "log", limits_.max_batch, checked_multiply(limits_.max_length, sizeof(int32_t)), true))),
      fork_(limits_.max_beams > 1 || has_method("fork") ? &method("fork") : nullptr),
      configure_(limits_.has_slots() ? nullptr : &method("configure")),
      modes_(setting("modes", 1, sizeof(int32_t), false)),
      offsets_(setting("offsets", 3 * limits_.max_length, sizeof(int32_t), false)) {
  size_t bytes = kInputAlignment;
  for (const Method* each : {&prefill_, fork_, configure_}) {
    if (each) bytes = std::max(bytes, input_bytes(*each));
  }
  inputs_ = session_->program().device().allocate(bytes);  // Which refuses an absurd size.
  packed_.resize(bytes);
  if (limits_.has_slots()) {
    sampling_ = setting("sampling", 4, sizeof(float));
    seed_ = setting("seed", 2, sizeof(int64_t));
  }
  if (role == Role::Draft || (!limits_.config && !limits_.has_slots())) return;
  process_ = &method("process");
  penalty_ = setting("penalty", 1, sizeof(float));
  marks_ = setting("marks", limits_.vocabulary, sizeof(uint8_t));
  schedule_ = setting("schedule", 1, sizeof(Processing::Schedule));
  if (!limits_.has_slots()) return;
  controls_ = setting("controls", 1, sizeof(int32_t));
  count_penalties_ = setting("count_penalties", 2, sizeof(float));
  counts_ = setting("counts", limits_.vocabulary, sizeof(int32_t));
  bias_ = setting("bias", limits_.vocabulary, sizeof(float));
  mask_ = setting("mask", mask_words(limits_.vocabulary), sizeof(uint32_t));
  normalize_ = &method("normalize");
  report_ = &method("report");
  const int64_t each = limits_.step_rows * kReportSize * sizeof(float);
  reports_ = reinterpret_cast<float*>(state("reports", limits_.max_batch, each, true));
}

bool LanguageModel::has_method(const std::string& name) const {
  return std::ranges::count(session_->program().plan().methods, prefix_ + name, &Method::name) > 0;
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
                            std::span<const int32_t> count, std::span<const int32_t> slots,
                            std::span<const int32_t> ahead) {
  const int64_t rows = std::ssize(start);
  const Input inputs[] = {{DType::Int32, {rows, std::ssize(ids) / rows}, std::as_bytes(ids)},
                          {DType::Int32, {rows}, std::as_bytes(start)},
                          {DType::Int32, {rows}, std::as_bytes(count)},
                          {DType::Int32, {rows}, std::as_bytes(slots)},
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

LanguageModel::Setting LanguageModel::setting(const std::string& name, int64_t count, int64_t size,
                                              bool needed) const {
  const auto& states = session_->program().plan().states;
  if (!needed && !std::ranges::count(states, prefix_ + name, &Plan::State::name)) return {};
  return {state(name, limits_.max_batch, count * size), count * size};
}

void LanguageModel::set_sampling(int64_t slot, int64_t row, const GenerationOptions& options,
                                 float min_p) {
  const float temperature = options.temperature;
  const auto top_k = static_cast<float>(options.top_k < limits_.vocabulary ? options.top_k : 0);
  const float least_gap = min_p > 0 ? temperature * std::log(min_p) : -INFINITY;
  const std::array settings{temperature, options.top_p, top_k, least_gap};
  const std::array seed{options.seed, row};
  write(sampling_, slot, settings);
  if (temperature == 0) return;
  write(seed_, slot, seed);
  if (!configure_ || row > 0) return;
  const Input inputs[] = {{DType::Float32, {3}, std::as_bytes(std::span(settings).first(3))},
                          {DType::Int64, {1}, std::as_bytes(std::span(seed).first(1))}};
  run(*configure_, inputs);
}

void LanguageModel::set_processing(int64_t slot, int64_t row, const Processing* processing,
                                   bool is_masked) {
  int32_t controls = is_masked ? kMasked : 0;
  if (const Processing* own = processing) {
    const size_t vocabulary = limits_.vocabulary;
    controls |= kMarked | (own->counts() ? kCounted : 0) | (own->bias.empty() ? 0 : kBiased);
    write(penalty_, slot, std::array{own->repetition_penalty});
    write(marks_, slot, std::span(own->marks).subspan(row * vocabulary, vocabulary));
    write(schedule_, slot, std::array{own->schedules[row]});
    write(bias_, slot, own->bias);
    if (own->counts()) {
      write(count_penalties_, slot, std::array{own->presence_penalty, own->frequency_penalty});
      write(counts_, slot, std::vector<int32_t>(vocabulary));
    }
  }
  write(controls_, slot, std::array{controls});
}

void LanguageModel::set_seen(int64_t slot, int64_t token, uint8_t mark, int32_t count) {
  write(marks_, slot, std::array{mark}, token);
  if (count > 0) write(counts_, slot, std::array{count}, token);
}

std::span<volatile float> LanguageModel::reported(int64_t slot, int64_t position) const {
  const int64_t place = slot * limits_.step_rows + position % limits_.step_rows;
  return {reports_ + place * kReportSize, kReportSize};
}

void LanguageModel::set_logits(std::span<const float> values) {
  session_->upload(logits_, std::as_bytes(values));
}

void LanguageModel::force(const Rows& rows) {
  session_->post(token_, std::as_bytes(std::span(rows.tokens)));
  session_->post(position_, std::as_bytes(std::span(rows.positions)));
  if (slot_) session_->post(slot_, std::as_bytes(std::span(rows.slots)));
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
