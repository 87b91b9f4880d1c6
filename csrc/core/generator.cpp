#include "core/generator.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <thread>
#include <utility>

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

Generator::Generator(const std::shared_ptr<Session>& session, std::function<void()> interrupt,
                     LanguageModel::Role role)
    : model_(session, role),
      interrupt_(std::move(interrupt)),
      is_draft_(role == LanguageModel::Role::Draft),
      cached_(model_.limits().max_batch) {
  if (const auto vocabulary = model_.limits().draft_vocabulary) {
    auto draft = std::make_unique<Generator>(session, interrupt_, LanguageModel::Role::Draft);
    drafter_ = model_drafter(std::move(draft), *vocabulary);
  } else if (model_.limits().looks_up) {
    drafter_ = lookup_drafter();
  }
}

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
  if (drafter_) drafter_->reset();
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
  auto processing = plan_processing(limits, config, prompts, options);
  stop();
  options_ = options;
  config_ = std::move(config);
  processing_ = std::move(processing);
  texts_.assign(prompts.begin(), prompts.end());
  has_guessed_ = false;
  speculation_ = {};
  if (drafter_) drafter_->start(options);
  guarded([&] {
    if (processing_) model_.configure(*processing_);
    if (options.temperature > 0) {
      model_.configure(options.temperature, options.top_p,
                       options.top_k < limits.vocabulary ? options.top_k : 0, options.seed);
    }
    // A draft is a token or two behind. A model's own bits must not turn on how far it is behind.
    const bool is_near = trim_caches(prompts) <= limits.step_rows;
    if (is_draft_ && is_near) {
      decode_rest(prompts);
    } else {
      prefill(prompts);
    }
    queued_ = delivered_ = 0;
    tokens_.resize(prompts.size());
    for (size_t row = 0; row < prompts.size(); ++row) {
      rows_.push_back({std::ssize(prompts[row])});
      std::fill_n(&logged(row, 0), options.max_new_tokens, kPending);
    }
    queue_step();
  });
}

std::span<const int64_t> Generator::next() {
  if (std::ranges::all_of(rows_, &Row::ended)) return {};
  interrupt_();
  guarded([&] {
    if (!speculate()) queue_ahead();
    await_tokens(delivered_);
    deliver();
  });
  return tokens_;
}

void Generator::stop() {
  ++epoch_;
  if (rows_.empty()) return;
  guarded([&] { model_.session().synchronize(); });
  // Steps that ran ahead have decoded more. But prefill gives a token other bits, so how far they
  // got must not decide which of the two the next prompt's cache is from.
  for (size_t row = 0; row < rows_.size(); ++row) {
    for (int64_t step = 0; step + 1 < rows_[row].reply_length; ++step) {
      cached_[row].push_back(texts_[row][rows_[row].prompt_length + step]);
    }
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
    trim_caches(prompts);
    one_new_token ? decode_rest(prompts) : prefill(prompts);
    return model_.logits(std::ssize(prompts));
  });
}

int64_t Generator::shared_prefix(size_t row, std::span<const int64_t> prompt) const {
  return std::ranges::mismatch(prompt, cached_[row]).in1 - prompt.begin();
}

// To what they share with the prompts. Returns how many tokens they then lack in all.
int64_t Generator::trim_caches(Prompts prompts) {
  int64_t lacking = 0;
  for (size_t row = 0; row < prompts.size(); ++row) {
    // The last token always runs, for its logits.
    const int64_t length = std::ssize(prompts[row]);
    cached_[row].resize(std::min(shared_prefix(row, prompts[row]), length - 1));
    lacking += length - std::ssize(cached_[row]);
  }
  return lacking;
}

