#include "core/generator.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>

#include "core/error.h"

namespace fuseline {
namespace {

using namespace std::chrono_literals;

// Enough to cover a hiccup of the host. Each is wasted when an end token comes.
constexpr int64_t kStepsAhead = 3;
// Each width of a chunk is a graph of its own.
constexpr int64_t kWidthStep = 32;
// In the log, a token that has not been chosen yet.
constexpr int32_t kPending = std::numeric_limits<int32_t>::min();
// A sleep overshoots by some 60 µs, which matters only in a wait that is shorter than this.
constexpr auto kSpinTime = 10ms;
constexpr auto kSleepTime = 50us;

}  // namespace

Generator::Generator(std::shared_ptr<Session> session, std::function<void()> interrupt)
    : model_(std::move(session)),
      interrupt_(std::move(interrupt)),
      cached_(model_.limits().max_batch) {}

// After an error from the device, nothing is known of what the caches hold.
template <class Work>
auto Generator::guarded(const Work& work) {
  try {
    return work();
  } catch (const Error&) {
    abandon();
    throw;
  }
}

void Generator::abandon() noexcept {
  ++epoch_;
  rows_.clear();
  for (auto& tokens : cached_) tokens.clear();
  try {
    model_.session().synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it concerns results that nobody reads.
  }
}

void Generator::reset() { abandon(); }

void Generator::start(Prompts prompts, const GenerationOptions& options) {
  const Generation& limits = model_.limits();
  check_options(options);
  check_prompts(limits, prompts, options.max_new_tokens);
  GenerationConfig config = read_config(limits, options.config);
  const auto processing = plan_processing(limits, config, prompts, options);
  stop();
  options_ = options;
  config_ = std::move(config);
  processes_logits_ = processing.has_value();
  guarded([&] {
    if (processing) model_.configure(*processing);
    if (options.temperature > 0) {
      model_.configure(options.temperature, options.top_p,
                       options.top_k < limits.vocabulary ? options.top_k : 0, options.seed);
    }
    prefill(prompts);
    queued_ = delivered_ = 0;
    tokens_.resize(prompts.size());
    for (size_t row = 0; row < prompts.size(); ++row) {
      rows_.push_back({std::ssize(prompts[row])});
      std::fill_n(&slot(row, 0), options.max_new_tokens, kPending);
    }
    queue_step();
  });
}

std::span<const int64_t> Generator::next() {
  if (std::ranges::all_of(rows_, &Row::ended)) return {};
  interrupt_();
  guarded([&] {
    queue_ahead();
    await_tokens();
    deliver();
  });
  return tokens_;
}

void Generator::stop() {
  ++epoch_;
  if (rows_.empty()) return;
  guarded([&] { model_.session().synchronize(); });
  // All but the last token went on to be decoded, even those past the end of their row.
  for (size_t row = 0; row < rows_.size(); ++row) {
    for (int64_t step = 0; step + 1 < queued_; ++step)
      cached_[row].push_back(int64_t{slot(row, step)});
  }
  rows_.clear();
}

std::vector<float> Generator::logits(Prompts prompts) {
  check_prompts(model_.limits(), prompts, 0);
  stop();
  bool one_new_token = true;
  for (size_t row = 0; row < prompts.size(); ++row) {
    one_new_token &= shared_prefix(row, prompts[row]) + 1 == std::ssize(prompts[row]);
  }
  return guarded([&] {
    one_new_token ? decode_last(prompts) : prefill(prompts);
    return model_.logits(std::ssize(prompts));
  });
}

int64_t Generator::shared_prefix(size_t row, std::span<const int64_t> prompt) const {
  return std::ranges::mismatch(prompt, cached_[row]).in1 - prompt.begin();
}

void Generator::prefill(Prompts prompts) {
  const size_t rows = prompts.size();
  int64_t longest = 0;
  for (size_t row = 0; row < rows; ++row) {
    // The last token always runs, for its logits.
    const int64_t length = std::ssize(prompts[row]);
    cached_[row].resize(std::min(shared_prefix(row, prompts[row]), length - 1));
    longest = std::max<int64_t>(longest, length - std::ssize(cached_[row]));
  }
  const int64_t chunk = model_.limits().chunk;
  for (int64_t left = longest; left > 0; left -= chunk) {
    interrupt_();
    const int64_t width = std::min((left + kWidthStep - 1) / kWidthStep * kWidthStep, chunk);
    std::vector<int32_t> ids(rows * width), start(rows), count(rows);
    for (size_t row = 0; row < rows; ++row) {
      const auto rest = std::span(prompts[row]).subspan(cached_[row].size());
      if (rest.empty()) continue;
      start[row] = static_cast<int32_t>(cached_[row].size());
      count[row] = static_cast<int32_t>(std::min<int64_t>(std::ssize(rest), width));
      std::copy_n(rest.begin(), count[row], &ids[row * width]);
    }
    model_.prefill(ids, start, count);
    for (size_t row = 0; row < rows; ++row) {
      std::copy_n(&ids[row * width], count[row], std::back_inserter(cached_[row]));
    }
  }
}

void Generator::decode_last(Prompts prompts) {
  std::vector<int32_t> tokens, positions;
  for (const auto& prompt : prompts) {
    tokens.push_back(static_cast<int32_t>(prompt.back()));
    positions.push_back(static_cast<int32_t>(prompt.size() - 1));
  }
  model_.force(tokens, positions);
  model_.decode(std::ssize(prompts));
  std::ranges::copy(prompts, cached_.begin());
}

// The first token comes from the logits that prefill left.
void Generator::queue_step() {
  const int64_t rows = std::ssize(rows_);
  if (queued_ > 0) {
    model_.decode(rows);
    decoded_rows_ = rows;
  }
  if (processes_logits_) model_.process();
  options_.temperature > 0 ? model_.sample(rows) : model_.greedy(rows);
  ++queued_;
}

void Generator::queue_ahead() {
  const int64_t ahead = model_.asynchronous() ? kStepsAhead : 0;
  while (queued_ < std::min(delivered_ + 1 + ahead, options_.max_new_tokens)) {
    // The first token waits neither for a graph to be captured nor for later steps to be queued.
    if (delivered_ == 0 && (decoded_rows_ != std::ssize(rows_) || arrived())) return;
    queue_step();
  }
}

volatile int32_t& Generator::slot(size_t row, int64_t step) const {
  return model_.log(static_cast<int64_t>(row), rows_[row].prompt_length + step);
}

bool Generator::arrived() const {
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (slot(row, delivered_) == kPending) return false;
  }
  return true;
}

void Generator::await_tokens() {
  const auto patience = std::chrono::steady_clock::now() + kSpinTime;
  while (!arrived()) {
    if (std::chrono::steady_clock::now() < patience) continue;
    if (model_.session().idle() && !arrived()) {
      model_.session().synchronize();  // An index out of range would be the better explanation.
      fail("The program is malformed: it did not log new token ", delivered_, ".");
    }
    interrupt_();
    std::this_thread::sleep_for(kSleepTime);
  }
  // Metal goes on after a step that has failed, and a token from stale logits must not get out.
  if (model_.session().program().device().info().uses_host_memory) model_.session().idle();
}

void Generator::deliver() {
  const Generation& limits = model_.limits();
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (rows_[row].ended) {
      tokens_[row] = config_.pad_token;
      continue;
    }
    const int64_t token = tokens_[row] = slot(row, delivered_);
    if (token < 0 || token >= limits.vocabulary) {
      fail("The model chose ", token, ", which is not a token: its logits may have overflowed.\n",
           "Compile with a wider dtype.");
    }
    rows_[row].ended = delivered_ + 1 == options_.max_new_tokens ||
                       std::ranges::count(config_.end_tokens, token) > 0;
  }
  ++delivered_;
}

}  // namespace fuseline
