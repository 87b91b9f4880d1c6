#include "core/generator.h"

#include <algorithm>
#include <chrono>
#include <future>
#include <limits>
#include <numeric>
#include <thread>
#include <utility>

#include "core/error.h"

namespace fuseline {
namespace {

using namespace std::chrono_literals;

// Enough to cover a hiccup of the host. Each is wasted when an end token comes, and a job that
// joins waits for all. Among several jobs, one joins often, and no reader holds the loop up.
constexpr int64_t kStepsAhead = 3, kSharedStepsAhead = 1;
// In the log and in a report, what the device has yet to write.
constexpr int32_t kPending = std::numeric_limits<int32_t>::min();
constexpr float kUnreported = 0.5;
// A sleep overshoots by some 60 µs, which matters only in a wait that is shorter than this.
constexpr auto kSpinTime = 10ms;
constexpr auto kSleepTime = 50us;
constexpr auto kQuickMask = 300us;

int64_t rows_of(std::span<const Generator::JobPtr> batch) {
  int64_t rows = 0;
  for (const auto& job : batch) rows += job->rows();
  return rows;
}

}  // namespace

Generator::Generator(const std::shared_ptr<Session>& session, LanguageModel::Role role)
    : model_(session, role), is_draft_(role == LanguageModel::Role::Draft), caches_(model_) {
  if (const auto vocabulary = limits().draft_vocabulary) {
    auto draft = std::make_unique<Generator>(session, LanguageModel::Role::Draft);
    drafter_ = model_drafter(std::move(draft), *vocabulary);
  } else if (limits().looks_up) {
    drafter_ = lookup_drafter();
  }
}

// A queued prefill reads the model's memory, which goes before the session does.
Generator::~Generator() {
  if (!model_.session().program().device().inherited()) abandon(nullptr);
}

// For work whose failure leaves the other jobs as they were.
template <class Work>
void Generator::on_behalf_of(Job& job, const Work& work) {
  try {
    if (!job.has_ended()) work();
  } catch (...) {
    job.error = std::current_exception();
    end(job, Finish::Failed);
  }
}

// Steps that ran ahead have decoded more than `steps`. But prefill gives a token other bits, so how
// far they got must not decide which of the two the next prompt's cache is from.
void Generator::end(Job& job, Finish finish, int64_t steps) {
  job.finish = finish;
  job.options.processor = nullptr;
  job.options.constraint.reset();
  beams_.erase(&job);
  const auto is_own = [&](const JobPtr& other) { return other.get() == &job; };
  std::erase_if(waiting_, is_own);
  if (std::erase_if(running_, is_own) == 0) return;
  for (int64_t row = 0; row < job.rows(); ++row) {
    const int64_t slot = job.sequences[row].slot;
    if (job.is_forgotten || finish == Finish::Failed) {
      caches_.clear(slot);
    } else if (job.is_prefilled) {
      const int64_t decoded = std::min(job.reply_lengths[row], steps) - 1;
      caches_.extend(slot, job.fed_text(row, std::max<int64_t>(decoded, 0)));
    }
  }
}

void Generator::cancel(Job& job, int64_t steps) {
  if (!job.has_ended()) end(job, Finish::Cancelled, steps);
}

// After an error from the device, nothing is known of what the caches hold.
void Generator::abandon(const std::exception_ptr& error) {
  while (!running_.empty()) {
    const JobPtr job = running_.back();
    job->error = error;
    end(*job, Finish::Failed);
  }
  choices_.clear();
  next_ = {};
  has_logits_ = false;
  forget();
  try {
    model_.session().synchronize();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it concerns results that nobody reads.
  }
}

void Generator::forget() {
  for (const JobPtr& job : running_) job->is_forgotten = true;
  for (const JobPtr& job : waiting_) job->is_forgotten = true;
  for (const int64_t slot : free_slots()) caches_.clear(slot);
  if (drafter_) drafter_->reset();
}

void Generator::advance(const Poll& poll) {
  bool is_polling = false;
  const Poll watched = [&] {
    is_polling = true;
    poll();
    is_polling = false;
  };
  try {
    admit();
    while (queue(watched)) continue;
    if (!choices_.empty()) retire(watched);
  } catch (...) {
    if (is_polling) throw;
    abandon(std::current_exception());
  }
}

void Generator::run(const JobPtr& job, const Poll& poll) {
  add(job);
  try {
    for (; !job->has_ended(); advance(poll)) poll();
  } catch (...) {
    cancel(*job, 0);
    throw;
  }
  if (job->error) std::rethrow_exception(job->error);
}

std::vector<int64_t> Generator::free_slots() const {
  std::vector<int64_t> slots(limits().max_batch);
  std::iota(slots.begin(), slots.end(), 0);
  for (const JobPtr& job : running_) {
    for (const Sequence& sequence : job->sequences) slots[sequence.slot] = -1;
  }
  std::erase(slots, -1);
  return slots;
}

void Generator::admit() {
  while (!waiting_.empty() && (limits().has_slots() || running_.empty())) {
    const std::vector<int64_t> free = free_slots();
    Job& job = *waiting_.front();
    if (std::ssize(free) < job.rows()) return;
    caches_.place(job.sequences, free);
    job.cached_tokens = caches_.reusable(job.sequences[0]);
    caches_.trim(job.sequences);
    running_.push_back(waiting_.front());
    waiting_.pop_front();
  }
}

// Queues half a step, or a chunk. Returns whether more may follow before the host has a look.
bool Generator::queue(const Poll& poll) {
  if (has_logits_) return choose();
  const int64_t ahead = running_.size() > 1 ? kSharedStepsAhead : kStepsAhead;
  if (std::ssize(choices_) > (model_.asynchronous() ? ahead : 0)) return false;
  if (!choices_.empty() && !choices_.back().proposal.empty()) return false;
  const Batch batch = next_batch();
  const auto feeding = std::ranges::find(running_, false, &Job::is_prefilled);
  if (feeding != running_.end() && (batch.empty() || !has_prefilled_)) {
    // A step of its slot's last job would still write to the log.
    return choices_.empty() && prefill(JobPtr(*feeding));
  }
  return !batch.empty() && decode(batch, poll);
}

// Those that have waited longest. More rows than `step_rows` would take kernels with other bits.
Generator::Batch Generator::next_batch() const {
  Batch ready;
  for (const JobPtr& job : running_) {
    const bool goes_on = job->queued < job->options.max_new_tokens && job->steps_until_switch() > 0;
    if (job->is_prefilled && goes_on) ready.push_back(job);
  }
  const auto is_solitary = [](const JobPtr& job) { return job->processes_on_host(); };
  if (rows_of(ready) <= limits().step_rows && std::ranges::none_of(ready, is_solitary)) {
    return ready;
  }
  std::ranges::stable_sort(ready, {}, &Job::last_turn);
  Batch batch{ready[0]};
  for (size_t n = 1; n < ready.size() && !is_solitary(ready[0]); ++n) {
    const bool fits = rows_of(batch) + ready[n]->rows() <= limits().step_rows;
    if (fits && !is_solitary(ready[n])) batch.push_back(ready[n]);
  }
  return batch;
}

bool Generator::prefill(const JobPtr& job) {
  has_prefilled_ = true;
  next_ = {};
  on_behalf_of(*job, [&] {
    const bool is_last = feed(*job);
    if (is_last) job->make_mask();
    model_.session().synchronize();  // Or an index out of range would fail the next step's jobs.
    job->is_prefilled = is_last;
  });
  if (!job->is_prefilled) return false;
  next_.batch = {job};
  if (job->queued > 0) force(next_.batch);  // `process` reads the last token.
  return has_logits_ = true;
}

// Runs a source, a picture or a chunk. Returns whether that has left the job's logits.
bool Generator::feed(Job& job) {
  const Sequences sequences = job.sequences;
  if (caches_.load(sequences)) return false;
  if (!job.is_configured && !job.language_position) configure(job);
  int64_t lacking = 0;
  for (const Sequence& x : sequences) lacking += std::ssize(x.tokens) - caches_.reusable(x);
  // A draft is a token or two behind. A model's own bits must not turn on how far it is behind.
  if (is_draft_ && lacking <= limits().step_rows) {
    caches_.decode(sequences);
  } else if (!caches_.prefill(sequences)) {
    return false;
  }
  if (job.language_position) {
    job.set_languages(model_.logits(job.rows()));
    caches_.trim(sequences);
    return false;
  }
  for (const Sequence& sequence : sequences) caches_.release(sequence.slot);
  return true;
}

void Generator::configure(Job& job) {
  const bool on_device = !job.processes_on_host();
  const Processing* processing = on_device && job.processing ? &*job.processing : nullptr;
  for (int64_t row = 0; row < job.rows(); ++row) {
    const int64_t slot = job.sequences[row].slot;
    model_.set_sampling(slot, row, job.options, job.config.min_p);
    model_.set_processing(slot, row, processing, on_device && job.options.constraint);
  }
  job.is_configured = true;
}

bool Generator::decode(const Batch& batch, const Poll& poll) {
  Job& first = *batch[0];
  const bool drafts = is_hopeful_ && running_.size() == 1 && drafted_.lock() == batch[0];
  const bool stays = batch == next_.batch;
  if ((drafts || !stays) && !std::ranges::all_of(batch, &Job::is_settled)) return false;
  // The first token waits neither for a graph to be captured nor for later steps to be queued.
  if (first.delivered == 0 && !first.is_settled() &&
      (decoded_rows_ != first.rows() || arrived(choices_.front()))) {
    return false;
  }
  std::vector<int64_t> proposal;
  if (const int64_t most = room_for_guesses(first); drafts && most > 0) {
    proposal = drafter_->propose({first.texts, first.is_live}, most, poll);
    for (int64_t& token : proposal) token = std::min(token, limits().vocabulary - 1);
  }
  next_ = {batch, std::move(proposal)};
  if (first.searches()) {
    beams_.at(&first).decode(model_);
  } else {
    if (!stays || !next_.proposal.empty()) force(batch);
    decode_rows(rows_of(batch) + std::ssize(next_.proposal));
    if (next_.proposal.empty()) decoded_rows_ = rows_of(batch);
  }
  ++turns_;
  for (const JobPtr& job : batch) job->last_turn = turns_;
  is_hopeful_ = has_prefilled_ = false;
  return has_logits_ = true;
}

// Where a step takes its caller's thread, it gets another if masks take longer than that costs.
void Generator::decode_rows(int64_t rows) {
  const auto is_slow = [](const JobPtr& job) { return job->slowest_mask > kQuickMask; };
  if (model_.asynchronous() || std::ranges::none_of(next_.batch, is_slow)) {
    return model_.decode(rows);
  }
  auto step = std::async(std::launch::async, [&] { model_.decode(rows); });
  make_masks();
  step.get();
}

void Generator::make_masks() {
  for (const JobPtr& job : next_.batch) on_behalf_of(*job, [&] { job->make_mask(); });
}

// Gives the device the last token of each text, and then the guesses.
void Generator::force(const Batch& batch) {
  LanguageModel::Rows rows;
  for (const JobPtr& job : batch) {
    const int64_t count = job->rows();
    for (int64_t n = 0; n < count + std::ssize(next_.proposal); ++n) {
      const auto& text = job->texts[n % count];
      rows.add(n < count ? text.back() : next_.proposal[n - count],
               std::ssize(text) - 1 + n / count, job->sequences[n % count].slot);
    }
  }
  model_.force(rows);
}

// The device is decoding meanwhile, so a constraint has that long to make its mask.
bool Generator::choose() {
  const Batch& batch = next_.batch;
  const auto any = [&](const auto& holds) {
    return std::ranges::any_of(batch, [&](auto& job) { return !job->has_ended() && holds(*job); });
  };
  if (any([](Job& job) { return job.waits_for_host() && !job.is_settled(); })) return false;
  has_logits_ = false;
  if (!any([](Job&) { return true; })) return true;
  if (batch[0]->searches()) {
    search(*batch[0]);
    return false;
  }
  const int64_t rows = rows_of(batch) + std::ssize(next_.proposal);
  const bool reports = any([](Job& job) { return job.options.logprobs.has_value(); });
  if (reports) model_.normalize(rows);
  process(rows);
  Choice choice{.proposal = std::exchange(next_.proposal, {})};
  for (const JobPtr& job : batch) {
    if (job->has_ended()) continue;
    const int64_t guesses = std::ssize(choice.proposal) / job->rows();
    for (int64_t n = 0; n <= guesses; ++n) expect(*job, job->queued + n);
    ++job->queued;
    choice.batch.push_back(job);
  }
  if (choice.batch.empty()) return true;
  const bool samples = any([](Job& job) { return job.options.temperature > 0; });
  samples ? model_.sample(rows) : model_.greedy(rows);
  if (reports) model_.report(rows);
  if (!choice.proposal.empty()) next_ = {};
  choices_.push_back(std::move(choice));
  return true;
}

void Generator::process(int64_t rows) {
  bool on_device = false;
  make_masks();
  for (const JobPtr& job : next_.batch) {
    if (job->has_ended()) continue;
    if (job->processes_on_host()) {
      std::vector<float> scores = model_.logits(rows);
      on_behalf_of(*job, [&] { job->process_on_host(job->replies(), scores); });
      model_.set_logits(scores);
    } else {
      model_.set_mask(job->sequences[0].slot, job->mask);
      on_device |= job->processing || job->options.constraint;
    }
  }
  if (on_device) model_.process(rows);
}

void Generator::search(Job& job) {
  BeamDecoder& beams = beams_.try_emplace(&job, job).first->second;
  std::vector<float> logits = model_.logits(beams.rows());
  on_behalf_of(job, [&] {
    const Finish finish = beams.advance(std::move(logits));
    if (finish != Finish::None) end(job, finish);
  });
}

void Generator::expect(const Job& job, int64_t step) const {
  for (int64_t row = 0; row < job.rows(); ++row) {
    const int64_t slot = job.sequences[row].slot, position = job.position(row, step);
    model_.log(slot, position) = kPending;
    if (!job.options.logprobs) continue;
    for (volatile float& x : model_.reported(slot, position)) x = kUnreported;
  }
}

// It is the oldest one.
bool Generator::arrived(const Choice& choice) const {
  for (const JobPtr& job : choice.batch) {
    for (int64_t n = 0; n < job->rows() + std::ssize(choice.proposal); ++n) {
      const int64_t row = n % job->rows(), slot = job->sequences[row].slot;
      const int64_t position = job->position(row, job->delivered + n / job->rows());
      if (model_.log(slot, position) == kPending) return false;
      if (!job->options.logprobs) continue;
      for (const volatile float& x : model_.reported(slot, position)) {
        if (x == kUnreported) return false;
      }
    }
  }
  return true;
}

void Generator::await(const Choice& choice, const Poll& poll) const {
  const auto patience =
      std::chrono::steady_clock::now() + (model_.asynchronous() ? kSpinTime : 0ms);
  while (!arrived(choice)) {
    if (std::chrono::steady_clock::now() < patience) continue;
    if (model_.session().idle() && !arrived(choice)) {
      model_.session().synchronize();  // An index out of range would be the better explanation.
      fail("The program is malformed: it did not log new token ", choice.batch[0]->delivered, ".");
    }
    poll();
    std::this_thread::sleep_for(kSleepTime);
  }
  model_.session().check();
}

void Generator::retire(const Poll& poll) {
  await(choices_.front(), poll);
  const Choice choice = std::move(choices_.front());
  choices_.pop_front();
  for (const JobPtr& job : choice.batch) {
    const int64_t last = job->delivered + accept(*job, choice.proposal);
    while (job->delivered <= last && !job->has_ended()) deliver(*job);
    job->delivered = last + 1;
    if (job->has_ended()) continue;
    if (job->is_settled() && job->steps_until_switch() == 0) {
      // In place of a decode step, the text that crosses runs again from its start.
      for (int64_t row = 0; Sequence& sequence : job->sequences) {
        caches_.extend(sequence.slot, job->fed_text(row, job->delivered - 1));
        sequence.tokens = job->fed_text(row++, job->delivered);
      }
      caches_.trim(job->sequences);
      job->is_prefilled = false;
    }
    consider_draft(job);
  }
}

void Generator::deliver(Job& job) {
  std::vector<Token> tokens(job.rows());
  for (int64_t row = 0; row < job.rows(); ++row) {
    const int64_t slot = job.sequences[row].slot, position = job.position(row, job.delivered);
    tokens[row].id = model_.log(slot, position);
    if (!job.options.logprobs) continue;
    const auto report = model_.reported(slot, position);
    tokens[row].logprob = float{report[0]};
    for (int64_t n = 0; n < std::min(*job.options.logprobs, limits().vocabulary); ++n) {
      tokens[row].top.emplace_back(static_cast<int64_t>(report[1 + 2 * n]),
                                   float{report[2 + 2 * n]});
    }
  }
  on_behalf_of(job, [&] { job.deliver(std::move(tokens)); });
  if (!job.has_ended() && job.outcome() != Finish::None) end(job, job.outcome());
}

int64_t Generator::room_for_guesses(const Job& job) const {
  const int64_t left = job.options.max_new_tokens - job.queued;
  return std::min({limits().step_rows / job.rows(), left, job.steps_until_switch()}) - 1;
}

// Embeddings are no text to guess from.
void Generator::consider_draft(const JobPtr& job) {
  is_hopeful_ = false;
  if (!drafter_ || running_.size() > 1 || job->waits_for_host()) return;
  if (is_given(job->texts[0][0]) || room_for_guesses(*job) < 1) return;
  if (drafted_.lock() != job) drafter_->start(*job);
  drafted_ = job;
  is_hopeful_ = drafter_->is_hopeful({job->texts, job->is_live});
}

// How many of each row's guesses were right.
int64_t Generator::accept(Job& job, std::span<const int64_t> proposal) {
  if (proposal.empty() || job.has_ended()) return 0;
  const int64_t rows = job.rows(), count = std::ssize(proposal) / rows;
  const auto is_right = [&](int64_t n) {
    const int64_t row = n % rows, position = job.position(row, job.delivered + n / rows);
    return !job.is_live[row] || proposal[n] == model_.log(job.sequences[row].slot, position);
  };
  int64_t right = 0;
  while (right < std::ssize(proposal) && is_right(right)) ++right;
  const int64_t accepted = right / rows;
  for (int64_t n = 0; job.processing && n < accepted * rows; ++n) {
    const int64_t row = n % rows, token = proposal[n];
    int64_t times = 0;
    if (job.processing->counts()) {
      times = std::ranges::count(std::span(job.texts[row]).subspan(job.prompt_lengths[row]), token);
      for (int64_t other = row; other <= n; other += rows) times += proposal[other] == token;
    }
    const uint8_t mark = job.processing->marks[row * limits().vocabulary + token];
    model_.set_seen(job.sequences[row].slot, token, mark | Processing::kSeen, times);
  }
  job.queued += accepted;
  drafter_->learn(count, accepted);
  Speculation& total = job.speculation;
  total = {total.steps + 1, total.proposed + count, total.accepted + accepted};
  return accepted;
}

template <class Work>
auto Generator::alone(const Work& work) {
  try {
    model_.session().synchronize();
    choices_.clear();
    next_ = {};
    has_logits_ = false;
    return work();
  } catch (const Error&) {
    abandon(nullptr);
    throw;
  }
}

void Generator::load(Sequences sequences, const Poll& poll) {
  caches_.trim(sequences);
  while (caches_.load(sequences)) poll();
}

// Each has the slot of its number.
std::vector<Sequence> Generator::sequences_for(Prompts prompts, const NamedTensors& inputs,
                                               const Poll& poll) {
  std::vector<Sequence> found;
  const auto number = [](std::span<Sequence> all) {
    for (int64_t slot = 0; Sequence& sequence : all) sequence.slot = slot++;
  };
  if (limits().source && prompts.empty()) {
    Job job(model_, {}, {.max_new_tokens = 1, .config = "{}", .inputs = inputs});
    number(job.sequences);
    if (job.language_position) {
      job.set_languages(alone([&] {
        for (load(job.sequences, poll); !caches_.prefill(job.sequences);) poll();
        return model_.logits(job.rows());
      }));
    }
    return std::move(job.sequences);
  }
  number(found = read_sequences(model_.session().program().plan(), limits(), prompts, inputs, 0));
  return found;
}

std::vector<float> Generator::logits(Prompts prompts, const NamedTensors& inputs,
                                     const Poll& poll) {
  const std::vector<Sequence> sequences = sequences_for(prompts, inputs, poll);
  return alone([&] {
    const bool decodes = caches_.adds_one_token(sequences);
    load(sequences, poll);
    if (decodes) caches_.decode(sequences);
    while (!decodes && !caches_.prefill(sequences)) poll();
    return model_.logits(std::ssize(sequences));
  });
}

std::vector<std::vector<float>> Generator::all_logits(Prompts prompts, const NamedTensors& inputs,
                                                      const Poll& poll) {
  std::vector<Sequence> sequences = sequences_for(prompts, inputs, poll);
  if (std::ranges::any_of(sequences, [](auto& x) { return x.inputs && x.inputs->blocks; })) {
    fail<BadInput>("The tokens of the model's pictures see later ones, so they have no logits.");
  }
  std::vector<std::vector<float>> found;
  for (Sequence& sequence : sequences) {
    if (!limits().has_slots()) sequence.slot = 0;  // A row is its own.
    found.emplace_back(sequence.tokens.size() * limits().vocabulary);
    alone([&] {
      load({&sequence, 1}, poll);
      caches_.score(sequence, found.back(), poll);
    });
  }
  return found;
}

}  // namespace fuseline
