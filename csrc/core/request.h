// What a generation is asked for, and the checks that it passes before anything is launched.
#pragma once

#include "core/plan.h"

namespace fuseline {

// The token ids of each row, with no padding.
using Prompts = std::span<const std::vector<int64_t>>;

struct GenerationOptions {
  int64_t max_new_tokens = 64;
  float temperature = 0;  // Zero takes the likeliest token.
  int64_t top_k = 0;      // Zero keeps all.
  float top_p = 1;
  int64_t seed = 0;
  std::string config = "{}";  // Settings in place of the checkpoint's, as JSON.
  // The ids that were masked out of each prompt, if any were.
  std::vector<std::vector<int64_t>> padding;
};

void check_ids(const Generation& limits, std::span<const int64_t> ids, const std::string& name);
void check_options(const GenerationOptions& options);
// Each prompt must leave room for `new_tokens`.
void check_prompts(const Generation& limits, Prompts prompts, int64_t new_tokens);

}  // namespace fuseline
