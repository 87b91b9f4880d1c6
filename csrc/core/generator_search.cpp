// The generator's beam search: which slot each beam has, and the steps that run them.
#include <algorithm>

#include "core/beam_search.h"
#include "core/generator.h"

namespace fuseline {
namespace {

struct Forks {
  std::vector<int32_t> sources, targets;
};

// A beam's first child stays in its slot. The others take the slots of the beams that have none.
std::vector<int32_t> inherit_slots(std::span<const int32_t> slots,
                                   std::span<const BeamSearch::Beam> beams, Forks& forks) {
  std::vector<int32_t> next, idle;
  for (int64_t n = 0; n < std::ssize(slots); ++n) {
    if (!std::ranges::count(beams, n, &BeamSearch::Beam::parent)) idle.push_back(slots[n]);
  }
  for (const BeamSearch::Beam& beam : beams) {
    int32_t slot = slots[beam.parent];
    if (std::ranges::count(next, slot)) {
      forks.sources.push_back(slot);
      forks.targets.push_back(slot = idle.back());
      idle.pop_back();
    }
    next.push_back(slot);
  }
  return next;
}

}  // namespace

void Generator::check_search(Prompts fed, const GenerationOptions& options,
                             const GenerationConfig& config) const {
  if (options.temperature > 0) {
    fail<BadInput>("num_beams is ", config.num_beams, ", and a beam search cannot sample.\n",
                   "Pass num_beams=1, or a temperature of 0.");
  }
  for (const auto& prompt : fed) {
    const int64_t room = limits().rotary_switch.value_or(0) - std::ssize(prompt);
    if (room >= 0 && room + 1 < options.max_new_tokens) {
      fail<BadInput>("A beam search cannot cross the length at which the model's rotary embedding ",
                     "changes.\nAsk for at most ", room + 1, " new tokens, or pass num_beams=1.");
    }
  }
}

// The prompts have been prefilled.
void Generator::search() {
  const int64_t prompts = std::ssize(fed_), count = config_.num_beams;
  const int64_t vocabulary = limits().vocabulary, each = count * vocabulary;
  std::vector<BeamSearch> searches(prompts, {config_, options_.max_new_tokens});
  std::vector<std::vector<int32_t>> slots(prompts);
  const std::vector<float> first = model_.logits(prompts);
  std::vector<float> scores(prompts * each);
  for (int64_t n = 0; n < prompts * count; ++n) {
    slots[n / count].push_back(static_cast<int32_t>(n % count * limits().max_batch + n / count));
    std::copy_n(&first[n / count * vocabulary], vocabulary, &scores[n * vocabulary]);
  }
  for (int64_t step = 0;; ++step) {
    interrupt_();
    Texts replies;
    for (int64_t n = 0; n < prompts * count; ++n) {
      replies.push_back(searches[n / count].beams()[n % count].reply);
      log_softmax(std::span(scores).subspan(n * vocabulary, vocabulary));
    }
    process_on_host(replies, scores);
    for (int64_t n = 0; config_.renormalize_logits && n < prompts * count; ++n) {
      log_softmax(std::span(scores).subspan(n * vocabulary, vocabulary));
    }
    Forks forks;
    LanguageModel::Rows rows;
    for (int64_t row = 0; row < prompts; ++row) {
      searches[row].advance(std::span(scores).subspan(row * each, each));
      std::vector<BeamSearch::Beam> beams = searches[row].beams();
      for (auto& beam : beams)
        beam.parent = step == 0 ? 0 : beam.parent;  // Only it has the prompt.
      slots[row] = inherit_slots(slots[row], beams, forks);
      for (int64_t n = 0; n < count; ++n) {
        rows.add(beams[n].reply.back(), std::ssize(fed_[row]) + step, slots[row][n]);
      }
    }
    if (std::ranges::all_of(searches, &BeamSearch::is_done)) break;
    if (!forks.sources.empty()) {
      model_.fork(forks.sources, forks.targets, std::ranges::max(rows.positions));
    }
    model_.force(rows);
    model_.decode(prompts * count);
    scores = model_.logits(prompts * count);
  }

  // Here transformers takes a pad token of 0 for none.
  const bool pads = config_.pad_token != 0 || config_.end_tokens.empty();
  const std::vector<int64_t> padding(prompts, pads ? config_.pad_token : config_.end_tokens[0]);
  for (int64_t row = 0; row < prompts; ++row) {
    const std::vector<int64_t>& best = searches[row].best();
    searched_.resize(std::max(searched_.size(), best.size()), padding);
    for (size_t step = 0; step < best.size(); ++step) searched_[step][row] = best[step];
  }
  std::ranges::reverse(searched_);
}

}  // namespace fuseline
