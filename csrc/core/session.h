#pragma once

#include <mutex>

#include "core/layout.h"
#include "core/program.h"
#include "core/staging.h"

namespace fuseline {

// One user of a program: an arena, a copy of the state, and the flag for an index out of range.
// Any thread may call it, and calls take turns.
//
// A call that writes state, and fails once it has begun, may leave it half updated. The session
// then refuses to run or to give its state, until `reset` or `set_state`. A language model's does
// not, since its generator knows what the cache holds.
class Session {
 public:
  explicit Session(std::shared_ptr<const Program> program);
  ~Session();

  const Program& program() const { return *program_; }

  // Runs one of the program's methods. Tensors that it does not accept are refused before anything
  // is launched. If all of them are on a GPU, the call is ordered on `stream`, and waits only to
  // read a condition. The method's scalars are the first of `scalars`.
  void run(
      const Method& method, std::span<const Tensor> inputs, std::span<const Tensor> outputs,
      Symbols scalars = {}, Stream stream = nullptr, const HostHandler& host = refuse_host_step,
      const Poll& poll = [] {});

  // Optional: spends a moment now, so that the first call of each size is quicker.
  void prepare(const Method& method);

  // Starts its random numbers afresh from the next call. A new session has a seed that no other
  // has.
  void seed(uint64_t seed);

  // Gives the state its initial values, and forgets an index out of range.
  void reset();
  // These copy the whole state, a tensor for each of the plan's, after all calls so far and on
  // `stream`, and wait. `set_state` forgets what `reset` does, and changes nothing if it refuses.
  void get_state(std::span<const Tensor> tensors, Stream stream = nullptr);
  void set_state(std::span<const Tensor> tensors, Stream stream = nullptr);

  // Overwrites blobs of `program` between two calls of each of `sessions`, which are all that it
  // has. Where one is a state's initial value, the first session's state takes it too.
  static void write_blobs(Program& program, std::span<Session* const> sessions,
                          std::span<const NewBlob> blobs, Stream stream);

  // Waits for all calls, and throws if one of them met an index out of range, blaming `which`.
  void synchronize(const char* which = "an earlier call");
  // Whether all calls have finished. Throws if the device has failed.
  bool idle();
  // Throws if a call has met an index out of range so far. It does not wait.
  void check();

  // The address of one of the plan's states. The host may touch it only if it is visible.
  std::byte* state(size_t index) const { return storage_.states[index]; }
  // Copies to or from the device's memory after all calls so far, and waits.
  void upload(std::byte* device, std::span<const std::byte> host);
  void download(std::span<std::byte> host, const std::byte* device);
  // An upload that does not wait for them.
  void post(std::byte* device, std::span<const std::byte> host);

 private:
  static void refuse_host_step(const HostStep& step, const Call& call);

  std::unique_lock<Turns> take_turn();
  void initialise(size_t state);
  void stage(std::span<const Tensor> inputs, std::span<const Tensor> outputs);
  std::vector<Staging> stage_state(std::span<const Tensor> tensors) const;
  void invalidate_state();
  void check_state_is_valid() const;
  bool take_flag();
  void raise_flag(const char* when);

  std::shared_ptr<const Program> program_;
  Turns turns_;
  std::vector<Memory> memory_;
  Storage storage_;
  std::optional<uint64_t> seed_;  // Until a call takes it to the device.
  bool state_is_valid_ = true;
  bool writes_unchecked_ = false;  // A call that writes state may have raised the flag.

  // For the call in progress: its inputs, then its outputs. They are kept so that it allocates
  // nothing.
  std::vector<Staging> staging_;
  std::vector<std::byte*> addresses_;
  std::vector<int64_t> symbols_;
  std::vector<Span> spans_;

  std::unique_ptr<Executor> executor_;  // Last, so that it goes before the memory that it uses.
};

}  // namespace fuseline
