#pragma once

#include "core/drafter.h"
#include "core/error.h"
#include "core/extra_inputs.h"
#include "core/request.h"

namespace fuseline {

// The token loop of a language model. A step reads its token and position from the device's
// memory, so on a GPU a few steps are always queued, and the host only watches the log fill.
//
// With a drafter, the loop may instead let that queue run dry, and run a step with more rows: each
// text's last token, and the guesses at its next ones. A choice is a function of a row's logits,
// slot and position, and no row's bits depend on the others. So up to the first wrong guess, the
// tokens are those that single steps would have given, sampled or not. The texts of a batch
// advance together, as far as all their guesses were right.
//
// A beam search, and processing that has to see the texts, wait for the logits of each step.
//
//   generator.start(prompts, {.max_new_tokens = 100});
//   for (auto tokens = generator.next(); !tokens.empty(); tokens = generator.next()) show(tokens);
//
// One thread at a time may use it, and nothing else may use its session. It stays usable after
// any exception, unless the device itself has failed.
class Generator {
 public:
  // Of the latest generation.
  struct Speculation {
    int64_t steps = 0, proposed = 0, accepted = 0;  // The steps are those that checked a proposal.
  };

  // `interrupt` is called between chunks and tokens and in long waits. It may throw.
  explicit Generator(
      const std::shared_ptr<Session>& session, std::function<void()> interrupt = [] {},
      LanguageModel::Role role = LanguageModel::Role::Model);
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator() { abandon(); }

  // How an encoder-decoder begins its reply to each source. It may have to detect their languages.
  Texts decoder_prompts(const NamedTensors& inputs, std::string_view config);

  // Replaces the generation in progress, and prefills what each row's cache lacks of its prompt.
  // A beam search runs to its end here. A request that is refused changes nothing.
  void start(Prompts prompts, const GenerationOptions& options);
  // The next token of each row, valid until the next call; or none, once all rows have ended.
  // A row gives its end token, and the pad token from then on.
  std::span<const int64_t> next();
  // Ends the generation, and waits for the steps that were queued.
  void stop();
  // Also forgets what the caches hold.
  void reset();

  // What follows each prompt, as float32[rows, vocabulary]. If every prompt adds one token to its
  // row's cache, they come from the decode method.
  std::vector<float> logits(Prompts prompts, const NamedTensors& inputs = {});
  // What follows each of their tokens: for each prompt, float32[length, vocabulary].
  std::vector<std::vector<float>> all_logits(Prompts prompts, const NamedTensors& inputs = {});

  // Changes whenever a generation is stopped or replaced.
  int64_t epoch() const { return epoch_; }
  const Generation& limits() const { return model_.limits(); }
  const Speculation& speculation() const { return speculation_; }

 private:
  struct Row {
    int64_t prompt_length = 0;
    int64_t reply_length = 0;  // So far.
    bool ended = false;
  };

  template <class Work>
  auto guarded(const Work& work);
  void abandon() noexcept;

  Texts checked(Prompts prompts, const NamedTensors& inputs, int64_t new_tokens) const;
  void check_search(Prompts fed, const GenerationOptions& options,
                    const GenerationConfig& config) const;
  void load(const NamedTensors& inputs, Prompts fed);

  bool processes_on_host() const;
  void process_on_host(Prompts replies, std::span<float> scores) const;
  void search();

  int64_t steps_until_switch() const;
  void switch_caches();
  void choose(int64_t rows);
  void queue_step();
  void queue_ahead();
  volatile int32_t& logged(size_t row, int64_t step) const;
  bool arrived(int64_t step) const;
  void await_tokens(int64_t step);
  void deliver();

  bool speculate();
  void check(std::span<const int64_t> proposal);
  void resume(std::span<const int64_t> proposal);

  LanguageModel model_;
  std::function<void()> interrupt_;
  bool is_draft_;
  std::unique_ptr<Drafter> drafter_;
  Caches caches_;  // The tokens of the generation in progress join them at `stop`.
  ExtraInputs extra_;
  int64_t epoch_ = 0;
  int64_t decoded_rows_ = 0;  // In the latest decode step, whose graph is therefore at hand.

  // The generation in progress. There is none if it has no rows.
  std::vector<Row> rows_;
  GenerationOptions options_;
  GenerationConfig config_;
  std::optional<Processing> processing_;
  int64_t queued_ = 0, delivered_ = 0;  // Tokens of each row.
  std::vector<int64_t> tokens_;
  // Each prompt and the tokens that were delivered. A row that has ended repeats its last.
  Texts texts_;
  Texts fed_;       // The prompts as the steps took them.
  Texts searched_;  // The tokens of a beam search that are still to be given, a step each, last
                    // first.
  bool has_guessed_ = false;  // Whether the device's rows, marks and log may hold wrong guesses.
  Speculation speculation_;
};

}  // namespace fuseline
