#pragma once

#include "core/error.h"
#include "core/language_model.h"
#include "core/request.h"

namespace fuseline {

// The token loop of a language model. A step reads its token and position from the device's
// memory, so on a GPU a few steps are always queued, and the host only watches the log fill.
//
//   generator.start(prompts, {.max_new_tokens = 100});
//   for (auto tokens = generator.next(); !tokens.empty(); tokens = generator.next()) show(tokens);
//
// One thread at a time may use it, and nothing else may use its session. It stays usable after
// any exception, unless the device itself has failed.
class Generator {
 public:
  // `interrupt` is called between chunks and tokens and in long waits. It may throw.
  explicit Generator(std::shared_ptr<Session> session, std::function<void()> interrupt = [] {});
  Generator(const Generator&) = delete;
  Generator& operator=(const Generator&) = delete;
  ~Generator() { abandon(); }

  // Replaces the generation in progress, and prefills what each row's cache lacks of its prompt.
  // A request that is refused changes nothing.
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
  std::vector<float> logits(Prompts prompts);

  // Changes whenever a generation is stopped or replaced.
  int64_t epoch() const { return epoch_; }

 private:
  struct Row {
    int64_t prompt_length = 0;
    bool ended = false;
  };

  template <class Work>
  auto guarded(const Work& work);
  void abandon() noexcept;

  int64_t shared_prefix(size_t row, std::span<const int64_t> prompt) const;
  void prefill(Prompts prompts);
  void decode_last(Prompts prompts);

  void queue_step();
  void queue_ahead();
  volatile int32_t& slot(size_t row, int64_t step) const;
  bool arrived() const;
  void await_tokens();
  void deliver();

  LanguageModel model_;
  std::function<void()> interrupt_;
  // For each row, the tokens in its cache. Those of the generation in progress join at `stop`.
  std::vector<std::vector<int64_t>> cached_;
  int64_t epoch_ = 0;
  int64_t decoded_rows_ = 0;  // In the latest decode step, whose graph is therefore at hand.

  // The generation in progress. There is none if it has no rows.
  std::vector<Row> rows_;
  GenerationOptions options_;
  GenerationConfig config_;
  bool processes_logits_ = false;
  int64_t queued_ = 0, delivered_ = 0;  // Tokens of each row.
  std::vector<int64_t> tokens_;
};

}  // namespace fuseline
