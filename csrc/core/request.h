// What a generation is asked for, and the checks that it passes before anything is launched.
#pragma once

#include <functional>
#include <map>

#include "core/plan.h"

namespace fuseline {

// The token ids of each row, with no padding.
using Prompts = std::span<const std::vector<int64_t>>;
using Texts = std::vector<std::vector<int64_t>>;
// What a model takes beside its prompts, by transformers' names. They are dense, and on the host.
using NamedTensors = std::map<std::string, Tensor, std::less<>>;
// Changes the scores [row, token] of what follows each reply so far. Each prompt has as many of the
// replies, side by side.
using LogitsProcessor =
    std::function<void(Prompts prompts, Prompts replies, std::span<float> scores)>;

// Says which tokens may come next.
struct Constraint {
  // The mask comes as zeros. Bit `i % 32` of word `i / 32` allows token `i`.
  std::function<void(std::span<uint32_t> mask)> fill;
  std::function<void(int64_t token)> accept;
};

constexpr int64_t kMaxTopTokens = 20;

struct Token {
  int64_t id = 0;
  // If they were asked for. They are the model's own, before any setting has changed them.
  std::optional<float> logprob;
  std::vector<std::pair<int64_t, float>> top;
};

struct GenerationOptions {
  int64_t max_new_tokens = 64;
  float temperature = 0;  // Zero takes the likeliest token.
  int64_t top_k = 0;      // Zero keeps all.
  float top_p = 1;
  int64_t seed = 0;
  std::string config = "{}";  // Settings in place of the checkpoint's, as JSON.
  // The ids that were masked out of each prompt, if any were.
  Texts padding;
  NamedTensors inputs;  // They are copied.
  LogitsProcessor processor;
  std::optional<int64_t> logprobs;  // How many of the likeliest tokens come with each.
  std::optional<Constraint> constraint;
  bool is_single = false;  // Whether a batch is refused, as it is with either of those two.
};

void check_ids(const Generation& limits, std::span<const int64_t> ids, const std::string& name);
void check_options(const GenerationOptions& options);
std::string name_of_prompt(Prompts prompts, size_t row);
// Each prompt must leave room for `new_tokens`.
void check_lengths(const Generation& limits, Prompts prompts, int64_t new_tokens);

}  // namespace fuseline
