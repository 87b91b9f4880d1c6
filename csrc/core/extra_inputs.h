#pragma once

#include "core/caches.h"

namespace fuseline {

// What a model takes beside token ids: an encoder's source, pictures, or embeddings. It runs the
// methods that leave them in state, unless they are the very bytes that it ran last.
class ExtraInputs {
 public:
  ExtraInputs(LanguageModel& model, Caches& caches, const Poll& interrupt)
      : model_(model), caches_(caches), interrupt_(interrupt) {}

  // The prompts as steps take them, with negative ids for what is given. With `inputs_embeds` there
  // are no prompts to begin with. Throws BadInput if the inputs do not fit, and runs nothing.
  Texts feed(const NamedTensors& inputs, Prompts prompts) const;
  // How many sources they have.
  int64_t sources(const NamedTensors& inputs) const;

  void load(const NamedTensors& inputs, Prompts fed);
  void forget() { loaded_.clear(); }

 private:
  // One run of a method, on parts of the caller's tensors.
  struct Call {
    std::vector<std::vector<int64_t>> shapes;
    std::vector<Tensor> tensors;
    int64_t rows = 1;  // Of the state, which it fills.
  };

  const Method* method_for(const NamedTensors& inputs) const;
  std::vector<Call> calls(const Method& method, const NamedTensors& inputs) const;
  std::vector<Call> source_calls(const Method& method, const NamedTensors& inputs) const;
  std::vector<Call> picture_calls(const Method& method, const NamedTensors& inputs) const;
  std::vector<Call> grid_calls(const Method& method, const NamedTensors& inputs) const;
  std::vector<Call> embedding_calls(const NamedTensors& inputs) const;
  std::vector<int32_t> offsets(std::span<const Call> grids, Prompts fed) const;
  bool takes_grids() const { return model_.limits().pictures && model_.limits().pictures->merge; }

  LanguageModel& model_;
  Caches& caches_;
  const Poll& interrupt_;
  std::string loaded_;
  mutable std::vector<std::byte> ones_;  // For a mask that was not given.
};

}  // namespace fuseline
