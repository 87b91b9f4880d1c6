#pragma once

#include "core/beam_search.h"
#include "core/job.h"

namespace fuseline {

// The beam searches of a job's prompts: which slot each beam has, and the steps that run them.
class BeamDecoder {
 public:
  explicit BeamDecoder(Job& job);

  // The rows of the logits that `advance` takes.
  int64_t rows() const { return step_ == 0 ? job_.rows() : std::ssize(rows_.tokens); }
  // Once the search is over, it gives the job all its tokens and returns how it ended.
  Finish advance(std::vector<float> logits);
  void decode(LanguageModel& model) const;

 private:
  void inherit_slots(std::vector<int32_t>& slots, std::span<const BeamSearch::Beam> beams);
  Finish deliver();

  Job& job_;
  int64_t step_ = 0;
  std::vector<BeamSearch> searches_;
  std::vector<std::vector<int32_t>> slots_;  // [prompt, beam]
  // Of the next step.
  std::vector<int32_t> sources_, targets_;
  LanguageModel::Rows rows_;
};

}  // namespace fuseline
