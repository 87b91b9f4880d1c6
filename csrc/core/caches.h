#pragma once

#include "core/language_model.h"

namespace fuseline {

// What the slot of each prompt holds, and the least work that makes it hold another. A negative id
// stands for a given embedding.
class Caches {
 public:
  Caches(LanguageModel& model, const Poll& interrupt)
      : model_(model), interrupt_(interrupt), slots_(model.limits().max_batch) {}

  void clear();
  // Other embeddings have been given. With `blocks`, neighbouring ones all see each other.
  void forget_given(bool blocks);

  // How many tokens of each prompt its slot lacks. The last always runs, for its logits.
  std::vector<int64_t> lacking(Prompts prompts) const;
  bool adds_one_token(Prompts prompts) const;
  // Both leave the logits after each prompt in the first rows. `decode` takes a step's rows.
  void prefill(Prompts prompts);
  void decode(Prompts prompts);
  // The logits after each token of a text, through that slot.
  void score(size_t slot, std::span<const int64_t> text, std::span<float> logits);

  // Decode steps are about to run on, and may take a recurrent state anywhere.
  void release();
  // They have added at least the rest of `text`.
  void extend(size_t slot, std::span<const int64_t> text);

 private:
  struct Slot {
    std::vector<int64_t> tokens;
    int64_t prefilled = 0;  // The tokens of the recurrent state that was kept.
    bool is_live = false;   // Whether the other recurrent state is that of all its tokens.
    bool is_long = false;
  };

  bool is_long(size_t length) const;
  int64_t shared_prefix(size_t slot, std::span<const int64_t> prompt) const;
  int64_t reusable(size_t slot, std::span<const int64_t> prompt) const;
  void set_length(size_t slot, size_t length);
  void set_modes(int32_t of_all = 0);
  int64_t chunk_of(std::span<const int64_t> rest, int64_t width) const;

  LanguageModel& model_;
  const Poll& interrupt_;
  std::vector<Slot> slots_;
  bool blocks_ = false;
};

}  // namespace fuseline
