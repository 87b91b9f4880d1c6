#include "core/beam_decoder.h"

#include <algorithm>
#include <utility>

namespace fuseline {

BeamDecoder::BeamDecoder(Job& job)
    : job_(job), searches_(job.rows(), {job.config, job.options.max_new_tokens}) {
  for (const Sequence& sequence : job.sequences) {
    auto& own = slots_.emplace_back();
    for (int64_t beam = 0; beam < job.config.num_beams; ++beam) {
      own.push_back(static_cast<int32_t>(beam * job.limits.max_batch + sequence.slot));
    }
  }
}

// A beam's first child stays in its slot. The others take the slots of the beams that have none.
void BeamDecoder::inherit_slots(std::vector<int32_t>& slots,
                                std::span<const BeamSearch::Beam> beams) {
  std::vector<int32_t> next, idle;
  for (int64_t n = 0; n < std::ssize(slots); ++n) {
    if (!std::ranges::count(beams, n, &BeamSearch::Beam::parent)) idle.push_back(slots[n]);
  }
  for (const BeamSearch::Beam& beam : beams) {
    int32_t slot = slots[beam.parent];
    if (std::ranges::count(next, slot)) {
      sources_.push_back(slot);
      targets_.push_back(slot = idle.back());
      idle.pop_back();
    }
    next.push_back(slot);
  }
  slots = std::move(next);
}

Finish BeamDecoder::advance(std::vector<float> logits) {
  const int64_t prompts = job_.rows(), count = job_.config.num_beams;
  const int64_t vocabulary = job_.limits.vocabulary, each = count * vocabulary;
  std::vector<float> scores = std::move(logits);
  if (step_ == 0) {
    const auto first = std::exchange(scores, std::vector<float>(prompts * each));
    for (int64_t n = 0; n < prompts * count; ++n) {
      std::copy_n(&first[n / count * vocabulary], vocabulary, &scores[n * vocabulary]);
    }
  }
  Texts replies;
  for (int64_t n = 0; n < prompts * count; ++n) {
    replies.push_back(searches_[n / count].beams()[n % count].reply);
    log_softmax(std::span(scores).subspan(n * vocabulary, vocabulary));
  }
  job_.process_on_host(replies, scores);
  for (int64_t n = 0; job_.config.renormalize_logits && n < prompts * count; ++n) {
    log_softmax(std::span(scores).subspan(n * vocabulary, vocabulary));
  }
  sources_ = targets_ = {};
  rows_ = {};
  for (int64_t row = 0; row < prompts; ++row) {
    searches_[row].advance(std::span(scores).subspan(row * each, each));
    std::vector<BeamSearch::Beam> beams = searches_[row].beams();
    for (auto& beam : beams) beam.parent = step_ == 0 ? 0 : beam.parent;  // Only it has the prompt.
    inherit_slots(slots_[row], beams);
    for (int64_t n = 0; n < count; ++n) {
      rows_.add(beams[n].reply.back(), job_.position(row, step_), slots_[row][n]);
    }
  }
  ++step_;
  return std::ranges::all_of(searches_, &BeamSearch::is_done) ? deliver() : Finish::None;
}

void BeamDecoder::decode(LanguageModel& model) const {
  if (!sources_.empty()) model.fork(sources_, targets_, std::ranges::max(rows_.positions));
  model.force(rows_);
  model.decode(rows());
}

Finish BeamDecoder::deliver() {
  const auto& ends = job_.config.end_tokens;
  // Here transformers takes a pad token of 0 for none.
  const Token padding{job_.config.pad_token != 0 || ends.empty() ? job_.config.pad_token : ends[0]};
  const size_t prompts = searches_.size();
  Finish finish = Finish::Stop;
  for (size_t row = 0; row < prompts; ++row) {
    const std::vector<int64_t>& best = searches_[row].best();
    job_.output.resize(std::max(job_.output.size(), best.size() * prompts), padding);
    for (size_t step = 0; step < best.size(); ++step) {
      job_.output[step * prompts + row].id = best[step];
    }
    if (std::ranges::count(ends, best.back()) == 0) finish = Finish::Length;
  }
  return finish;
}

}  // namespace fuseline
