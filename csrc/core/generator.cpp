#include "core/generator.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <numeric>
#include <thread>
#include <utility>

#include "core/error.h"

namespace fuseline {
namespace {

using namespace std::chrono_literals;

// Enough to cover a hiccup of the host. Each is wasted when an end token comes.
constexpr int64_t kStepsAhead = 3;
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
      caches_(model_, interrupt_),
      extra_(model_, caches_, interrupt_) {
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
  searched_.clear();
  caches_.clear();
  extra_.forget();
  if (drafter_) drafter_->reset();
  try {
    model_.session().synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it concerns results that nobody reads.
  }
}

void Generator::reset() { abandon(); }

Texts Generator::checked(Prompts prompts, const NamedTensors& inputs, int64_t new_tokens) const {
  Texts fed = extra_.feed(inputs, prompts);
  check_lengths(limits(), fed, new_tokens);
  for (size_t row = 0; row < prompts.size(); ++row) {
    check_ids(limits(), prompts[row], name_of_prompt(prompts, row));
  }
  return fed;
}

void Generator::load(const NamedTensors& inputs, Prompts fed) {
  stop();
  guarded([&] { extra_.load(inputs, fed); });
}

Texts Generator::decoder_prompts(const NamedTensors& inputs, std::string_view config) {
  if (!limits().source) fail<BadInput>("The model has no encoder, so it needs a prompt.");
  const GenerationConfig own = read_config(limits(), config);
  Texts prompts(extra_.sources(inputs), own.decoder_prompt);
  const auto& prompt = own.decoder_prompt;
  const auto place = std::ranges::find(prompt, GenerationConfig::kDetected);
  if (place == prompt.end()) return prompts;
  check_ids(limits(), own.languages, "The list of languages");
  if (own.languages.empty()) fail<BadInput>("The model has no languages to choose from.");
  const auto scores = logits(Texts(prompts.size(), {prompt.begin(), place}), inputs);
  for (size_t row = 0; row < prompts.size(); ++row) {
    const auto score = [&](int64_t token) { return scores[row * limits().vocabulary + token]; };
    prompts[row][place - prompt.begin()] = std::ranges::max(own.languages, {}, score);
  }
  return prompts;
}

void Generator::start(Prompts prompts, const GenerationOptions& options) {
  const Generation& limits = model_.limits();
  check_options(options);
  Texts fed = checked(prompts, options.inputs, options.max_new_tokens);
  GenerationConfig config = read_config(limits, options.config);
  if (config.num_beams > 1) check_search(fed, options, config);
  Texts texts = prompts.empty() ? fed : Texts(prompts.begin(), prompts.end());
  auto processing = plan_processing(limits, config, texts, options);
  load(options.inputs, fed);
  options_ = options;
  config_ = std::move(config);
  processing_ = std::move(processing);
  texts_ = std::move(texts);
  fed_ = std::move(fed);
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
    const auto lacking = caches_.lacking(fed_);
    const bool is_near = std::reduce(lacking.begin(), lacking.end()) <= limits.step_rows;
    is_draft_&& is_near ? caches_.decode(fed_) : caches_.prefill(fed_);
    caches_.release();
    if (config_.num_beams > 1) return search();
    queued_ = delivered_ = 0;
    tokens_.resize(fed_.size());
    for (size_t row = 0; row < fed_.size(); ++row) {
      rows_.push_back({std::ssize(fed_[row])});
      std::fill_n(&logged(row, 0), options.max_new_tokens, kPending);
    }
    queue_step();
  });
}

std::span<const int64_t> Generator::next() {
  if (!searched_.empty()) {
    tokens_ = std::move(searched_.back());
    searched_.pop_back();
    return tokens_;
  }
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
  searched_.clear();
  options_.processor = nullptr;
  if (rows_.empty()) return;
  guarded([&] { model_.session().synchronize(); });
  // Steps that ran ahead have decoded more. But prefill gives a token other bits, so how far they
  // got must not decide which of the two the next prompt's cache is from.
  for (size_t row = 0; row < rows_.size(); ++row) {
    const auto reply = std::span(texts_[row]).subspan(rows_[row].prompt_length);
    for (int64_t step = 0; step + 1 < rows_[row].reply_length; ++step) {
      fed_[row].push_back(reply[step]);
    }
    caches_.extend(row, fed_[row]);
  }
  rows_.clear();
}

