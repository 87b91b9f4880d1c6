#include "core/request.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"

namespace fuseline {

void check_ids(const Generation& limits, std::span<const int64_t> ids, const std::string& name) {
  const auto bad =
      std::ranges::find_if(ids, [&](int64_t id) { return id < 0 || id >= limits.vocabulary; });
  if (bad == ids.end()) return;
  fail<BadInput>(name, " has the token id ", *bad, " at position ", bad - ids.begin(),
                 ", and the model's ids are from 0 to ", limits.vocabulary - 1,
                 ".\nUse the tokenizer that belongs to the model.");
}

void check_options(const GenerationOptions& options) {
  if (options.max_new_tokens < 1) {
    fail<BadInput>("max_new_tokens must be at least 1, not ", options.max_new_tokens, ".");
  }
  if (!std::isfinite(options.temperature) || options.temperature < 0) {
    fail<BadInput>("temperature must be finite and positive, or 0 for the likeliest token, not ",
                   options.temperature, ".");
  }
  if (options.top_k < 0) {
    fail<BadInput>("top_k must be positive, or 0 to keep all tokens, not ", options.top_k, ".");
  }
  if (std::isnan(options.top_p) || options.top_p <= 0 || options.top_p > 1) {
    fail<BadInput>("top_p must be above 0 and at most 1, not ", options.top_p, ".");
  }
  if (const int64_t top = options.logprobs.value_or(0); top < 0 || top > kMaxTopTokens) {
    fail<BadInput>("logprobs must be from 0 to ", kMaxTopTokens, ", not ", top, ".");
  }
}

std::string name_of_prompt(Prompts prompts, size_t row) {
  return prompts.size() == 1 ? "The prompt" : concat("Prompt ", row);
}

void check_lengths(const Generation& limits, Prompts prompts, int64_t new_tokens) {
  if (prompts.empty()) fail<BadInput>("The batch has no prompt. Pass at least one.");
  if (std::ssize(prompts) > limits.max_batch) {
    fail<BadInput>("The batch has ", prompts.size(), " prompts, and max_batch is ",
                   limits.max_batch, ".\nSplit the batch, or compile with a larger max_batch.");
  }
  for (size_t row = 0; row < prompts.size(); ++row) {
    const std::string name = name_of_prompt(prompts, row);
    const int64_t length = std::ssize(prompts[row]);
    const int64_t room = limits.max_length - length;
    if (length == 0) fail<BadInput>(name, " is empty. It needs at least one token.");
    if (new_tokens > room) {
      fail<BadInput>(
          name, " has ", length, " tokens",
          new_tokens > 0 ? concat(", max_new_tokens is ", new_tokens) : "", ", and max_length is ",
          limits.max_length, ".\n",
          room > 0 ? concat("Ask for at most ", room, " new tokens") : "Shorten the prompt",
          ", or compile with a larger max_length.");
    }
  }
}

}  // namespace fuseline
