// A checkpoint's generation_config, as transformers means it, under the overrides of one call.
#pragma once

#include "core/plan.h"

namespace fuseline {

struct GenerationConfig {
  std::vector<int64_t> end_tokens;
  int64_t pad_token = 0;

  float repetition_penalty = 1;
  std::vector<int64_t> suppress_tokens, begin_suppress_tokens;
  std::vector<int64_t> forced_bos_tokens, forced_eos_tokens;
  std::optional<int64_t> min_new_tokens;  // If it is set, `min_length` does not count.
  int64_t min_length = 0;
  int64_t no_repeat_ngram_size = 0;
  float min_p = 0;

  // As OpenAI means them. The penalties count the reply's tokens, and not the prompt's.
  float presence_penalty = 0, frequency_penalty = 0;
  std::vector<std::pair<int64_t, float>> logit_bias;

  enum class EarlyStopping { Heuristic, Always, Never };  // transformers' False, True and "never"
  int64_t num_beams = 1;
  float length_penalty = 1;
  bool renormalize_logits = false;  // It changes no choice of one token, only a beam's score.
  EarlyStopping early_stopping = EarlyStopping::Heuristic;

  // How an encoder-decoder's reply begins. A language that is to be detected is `kDetected`.
  static constexpr int64_t kDetected = -1;
  std::vector<int64_t> decoder_prompt, languages;
};

// `overrides` is a JSON object, in which null turns a setting off. Throws BadInput, naming the
// setting, if one is unknown, is out of range, or is on and not implemented.
GenerationConfig read_config(const Generation& model, std::string_view overrides);

}  // namespace fuseline
