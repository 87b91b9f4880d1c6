#pragma once

#include <deque>

#include "core/beam_decoder.h"
#include "core/caches.h"
#include "core/drafter.h"

namespace fuseline {

// The token loop of a language model, for any number of jobs. A step decodes the last token of each
// and chooses the next. It reads its tokens and positions from the device's memory, so on a GPU a
// few steps are always queued, and the host only watches the log fill. That queue runs dry when a
// job joins or leaves, or a chunk of a prompt takes its turn between two steps.
//
// A choice is a function of a row's logits, settings and position. No row's bits depend on the
// others or on its slot, and no prompt's on where it was cut. Each job therefore gets the tokens
// that it would get alone.
//
// For the same reason, a step can check a drafter's guesses as further rows of a job that is alone.
// Up to the first wrong guess, the tokens are those that single steps would have given. The texts
// of a batch advance together, as far as all their guesses were right.
//
// One thread at a time may use it, and nothing else may use its session. It stays usable after
// any exception, unless the device itself has failed.
class Generator {
 public:
  using JobPtr = std::shared_ptr<Job>;

  explicit Generator(const std::shared_ptr<Session>& session,
                     LanguageModel::Role role = LanguageModel::Role::Model);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator();

  const LanguageModel& model() const { return model_; }

  // Jobs get their slots in this order.
  void add(JobPtr job) { waiting_.push_back(std::move(job)); }
  // Queues what it can, and waits for the oldest step. What goes wrong ends the jobs that it
  // concerns, so this throws only what `poll` does, which is called in long waits.
  void advance(const Poll& poll);
  // Its slots keep the tokens of so many steps.
  void cancel(Job& job, int64_t steps);
  // Runs a job to its end, and throws its error.
  void run(const JobPtr& job, const Poll& poll);
  // No later job reuses what the caches hold, or what the present ones add to them.
  void forget();

  // These two need it to have no other job.
  // What follows each prompt, as float32[rows, vocabulary]. If every prompt adds one token to its
  // row's cache, they come from the decode method.
  std::vector<float> logits(Prompts prompts, const NamedTensors& inputs, const Poll& poll);
  // What follows each of their tokens: for each prompt, float32[length, vocabulary].
  std::vector<std::vector<float>> all_logits(Prompts prompts, const NamedTensors& inputs,
                                             const Poll& poll);

 private:
  using Batch = std::vector<JobPtr>;

  // A choice that has been queued. With a proposal, its one job has a row for each guess too.
  struct Choice {
    Batch batch;
    std::vector<int64_t> proposal;
  };

  const Generation& limits() const { return model_.limits(); }
  template <class Work>
  void on_behalf_of(Job& job, const Work& work);
  template <class Work>
  auto alone(const Work& work);
  void end(Job& job, Finish finish, int64_t steps = INT64_MAX);
  void abandon(const std::exception_ptr& error);

  std::vector<int64_t> free_slots() const;
  void admit();
  bool queue(const Poll& poll);
  Batch next_batch() const;
  bool prefill(const JobPtr& job);
  bool feed(Job& job);
  void configure(Job& job);
  bool decode(const Batch& batch, const Poll& poll);
  void decode_rows(int64_t rows);
  void make_masks();
  void force(const Batch& batch);
  bool choose();
  void process(int64_t rows);
  void search(Job& job);

  void expect(const Job& job, int64_t step) const;
  bool arrived(const Choice& choice) const;
  void await(const Choice& choice, const Poll& poll) const;
  void retire(const Poll& poll);
  void deliver(Job& job);

  int64_t room_for_guesses(const Job& job) const;
  void consider_draft(const JobPtr& job);
  int64_t accept(Job& job, std::span<const int64_t> proposal);

  std::vector<Sequence> sequences_for(Prompts prompts, const NamedTensors& inputs,
                                      const Poll& poll);
  void load(Sequences sequences, const Poll& poll);

  LanguageModel model_;
  bool is_draft_;
  Caches caches_;  // A job's new tokens join them when it ends.
  std::unique_ptr<Drafter> drafter_;

  std::deque<JobPtr> waiting_;
  Batch running_;
  std::map<const Job*, BeamDecoder> beams_;
  std::deque<Choice> choices_;
  Choice next_;                 // The jobs whose rows the device has, in their order.
  bool has_logits_ = false;     // Whether those wait for their choice.
  bool has_prefilled_ = false;  // Since the last decode step.
  int64_t turns_ = 0;
  int64_t decoded_rows_ = 0;  // In the latest decode step, whose graph is therefore at hand.

  std::weak_ptr<Job> drafted_;  // The job that the drafter has learned about.
  bool is_hopeful_ = false;
};

}  // namespace fuseline
