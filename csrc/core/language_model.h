#pragma once

#include <array>

#include "core/processing.h"
#include "core/session.h"

namespace fuseline {

// Each size of a method is a graph of its own, so numbers of tokens are rounded up.
constexpr int64_t rounded_width(int64_t tokens) { return (tokens + 31) / 32 * 32; }

constexpr int64_t mask_words(int64_t vocabulary) { return (vocabulary + 31) / 32; }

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

  // `start`, `count` and `slots` have an element for each row, and `ids` has the rows one after
  // another. `ahead` is like `ids`, and counts the later tokens that each one sees.
  void prefill(std::span<const int32_t> ids, std::span<const int32_t> start,
               std::span<const int32_t> count, std::span<const int32_t> slots,
               std::span<const int32_t> ahead);
  // Copies slots, up to a length. No target is a source.
  void fork(std::span<const int32_t> sources, std::span<const int32_t> targets, int64_t length);
  bool can_fork() const { return fork_ != nullptr; }

  // The settings of a slot. Each does nothing unless the model reads it.
  void set_modes(int64_t slot, int32_t modes) { write(modes_, slot, std::array{modes}); }
  void set_offsets(int64_t slot, std::span<const int32_t> all) { write(offsets_, slot, all); }
  // `row` is its place in its own batch, which the noise depends on.
  void set_sampling(int64_t slot, int64_t row, const GenerationOptions& options, float min_p);
  void set_processing(int64_t slot, int64_t row, const Processing* processing, bool is_masked);
  void set_mask(int64_t slot, std::span<const uint32_t> mask) { write(mask_, slot, mask); }
  // What `process` records of a token that is no guess.
  void set_seen(int64_t slot, int64_t token, uint8_t mark, int32_t count);

  void normalize(int64_t rows) { run_rows(*normalize_, rows); }
  void report(int64_t rows) { run_rows(*report_, rows); }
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
  // Likewise what `report` says of it: its log-probability, and each of the likeliest tokens with
  // its own. A later position takes the same place.
  std::span<volatile float> reported(int64_t slot, int64_t position) const;

 private:
  struct Input {
    DType dtype;
    std::vector<int64_t> shape;
    std::span<const std::byte> bytes;
  };

  // A state with a row for each slot, which the model may lack.
  struct Setting {
    std::byte* address = nullptr;
    int64_t row_bytes = 0;
  };

  Setting setting(const std::string& name, int64_t count, int64_t size, bool needed = true) const;
  template <class Values>
  void write(const Setting& setting, int64_t slot, const Values& values, int64_t first = 0) {
    const std::span all(values);
    if (!setting.address || all.empty()) return;
    const int64_t offset = slot * setting.row_bytes + first * sizeof(all[0]);
    session_->post(setting.address + offset, std::as_bytes(all));
  }
  bool has_method(const std::string& name) const;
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
  const Method &prefill_, &greedy_, &sample_, &decode_, &decode_batch_;
  std::byte *token_, *position_, *slot_, *logits_;
  volatile int32_t* log_;
  volatile float* reports_ = nullptr;
  const Method *fork_, *configure_;
  const Method *process_ = nullptr, *normalize_ = nullptr, *report_ = nullptr;
  Setting modes_, offsets_, sampling_, seed_;
  Setting penalty_, marks_, schedule_, controls_, count_penalties_, counts_, bias_, mask_;

  // A call's inputs, end to end, on the host and on the device.
  Memory inputs_;
  std::vector<std::byte> packed_;
};

}  // namespace fuseline
