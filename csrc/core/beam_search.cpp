#include "core/beam_search.h"

#include <algorithm>
#include <cmath>
#include <queue>

#include "core/error.h"

namespace fuseline {
namespace {

// Added to a beam that must not be chosen, and yet ranks above one that is ruled out.
constexpr float kHopeless = -1e9f;
// A logit this far below the best adds nothing to a float's sum, in any vocabulary.
constexpr float kNegligible = 32;

void keep_best(std::vector<BeamSearch::Beam>& beams, size_t count) {
  std::ranges::stable_sort(beams, std::greater(), &BeamSearch::Beam::score);
  beams.resize(std::min(beams.size(), count));
}

}  // namespace

// All begin alike, so only the first counts.
BeamSearch::BeamSearch(const GenerationConfig& config, int64_t max_new_tokens)
    : config_(config),
      max_new_tokens_(max_new_tokens),
      running_(config.num_beams, {{}, kHopeless}) {
  running_[0].score = 0;
}

// So many that enough go on, even if all that can end do.
std::vector<BeamSearch::Beam> BeamSearch::best_continuations(std::span<const float> scores) const {
  const size_t vocabulary = scores.size() / running_.size();
  const size_t wanted = std::max<size_t>(2, 1 + config_.end_tokens.size()) * running_.size();
  std::priority_queue<std::pair<float, size_t>> kept;  // Costs, so the worst is on top.
  for (size_t at = 0; const Beam& beam : running_) {
    for (const size_t end = at + vocabulary; at < end; ++at) {
      const float cost = -(beam.score + scores[at]);
      if (kept.size() == wanted && cost >= kept.top().first) continue;
      if (std::isnan(cost)) {
        fail("The model's logits are not finite: they may have overflowed.\n",
             "Compile with a wider dtype.");
      }
      if (kept.size() == wanted) kept.pop();
      kept.emplace(cost, at);
    }
  }
  std::vector<Beam> found(kept.size());
  for (; !kept.empty(); kept.pop()) {
    const auto [cost, at] = kept.top();
    Beam& beam = found[kept.size() - 1];
    beam = {running_[at / vocabulary].reply, -cost, static_cast<int64_t>(at / vocabulary)};
    beam.reply.push_back(static_cast<int64_t>(at % vocabulary));
  }
  return found;
}

float BeamSearch::penalized(float score, int64_t length) const {
  return score / static_cast<float>(std::pow(length, config_.length_penalty));
}

bool BeamSearch::may_improve(int64_t length) const {
  using enum GenerationConfig::EarlyStopping;
  const bool is_full = finished_.size() == running_.size();
  if (is_full && config_.early_stopping == Always) return false;
  if (config_.early_stopping == Never && config_.length_penalty > 0) length = max_new_tokens_;
  return penalized(running_[0].score, length) > (is_full ? finished_.back().score : kHopeless);
}

void BeamSearch::advance(std::span<const float> scores) {
  const size_t count = running_.size();
  std::vector<Beam> next = best_continuations(scores);
  const int64_t length = std::ssize(next[0].reply);
  for (size_t rank = 0; rank < next.size(); ++rank) {
    Beam& beam = next[rank];
    if (length < max_new_tokens_ && !std::ranges::count(config_.end_tokens, beam.reply.back())) {
      continue;
    }
    const float score = penalized(beam.score, length);
    if (rank < count && !is_done_ && score > kHopeless) finished_.push_back({beam.reply, score});
    beam.score += kHopeless;
  }
  keep_best(finished_, count);
  keep_best(next, count);
  running_ = std::move(next);
  is_done_ |= length == max_new_tokens_ || !may_improve(length);
}

void log_softmax(std::span<float> logits) {
  const float peak = std::ranges::max(logits);
  double total = 0;
  for (const float x : logits) total += x < peak - kNegligible ? 0 : std::exp(x - peak);
  const auto shift = static_cast<float>(std::log(total));
  for (float& x : logits) x = x - peak - shift;
}

}  // namespace fuseline
