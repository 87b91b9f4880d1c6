#include "core/processing.h"

#include <algorithm>
#include <limits>

#include "core/error.h"

namespace fuseline {
namespace {

// The name of a setting that changes the logits and came with format version 3, if there is one.
const char* penalty_in_use(const GenerationConfig& config) {
  if (config.presence_penalty != 0) return "presence_penalty";
  if (config.frequency_penalty != 0) return "frequency_penalty";
  return config.logit_bias.empty() ? nullptr : "logit_bias";
}

// That of any which came with it.
const char* control_in_use(const GenerationConfig& config, const GenerationOptions& options) {
  if (config.min_p > 0 && options.temperature > 0) return "min_p";
  if (options.logprobs) return "logprobs";
  return options.constraint ? "a constraint" : penalty_in_use(config);
}

// That of any which changes the logits.
const char* setting_in_use(const GenerationConfig& config) {
  if (const char* name = penalty_in_use(config)) return name;
  if (config.repetition_penalty != 1) return "repetition_penalty";
  if (!config.suppress_tokens.empty()) return "suppress_tokens";
  if (!config.begin_suppress_tokens.empty()) return "begin_suppress_tokens";
  if (!config.forced_bos_tokens.empty()) return "forced_bos_token_id";
  if (!config.forced_eos_tokens.empty()) return "forced_eos_token_id";
  if (config.min_new_tokens.value_or(config.min_length) == 0) return nullptr;
  return config.min_new_tokens ? "min_new_tokens" : "min_length";
}

// As in transformers, a row's length includes its padding, and the forced token is the second of
// the ids, of which embeddings have none.
Processing::Schedule schedule_of(const GenerationConfig& config, std::span<const int64_t> prompt,
                                 int64_t padding, int64_t max_new_tokens) {
  const int64_t prompt_length = std::ssize(prompt), padded_length = prompt_length + padding;
  const bool is_embedded = prompt.front() < 0;
  const bool forces_first =
      (is_embedded || padded_length == 1) && !config.forced_bos_tokens.empty();
  const int64_t least = config.min_new_tokens.value_or(config.min_length - padded_length);
  const auto steps = static_cast<int32_t>(max_new_tokens);
  return {.prompt_length = static_cast<int32_t>(prompt_length),
          .begin_step = forces_first ? 1 : 0,
          .earliest_end_step = static_cast<int32_t>(std::clamp<int64_t>(least, 0, steps)),
          .forced_first_step = forces_first ? int32_t{is_embedded} : -1,
          .forced_last_step = config.forced_eos_tokens.empty() ? -1 : steps - 1};
}

constexpr float kRuledOut = -std::numeric_limits<float>::infinity();

// Padding need not be one, and embeddings are none.
bool is_token(int64_t id, size_t vocabulary) { return static_cast<size_t>(id) < vocabulary; }

// The mark that a token must have, if there is one, and those that it must not.
std::pair<int, int> rules_at(const Processing::Schedule& schedule, int64_t step) {
  using enum Processing::Mark;
  const int forced = step == schedule.forced_last_step    ? kForcedLast
                     : step == schedule.forced_first_step ? kForcedFirst
                                                          : 0;
  return {forced, kSuppressed | (step == schedule.begin_step ? kSuppressedAtBegin : 0) |
                      (step < schedule.earliest_end_step && !forced ? kEnd : 0)};
}

}  // namespace

bool Processing::allows(size_t row, int64_t step, uint8_t mark) const {
  const auto [forced, banned] = rules_at(schedules[row], step);
  return (mark & forced) == forced && (mark & banned) == 0;
}

void Processing::apply(size_t row, std::span<const int64_t> reply, std::span<float> scores) const {
  const auto first = marks.begin() + static_cast<ptrdiff_t>(row * scores.size());
  std::vector<uint8_t> own(first, first + std::ssize(scores));
  std::vector<int32_t> times(scores.size());
  for (const int64_t id : reply) {
    if (!is_token(id, own.size())) continue;
    own[id] |= kSeen;
    ++times[id];
  }
  const auto [forced, banned] = rules_at(schedules[row], std::ssize(reply));
  for (size_t token = 0; token < scores.size(); ++token) {
    float& x = scores[token];
    if (!bias.empty()) x += bias[token];
    if (own[token] & kSeen) x = x < 0 ? x * repetition_penalty : x / repetition_penalty;
    if (times[token] > 0) x -= presence_penalty + frequency_penalty * times[token];
    if (forced) x = own[token] & forced ? 0 : kRuledOut;
    if (own[token] & banned) x = kRuledOut;
  }
}

void ban_repeats(std::span<const int64_t> text, int64_t size, std::span<float> scores) {
  for (int64_t end = size - 1; size > 0 && end < std::ssize(text); ++end) {
    const bool repeats = std::ranges::equal(text.first(end).last(size - 1), text.last(size - 1));
    if (repeats && is_token(text[end], scores.size())) scores[text[end]] = kRuledOut;
  }
}

void apply_mask(std::span<const uint32_t> mask, std::span<float> scores) {
  for (size_t token = 0; token < scores.size(); ++token) {
    if (!allows(mask, token)) scores[token] = kRuledOut;
  }
}

std::optional<Processing> plan_processing(const Generation& model, const GenerationConfig& config,
                                          Prompts prompts, const GenerationOptions& options) {
  if (const char* name = control_in_use(config, options); name && !model.has_slots()) {
    fail<BadInput>("Cannot generate: the file is of format version 1 or 2, whose language models ",
                   "cannot apply ", name, ".\nCompile the model again.");
  }
  const char* setting = setting_in_use(config);
  if (!setting) return std::nullopt;
  if (!model.config) {
    fail<BadInput>(
        "Cannot generate: the file is of format version 1, whose language models cannot "
        "apply ",
        setting, ".\nCompile the model again.");
  }
  Processing processing{config.repetition_penalty, config.presence_penalty,
                        config.frequency_penalty,
                        std::vector<float>(config.logit_bias.empty() ? 0 : model.vocabulary),
                        std::vector<uint8_t>(prompts.size() * model.vocabulary)};
  for (const auto& [token, bias] : config.logit_bias) processing.bias[token] = bias;
  for (size_t row = 0; row < prompts.size(); ++row) {
    const auto mark = [&](std::span<const int64_t> ids, Processing::Mark bit) {
      for (const int64_t id : ids) {
        if (is_token(id, model.vocabulary)) processing.marks[row * model.vocabulary + id] |= bit;
      }
    };
    const int64_t padding = row < options.padding.size() ? std::ssize(options.padding[row]) : 0;
    mark(prompts[row], Processing::kSeen);
    mark(config.suppress_tokens, Processing::kSuppressed);
    mark(config.begin_suppress_tokens, Processing::kSuppressedAtBegin);
    mark(config.end_tokens, Processing::kEnd);
    mark(config.forced_bos_tokens, Processing::kForcedFirst);
    mark(config.forced_eos_tokens, Processing::kForcedLast);
    processing.schedules.push_back(
        schedule_of(config, prompts[row], padding, options.max_new_tokens));
  }
  return processing;
}

}  // namespace fuseline
