// What the method `process` does to the logits in one generation. docs/format.md has its states.
#pragma once

#include "core/generation_config.h"
#include "core/request.h"

namespace fuseline {

struct Processing {
  // The bits of a token's mark.
  enum Mark : uint8_t {
    kSeen = 1,
    kSuppressed = 2,
    kSuppressedAtBegin = 4,
    kEnd = 8,
    kForcedFirst = 16,
    kForcedLast = 32,
  };
  // A step counts a row's new tokens from 0. One that is negative never comes.
  struct Schedule {
    int32_t prompt_length, begin_step, earliest_end_step, forced_first_step, forced_last_step;
  };

  float repetition_penalty = 1, presence_penalty = 0, frequency_penalty = 0;
  std::vector<float> bias;          // [vocabulary], or empty
  std::vector<uint8_t> marks;       // [rows, vocabulary]
  std::vector<Schedule> schedules;  // [rows]

  bool counts() const { return presence_penalty != 0 || frequency_penalty != 0; }
  // Whether the marks let a row's token be chosen at that step.
  bool allows(size_t row, int64_t step, uint8_t mark) const;
  // What the method does, on the host: to the scores that follow a reply to that row's prompt.
  void apply(size_t row, std::span<const int64_t> reply, std::span<float> scores) const;
};

// Rules out each token that would end a run of `size` tokens which the text has already.
void ban_repeats(std::span<const int64_t> text, int64_t size, std::span<float> scores);

inline bool allows(std::span<const uint32_t> mask, size_t token) {
  return (mask[token / 32] >> token % 32 & 1) != 0;
}
void apply_mask(std::span<const uint32_t> mask, std::span<float> scores);

// None if the logits stay as they are. Throws BadInput if the file is too old for a setting.
std::optional<Processing> plan_processing(const Generation& model, const GenerationConfig& config,
                                          Prompts prompts, const GenerationOptions& options);

}  // namespace fuseline