void Generator::prefill(Prompts prompts) {
  const size_t rows = prompts.size();
  int64_t longest = 0;
  for (size_t row = 0; row < rows; ++row) {
    longest = std::max<int64_t>(longest, std::ssize(prompts[row]) - std::ssize(cached_[row]));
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

// The prompts' last tokens take the first rows, whose logits are then chosen from.
void Generator::decode_rest(Prompts prompts) {
  LanguageModel::Rows rows;
  for (int64_t row = 0; row < std::ssize(prompts); ++row) {
    rows.add(prompts[row].back(), std::ssize(prompts[row]) - 1, row);
  }
  for (int64_t row = 0; row < std::ssize(prompts); ++row) {
    for (int64_t n = std::ssize(cached_[row]); n + 1 < std::ssize(prompts[row]); ++n) {
      rows.add(prompts[row][n], n, row);
    }
  }
  model_.force(rows);
  model_.decode(std::ssize(rows.tokens));
  std::ranges::copy(prompts, cached_.begin());
}

void Generator::choose(int64_t rows) {
  if (processing_) model_.process(rows);
  options_.temperature > 0 ? model_.sample(rows) : model_.greedy(rows);
}

// The first token comes from the logits that prefill left.
void Generator::queue_step() {
  const int64_t rows = std::ssize(rows_);
  if (has_guessed_) resume({});
  if (queued_ > 0) {
    model_.decode(rows);
    decoded_rows_ = rows;
  }
  choose(rows);
  ++queued_;
}

void Generator::queue_ahead() {
  const int64_t ahead = model_.asynchronous() ? kStepsAhead : 0;
  while (queued_ < std::min(delivered_ + 1 + ahead, options_.max_new_tokens)) {
    // The first token waits neither for a graph to be captured nor for later steps to be queued.
    if (delivered_ == 0 && (decoded_rows_ != std::ssize(rows_) || arrived(0))) return;
    queue_step();
  }
}

volatile int32_t& Generator::logged(size_t row, int64_t step) const {
  return model_.log(static_cast<int64_t>(row), rows_[row].prompt_length + step);
}

bool Generator::arrived(int64_t step) const {
  for (size_t row = 0; row < rows_.size(); ++row) {
    if (logged(row, step) == kPending) return false;
  }
  return true;
}

void Generator::await_tokens(int64_t step) {
  const auto patience = std::chrono::steady_clock::now() + kSpinTime;
  while (!arrived(step)) {
    if (std::chrono::steady_clock::now() < patience) continue;
    if (model_.session().idle() && !arrived(step)) {
      model_.session().synchronize();  // An index out of range would be the better explanation.
      fail("The program is malformed: it did not log new token ", step, ".");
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
      texts_[row].push_back(texts_[row].back());
      continue;
    }
    const int64_t token = tokens_[row] = logged(row, delivered_);
    if (token < 0 || token >= limits.vocabulary) {
      fail("The model chose ", token, ", which is not a token: its logits may have overflowed.\n",
           "Compile with a wider dtype.");
    }
    texts_[row].push_back(token);
    ++rows_[row].reply_length;
    if (processing_) processing_->marks[row * limits.vocabulary + token] |= Processing::kSeen;
    rows_[row].ended = delivered_ + 1 == options_.max_new_tokens ||
                       std::ranges::count(config_.end_tokens, token) > 0;
  }
  ++delivered_;
}

// Whether the next token needs no more steps to be queued.
bool Generator::speculate() {
  if (has_guessed_ && delivered_ < queued_) return true;
  const int64_t rows = std::ssize(rows_), vocabulary = model_.limits().vocabulary;
  const int64_t most =
      std::min(model_.limits().step_rows / rows, options_.max_new_tokens - queued_) - 1;
  if (!drafter_ || delivered_ == 0 || most < 1) return false;
  Drafter::Texts texts{texts_};
  for (const Row& row : rows_) texts.live.push_back(!row.ended);
  if (!drafter_->is_hopeful(texts)) return false;
  if (delivered_ < queued_) return true;
  std::vector<int64_t> proposal = drafter_->propose(texts, most);
  for (int64_t& token : proposal) token = std::min(token, vocabulary - 1);
  if (!proposal.empty()) check(proposal);
  return !proposal.empty();
}

void Generator::check(std::span<const int64_t> proposal) {
  const int64_t rows = std::ssize(rows_), count = std::ssize(proposal) / rows;
  resume(proposal);
  model_.decode(rows * (count + 1));
  choose(rows * (count + 1));
  for (int64_t n = 0; n <= count; ++n) await_tokens(queued_ + n);
  int64_t right = 0;
  while (right < std::ssize(proposal) &&
         (rows_[right % rows].ended ||
          proposal[right] == logged(right % rows, queued_ + right / rows)))
    ++right;
  const int64_t accepted = right / rows;
  queued_ += accepted + 1;
  drafter_->learn(count, accepted);
  speculation_ = {speculation_.steps + 1, speculation_.proposed + count,
                  speculation_.accepted + accepted};
}

// Gives the device the last token of each text, and then these guesses. All steps are delivered.
void Generator::resume(std::span<const int64_t> proposal) {
  const int64_t rows = std::ssize(rows_);
  LanguageModel::Rows next;
  for (int64_t n = 0; n < rows + std::ssize(proposal); ++n) {
    const auto& text = texts_[n % rows];
    next.add(n < rows ? text.back() : proposal[n - rows], std::ssize(text) - 1 + n / rows,
             n % rows);
  }
  const bool had_guessed = std::exchange(has_guessed_, true);
  model_.force(next);  // Which waits for any step that was interrupted.
  if (had_guessed && processing_) model_.configure(*processing_);
  const int64_t stale = std::min(model_.limits().step_rows, options_.max_new_tokens - queued_);
  for (int64_t row = 0; row < rows; ++row) std::fill_n(&logged(row, queued_), stale, kPending);
  has_guessed_ = !proposal.empty();
}

}  // namespace fuseline
