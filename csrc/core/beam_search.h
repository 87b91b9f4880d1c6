#pragma once

#include "core/generation_config.h"
#include "core/request.h"

namespace fuseline {

// The beams of one prompt, kept as transformers keeps them. It runs no model.
class BeamSearch {
 public:
  struct Beam {
    std::vector<int64_t> reply;
    float score = 0;
    int64_t parent = 0;  // Among the beams of the step before.
  };

  BeamSearch(const GenerationConfig& config, int64_t max_new_tokens);

  // Those that go on, the best first.
  const std::vector<Beam>& beams() const { return running_; }
  // `scores` has the log-probabilities of what follows each of them.
  void advance(std::span<const float> scores);
  // Whether no further step could change `best`.
  bool is_done() const { return is_done_; }
  const std::vector<int64_t>& best() const {
    return (finished_.empty() ? running_ : finished_)[0].reply;
  }

 private:
  std::vector<Beam> best_continuations(std::span<const float> scores) const;
  float penalized(float score, int64_t length) const;
  bool may_improve(int64_t length) const;

  const GenerationConfig& config_;
  int64_t max_new_tokens_;
  std::vector<Beam> running_, finished_;
  bool is_done_ = false;
};

// Turns logits into log-probabilities.
void log_softmax(std::span<float> logits);

}  // namespace fuseline
