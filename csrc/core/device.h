// What a target implements. The core checks inputs, stages them, owns all memory and takes the
// locks; a device allocates, copies, builds kernels and runs steps.
//
// Any thread may call any function here, so a device makes its own context current. The core
// destroys executors first, then memory and executables, and the device last.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/bundle.h"
#include "core/error.h"
#include "core/fork.h"
#include "core/plan.h"

namespace fuseline {

// An allocation, freed by its deleter.
using Memory = std::shared_ptr<std::byte>;

// Addresses that stay the same for as long as a session lives.
struct Storage {
  std::byte* arena = nullptr;
  std::byte* flag = nullptr;
  std::byte* workspace = nullptr;
  std::vector<std::byte*> weights, states;
};

struct Call;

// Runs a host step. On a GPU it enqueues its work on the call's stream. It may throw.
using HostHandler = std::function<void(const HostStep&, const Call&)>;

// Throws if the caller wants the call to stop, and otherwise takes a few nanoseconds.
using Poll = std::function<void()>;

// One run of some of a method's steps. Inputs and outputs are in the device's memory, dense and
// aligned to 16 bytes; an empty one may be null.
struct Call {
  const Method& method;
  Steps steps;
  const Storage& storage;
  Symbols symbols;  // The method's, and then the counters of its loops.
  std::span<std::byte* const> inputs, outputs;
  const HostHandler& host;
  // An executor calls it wherever the host has control between two steps, on the caller's thread
  // and with no lock held.
  const Poll& poll;

  Symbols sizes() const { return symbols.first(method.symbols.size()); }
  // Where `ref` points, its offset included. Throws if the offset is out of range.
  std::byte* address(const Ref& ref) const;
};

// The device's side of one session, used by one thread at a time. A call is `begin`, any number
// of copies and runs, in stream order, then `end`, which also follows an exception.
class Executor {
 public:
  virtual ~Executor() = default;

  // Orders what follows on `stream`, and after the previous call if that was on another stream.
  virtual void begin(Stream stream) = 0;
  virtual void end() noexcept = 0;
  // Blocks until all that was enqueued is done. It is called after `end`, or before any `begin`.
  virtual void wait() = 0;
  // Whether `wait` would return at once. Like it, this throws if the device has failed.
  virtual bool idle() = 0;

  // Sizes are never zero. After `upload` returns, `host` may be overwritten. After `download`
  // returns, `host` holds the data.
  virtual void upload(std::byte* device, const std::byte* host, size_t bytes) = 0;
  virtual void download(std::byte* host, const std::byte* device, size_t bytes) = 0;
  // An upload of a few bytes that are not pinned, which does not wait for earlier work.
  virtual void post(std::byte* device, const std::byte* host, size_t bytes) {
    upload(device, host, bytes);
  }
  virtual void zero(std::byte* device, size_t bytes) = 0;
  // Between two tensors in the device's memory, of one dtype and one shape, of any rank and not
  // empty. Both have explicit strides. Their addresses are aligned to an element, no more.
  virtual void copy(const Tensor& to, const Tensor& from) = 0;

  // Runs the call's steps for which Step::runs holds. None nests. It need not wait for them.
  virtual void run(const Call& call) = 0;
  // The same `count` times, with the first counter going up from 0, if that is faster than a `run`
  // for each. If not, it does nothing and returns false.
  virtual bool run_unrolled(const Call& /*call*/, int64_t /*count*/) { return false; }
  // Does ahead of time what would slow the first call of these sizes. `call` has no tensors.
  virtual void prepare(const Call& /*call*/) {}
};

// Calls `work` between the executor's `begin` and `end`.
template <class Work>
void enqueue(Executor& executor, Stream stream, const Work& work) {
  executor.begin(stream);
  try {
    work();
  } catch (...) {
    executor.end();
    throw;
  }
  executor.end();
}

// The loaded kernels of one plan. It is immutable, and shared by all sessions.
class Executable {
 public:
  virtual ~Executable() = default;
  virtual std::unique_ptr<Executor> executor() const = 0;
};

// Kernels that were written for another architecture need something that this device lacks.
struct Unsupported : Error {
  using Error::Error;
};

class Device {
 public:
  struct Info {
    std::string name;    // "cpu", "cuda:0", "metal"
    std::string target;  // "cpu", "cuda", "metal"
    std::string arch;    // "x86-64-v4", "sm_90", "metal3.1"
    int units = 1;       // Threads, or streaming multiprocessors.
    bool uses_host_memory = false;
  };

  virtual ~Device() = default;
  virtual const Info& info() const = 0;

  // Whether this is a GPU that the process opened before it forked. No driver survives that.
  bool inherited() const { return fork_depth() != opened_at_ && info().target != "cpu"; }
  void refuse_if_inherited() const;

  // Aligned to 256 bytes; `bytes` is never zero. Throws an Error when memory is exhausted.
  virtual Memory allocate(size_t bytes) = 0;
  // The same, but the host reaches it too, at the same address and while kernels run.
  virtual Memory allocate_visible(size_t bytes) = 0;
  // Memory that holds a weight, which is not empty, and may be the blob's own. Null leaves it to
  // the core, which uploads all such weights into one allocation.
  virtual Memory adopt(const Blob& /*weight*/) { return nullptr; }

  // Whether a binary that was built for `arch` runs here.
  virtual bool accepts(std::string_view arch) const = 0;
  // Whether a step that was tiled for `arch`, another than this device's, can be launched as it is.
  virtual bool can_launch(const KernelStep& /*step*/, std::string_view /*arch*/) const {
    return true;
  }
  // Compiles for this device a module that was written for `arch`, or throws Unsupported. Several
  // threads call it at once.
  virtual std::string build(std::string_view source, std::string_view arch) const = 0;
  // Takes one binary for each of the plan's modules. The plan outlives the result; the binaries
  // do not. Throws on a kind of step that this device cannot run, and BadBinary where building
  // from source might help.
  virtual std::unique_ptr<Executable> load(const Plan& plan,
                                           std::span<const std::string> binaries) = 0;

 private:
  uint32_t opened_at_ = fork_depth();
};

}  // namespace fuseline
