#pragma once

#include "core/extra_inputs.h"
#include "core/language_model.h"

namespace fuseline {

using Sequences = std::span<const Sequence>;

// What each slot holds, and the least work that makes it hold another text.
class Caches {
 public:
  explicit Caches(LanguageModel& model) : model_(model), slots_(model.limits().max_batch) {}

  void clear(int64_t slot) { slots_[slot] = {}; }

  // Gives each sequence that one of the `free` slots which holds most of it. Among equals, it is
  // the one that has been free for longest. If the slot would lose more than it keeps, or another
  // is empty, a lone sequence gets a copy of that part instead.
  void place(std::span<Sequence> sequences, std::span<const int64_t> free);
  // How many of its tokens its slot can keep. The last always runs, for its logits.
  int64_t reusable(const Sequence& sequence) const { return reusable(sequence, sequence.slot); }
  bool adds_one_token(Sequences sequences) const;

  // Drops from their slots what they do not share with these. It runs nothing.
  void trim(Sequences sequences);
  // After `trim`: runs one source or picture that a slot lacks, or returns false.
  bool load(Sequences sequences);
  // After those: runs one chunk, and returns whether that was the last. It then leaves the logits
  // after each sequence in the first rows.
  bool prefill(Sequences sequences);
  // The same all at once, for no more tokens than a step has rows.
  void decode(Sequences sequences);
  // In place of both: the logits after each token.
  void score(const Sequence& sequence, std::span<float> logits, const Poll& poll);

  // Decode steps are about to run on, and may take a recurrent state anywhere.
  void release(int64_t slot);
  // They have added at least the rest of `text`.
  void extend(int64_t slot, std::vector<int64_t> text);

 private:
  struct Slot {
    std::vector<int64_t> tokens;
    int64_t prefilled = 0;  // The tokens of the recurrent state that was kept.
    bool is_live = false;   // Whether the other recurrent state is that of all its tokens.
    bool is_long = false;
    std::shared_ptr<const ExtraInputs> inputs;
    size_t loaded = 0;  // Of their runs.
    int64_t last_used = 0;
  };

  bool is_long(size_t length) const;
  bool holds_inputs(const Sequence& sequence, int64_t slot) const;
  int64_t shared_prefix(const Sequence& sequence, int64_t slot) const;
  int64_t reusable(const Sequence& sequence, int64_t slot) const;
  void spare(Sequence& sequence, std::span<const int64_t> free);
  void prepare(const Sequence& sequence);
  int64_t fed_id(const Sequence& sequence, int64_t position) const;

  LanguageModel& model_;
  std::vector<Slot> slots_;
  int64_t clock_ = 0;
};

}  // namespace fuseline
