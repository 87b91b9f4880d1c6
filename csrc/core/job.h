#pragma once

#include <chrono>
#include <exception>

#include "core/extra_inputs.h"
#include "core/language_model.h"

namespace fuseline {

enum class Finish { None, Stop, Length, Cancelled, Failed };

// What a draft did for a job.
struct Speculation {
  int64_t steps = 0, proposed = 0, accepted = 0;  // The steps are those that checked a proposal.
};

// A request, as the token loop runs it: one prompt, or a batch of them that advance together. A
// row that has ended runs on until the last has.
class Job {
 public:
  // Throws BadInput for anything that it could not run, and runs nothing. An encoder-decoder that
  // gets no prompts begins its replies in its own way.
  Job(const LanguageModel& model, Prompts prompts, GenerationOptions given);

  int64_t rows() const { return std::ssize(sequences); }
  bool has_ended() const { return finish != Finish::None; }
  bool searches() const { return config.num_beams > 1; }
  bool processes_on_host() const {
    return config.no_repeat_ngram_size > 0 || options.processor || searches();
  }
  // Whether its next choice needs the host to have seen its last token.
  bool waits_for_host() const { return options.constraint || processes_on_host(); }
  bool is_settled() const { return delivered == queued; }

  // Of the token that a step chooses. Steps count from 0.
  int64_t position(int64_t row, int64_t step) const { return prompt_lengths[row] + step; }
  // How many more can be queued before one that takes a text past the rotary embedding's switch.
  int64_t steps_until_switch() const;
  // A row's prompt as steps take it, and so many of its new tokens.
  std::vector<int64_t> fed_text(int64_t row, int64_t new_tokens) const;

  // Each row's language is the one that has the highest logit.
  void set_languages(std::span<const float> logits);
  // With the pad token after an end token.
  Texts replies() const;
  // For the next step, once it is settled, unless it has that mask or no constraint.
  void make_mask();
  void process_on_host(Prompts replies, std::span<float> scores) const;
  // Takes a token for each row. One that has ended gives the pad token in its place.
  void deliver(std::vector<Token> tokens);
  // Whether each row has its end token, or all have their length.
  Finish outcome() const;

  const Generation& limits;
  GenerationOptions options;
  GenerationConfig config;
  std::optional<Processing> processing;
  std::vector<Sequence> sequences;  // What is prefilled.
  std::vector<int64_t> prompt_lengths;
  std::optional<size_t> language_position;  // Until the languages are known.

  bool is_prefilled = false, is_configured = false;
  bool is_forgotten = false;          // Whether it is to leave nothing in its slots.
  int64_t queued = 0, delivered = 0;  // Steps.
  int64_t last_turn = 0;
  // Each prompt and the tokens that were delivered. A row that has ended repeats its last.
  Texts texts;
  std::vector<int64_t> reply_lengths;
  std::vector<bool> is_live;
  std::vector<uint32_t> mask;
  int64_t masked = -1;  // The step that it is for.
  std::chrono::steady_clock::duration slowest_mask{};

  std::vector<Token> output;  // A token for each row, step after step, until somebody takes them.
  Finish finish = Finish::None;
  std::exception_ptr error;
  int64_t cached_tokens = 0;
  Speculation speculation;
};

// How an encoder-decoder begins its reply to each source. A language that has yet to be detected
// is `kDetected`.
Texts decoder_prompts(const LanguageModel& model, const NamedTensors& inputs,
                      const GenerationConfig& config);

}  // namespace fuseline
