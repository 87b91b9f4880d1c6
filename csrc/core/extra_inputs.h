// What a model takes beside token ids: an encoder's source, pictures, or embeddings.
#pragma once

#include "core/request.h"
#include "core/session.h"

namespace fuseline {

// Those of one prompt, copied: the runs of a method that leave them in the state of a slot.
struct ExtraInputs {
  struct Input {
    DType dtype;
    std::vector<int64_t> shape;
    std::string bytes;

    bool operator==(const Input&) const = default;
  };
  struct Run {
    std::vector<Input> inputs;
    int32_t first_row = 0;  // Among the prompt's own rows of the state.

    bool operator==(const Run&) const = default;
  };

  const Method* method = nullptr;
  bool blocks = false;  // Whether neighbouring embeddings all see each other.
  std::vector<Run> runs;

  bool operator==(const ExtraInputs&) const = default;
  // `base` is where the slot's rows begin.
  void run(Session& session, size_t index, int64_t base) const;
};

// A prompt as steps take it. The id `-1 - r` stands for row `r` of what is given.
struct Sequence {
  std::vector<int64_t> tokens;
  std::shared_ptr<const ExtraInputs> inputs;
  std::vector<int32_t> offsets;  // [max_length, 3], if pictures are grids.
  int64_t slot = 0;
};

inline bool is_given(int64_t token) { return token < 0; }

// With `inputs_embeds` there are no prompts to begin with. Both throw BadInput if the inputs do not
// fit, and run nothing.
std::vector<Sequence> read_sequences(const Plan& plan, const Generation& limits, Prompts prompts,
                                     const NamedTensors& inputs, int64_t new_tokens);
int64_t count_sources(const Plan& plan, const Generation& limits, const NamedTensors& inputs);

}  // namespace fuseline