std::vector<float> Generator::logits(Prompts prompts, const NamedTensors& inputs) {
  const Texts fed = checked(prompts, inputs, 0);
  load(inputs, fed);
  return guarded([&] {
    caches_.adds_one_token(fed) ? caches_.decode(fed) : caches_.prefill(fed);
    return model_.logits(std::ssize(fed));
  });
}

std::vector<std::vector<float>> Generator::all_logits(Prompts prompts, const NamedTensors& inputs) {
  const Texts fed = checked(prompts, inputs, 0);
  load(inputs, fed);
  std::vector<std::vector<float>> found(fed.size());
  for (size_t row = 0; row < fed.size(); ++row) {
    found[row].resize(fed[row].size() * limits().vocabulary);
    // Without slots, a row is its own.
    guarded([&] { caches_.score(limits().step_rows > 1 ? row : 0, fed[row], found[row]); });
  }
  return found;
}

bool Generator::processes_on_host() const {
  return config_.no_repeat_ngram_size > 0 || options_.processor;
}

// Each prompt has as many of the replies, side by side.
void Generator::process_on_host(Prompts replies, std::span<float> scores) const {
  const size_t vocabulary = limits().vocabulary;
  for (size_t n = 0; n < replies.size(); ++n) {
    const size_t row = n / (replies.size() / fed_.size());
    const auto own = scores.subspan(n * vocabulary, vocabulary);
    std::vector<int64_t> text = texts_[row];
    text.resize(fed_[row].size());
    if (row < options_.padding.size()) {  // transformers counts it as text.
      text.insert(text.begin(), options_.padding[row].begin(), options_.padding[row].end());
    }
    text.insert(text.end(), replies[n].begin(), replies[n].end());
    ban_repeats(text, config_.no_repeat_ngram_size, own);
    if (processing_) processing_->apply(row, replies[n], own);
  }
  if (options_.processor) options_.processor(replies, scores);
}

void Generator::choose(int64_t rows) {
  if (processes_on_host()) {
    Texts replies(rows);
    for (int64_t row = 0; row < rows; ++row) {
      replies[row].assign(texts_[row].begin() + rows_[row].prompt_length, texts_[row].end());
      std::fill(replies[row].begin() + rows_[row].reply_length, replies[row].end(),
                config_.pad_token);
    }
    std::vector<float> scores = model_.logits(rows);
    process_on_host(replies, scores);
    model_.set_logits(scores);
  } else if (processing_) {
    model_.process(rows);
  }
  options_.temperature > 0 ? model_.sample(rows) : model_.greedy(rows);
}

// How many more can be queued before one that takes a text past the rotary embedding's switch.
int64_t Generator::steps_until_switch() const {
  int64_t least = INT32_MAX;
  for (const Row& row : rows_) {
    const int64_t room = limits().rotary_switch.value_or(0) - row.prompt_length;
    if (room >= 0 && room + 1 >= queued_) least = std::min(least, room + 1 - queued_);
  }
  return least;
}

// In place of a decode step. The text that crosses runs again from its start.
void Generator::switch_caches() {
  Texts texts = fed_;
  for (size_t row = 0; row < texts.size(); ++row) {
    auto& text = texts[row];
    text.insert(text.end(), texts_[row].begin() + std::ssize(text), texts_[row].end());
    caches_.extend(row, std::span(text).first(text.size() - 1));
  }
  caches_.prefill(texts);
  caches_.release();
}

// The first token comes from the logits that prefill left.
void Generator::queue_step() {
  const int64_t rows = std::ssize(rows_);
  if (has_guessed_) resume({});
  if (steps_until_switch() == 0) {
    switch_caches();
  } else if (queued_ > 0) {
    model_.decode(rows);
    decoded_rows_ = rows;
  }
  choose(rows);
  ++queued_;
}

void Generator::queue_ahead() {
  const int64_t ahead = model_.asynchronous() && !processes_on_host() ? kStepsAhead : 0;
  while (queued_ < std::min(delivered_ + 1 + ahead, options_.max_new_tokens)) {
    // The first token waits neither for a graph to be captured nor for later steps to be queued.
    if (delivered_ == 0 && (decoded_rows_ != std::ssize(rows_) || arrived(0))) return;
    if (delivered_ < queued_ && steps_until_switch() == 0) return;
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
  const int64_t most = std::min({limits().step_rows / rows, options_.max_new_tokens - queued_,
                                 steps_until_switch()}) -
                       1;
  if (!drafter_ || delivered_ == 0 || most < 1 || processes_on_host()) return false;
  if (texts_[0][0] < 0) return false;  // Embeddings are no text to guess from.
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
