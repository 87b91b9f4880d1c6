#pragma once

#include "core/processing.h"
#include "core/session.h"

namespace fuseline {

// Each size of a method is a graph of its own, so numbers of tokens are rounded up.
constexpr int64_t rounded_width(int64_t tokens) { return (tokens + 31) / 32 * 32; }

// The methods and states of a language model, as docs/format.md lists them, with their C++ types.
// It keeps no record of what the caches hold. On a GPU, no call waits for its own result.
class LanguageModel {
 public:
  enum class Role { Model, Draft };
  enum Mode : int32_t { kLong = 1, kReplying = 2 };

  // What `decode` runs: for each row a token, its position, and the slot of the cache that it has.
  struct Rows {
    std::vector<int32_t> tokens, positions, slots;

    void add(int64_t token, int64_t position, int64_t slot);
  };

  // Throws unless the session's program has all that generation needs.
  LanguageModel(std::shared_ptr<Session> session, Role role);

  Session& session() const { return *session_; }
  const Generation& limits() const { return limits_; }
  bool asynchronous() const { return asynchronous_; }

  // `start` and `count` have an element for each row, and `ids` has the rows one after another.
  // Each row takes the slot of its number. `ahead` is like `ids`, and counts the later tokens that
  // each one sees.
  void prefill(std::span<const int32_t> ids, std::span<const int32_t> start,
               std::span<const int32_t> count, std::span<const int32_t> ahead);
  // Copies slots, up to a length. No target is a source.
  void fork(std::span<const int32_t> sources, std::span<const int32_t> targets, int64_t length);
  // For each prompt, the bits of its modes. It does nothing unless the model reads them.
  void set_modes(std::vector<int32_t> modes);
  // int32[prompt, max_length, 3], likewise.
  void set_offsets(std::vector<int32_t> offsets);
  void configure(float temperature, float top_p, int64_t top_k, int64_t seed);
  // Only if the model has a config.
  void configure(const Processing& processing);
  void process(int64_t rows) { run_rows(*process_, rows); }
  void greedy(int64_t rows) { run_rows(greedy_, rows); }
  void sample(int64_t rows) { run_rows(sample_, rows); }
  void decode(int64_t rows) { run_rows(rows <= limits_.step_rows ? decode_ : decode_batch_, rows); }

  // Gives `decode` these in place of the chosen tokens.
  void force(const Rows& rows);
  // Waits, and returns float32[rows, vocabulary].
  std::vector<float> logits(int64_t rows);
  void set_logits(std::span<const float> values);
  // The token that was chosen for a position. The device writes it while the host looks on.
  volatile int32_t& log(int64_t slot, int64_t position) const {
    return log_[slot * limits_.max_length + position];
  }

 private:
  struct Input {
    DType dtype;
    std::vector<int64_t> shape;
    std::span<const std::byte> bytes;
  };

  // A state that only some models have, and only the host writes.
  struct Setting {
    std::byte* address = nullptr;
    std::vector<int32_t> value;
  };

  Setting setting(const std::string& name, int64_t each_prompt) const;
  void set(Setting& setting, std::vector<int32_t> value);
  const Method& method(const std::string& name) const;
  std::byte* state(const std::string& name, int64_t rows, int64_t row_bytes,
                   bool visible = false) const;
  void run(const Method& method, std::span<const Input> inputs, Symbols scalars = {});
  void run_rows(const Method& method, int64_t rows);

  std::shared_ptr<Session> session_;
  Generation limits_;
  std::string prefix_;  // Of its methods and states.
  int64_t most_rows_;
  bool asynchronous_;
  const Method &prefill_, &configure_, &greedy_, &sample_, &decode_, &decode_batch_;
  std::byte *token_, *position_, *slot_, *logits_;
  volatile int32_t* log_;
  const Method *process_ = nullptr, *fork_;
  Setting modes_, offsets_;
  std::byte *penalty_ = nullptr, *marks_ = nullptr, *schedule_ = nullptr;

  // A call's inputs, end to end, on the host and on the device.
  Memory inputs_;
  std::vector<std::byte> packed_;
};

}  // namespace fuseline
