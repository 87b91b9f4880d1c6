// The token loop on a device that is as late as a GPU may be: the CPU, behind a queue that moves
// only while the host waits for it.
#include "core/generator.h"

#include <algorithm>
#include <semaphore>
#include <thread>

#include "check.h"
#include "core/devices.h"

using namespace fuseline;

namespace {

struct Queue {
  struct Entry {
    std::string method;  // Empty for a copy.
    std::function<void()> run;
  };

  void pop() {
    entries.front().run();
    entries.pop_front();
  }
  int64_t count(std::string_view method) const {
    return std::ranges::count(entries, method, &Entry::method);
  }

  std::deque<Entry> entries;
  std::vector<int64_t> decoded_rows;  // Of each step.
  std::function<void(const Method&, const Storage&)> before_run;
  int64_t waits = 0, copies = 0;
} queue;

class LateExecutor final : public Executor {
 public:
  explicit LateExecutor(std::unique_ptr<Executor> cpu) : cpu_(std::move(cpu)) {}

  void begin(Stream) override {}
  void end() noexcept override {}
  void wait() override {
    for (++queue.waits; !queue.entries.empty();) queue.pop();
  }
  bool idle() override {
    if (!queue.entries.empty()) queue.pop();
    return queue.entries.empty();
  }
  void post(std::byte* to, const std::byte* from, size_t bytes) override {
    ++queue.copies;
    queue.entries.push_back(
        {"", [to, own = std::vector(from, from + bytes)] { std::ranges::copy(own, to); }});
  }
  void upload(std::byte* to, const std::byte* from, size_t bytes) override {
    wait();
    std::copy_n(from, bytes, to);
  }
  void download(std::byte* to, const std::byte* from, size_t bytes) override {
    upload(to, from, bytes);
  }
  void zero(std::byte* to, size_t bytes) override { std::fill_n(to, bytes, std::byte{}); }
  void copy(const Tensor&, const Tensor&) override { CHECK(false); }

  void run(const Call& call) override {
    if (call.method.name == "decode") queue.decoded_rows.push_back(call.symbols[0]);
    const auto later = [this, &method = call.method, steps = call.steps, &storage = call.storage,
                        symbols = std::vector(call.symbols.begin(), call.symbols.end()),
                        inputs = std::vector(call.inputs.begin(), call.inputs.end())] {
      if (queue.before_run) queue.before_run(method, storage);
      cpu_->run({method, steps, storage, symbols, inputs, {}, {}, [] {}});
    };
    queue.entries.push_back({call.method.name, later});
  }

 private:
  std::unique_ptr<Executor> cpu_;
};

struct LateExecutable final : Executable {
  std::unique_ptr<Executor> executor() const override {
    return std::make_unique<LateExecutor>(cpu->executor());
  }
  std::unique_ptr<Executable> cpu;
};

class LateDevice final : public Device {
 public:
  explicit LateDevice(bool blocks = false) { info_.uses_host_memory = blocks; }

  const Info& info() const override { return info_; }
  Memory allocate(size_t bytes) override { return cpu_->allocate(bytes); }
  Memory allocate_visible(size_t bytes) override { return allocate(bytes); }
  bool accepts(std::string_view arch) const override { return cpu_->accepts(arch); }
  std::string build(std::string_view source, std::string_view arch) const override {
    return cpu_->build(source, arch);
  }
  std::unique_ptr<Executable> load(const Plan& plan,
                                   std::span<const std::string> binaries) override {
    auto executable = std::make_unique<LateExecutable>();
    executable->cpu = cpu_->load(plan, binaries);
    return executable;
  }

 private:
  std::shared_ptr<Device> cpu_ = open_device_named("cpu");
  Info info_ = cpu_->info();
};

// It has two slots, 32 positions, 24 tokens, and drafts by lookup.
std::shared_ptr<Session> session_on(std::shared_ptr<Device> device) {
  const Bundle bundle = read_bundle(FUSELINE_FILES "/version3/batch.fuse");
  return std::make_shared<Session>(std::make_shared<Program>(bundle, std::move(device)));
}

const Poll no_poll = [] {};

Generator::JobPtr add(Generator& generator, int64_t first, const GenerationOptions& options) {
  const auto job = std::make_shared<Job>(generator.model(), Texts{{first, 3}}, options);
  generator.add(job);
  return job;
}

void finish(Generator& generator, const Job& job) {
  while (!job.has_ended()) generator.advance(no_poll);
  CHECK(!job.error);
}

// Under these, a reply repeats too little for anything to be drafted.
constexpr char kNoRepeats[] = R"({"presence_penalty": 2, "frequency_penalty": 2})";

void no_token_waits_for_the_host(Generator& late) {
  for (const int64_t count : {1, 2}) {
    Generator::JobPtr last;
    for (int64_t n = 0; n < count; ++n) {
      last = add(late, n,
                 {.max_new_tokens = 12, .temperature = 0.1F, .config = kNoRepeats, .logprobs = 1});
    }
    while (last->delivered < 2) late.advance(no_poll);
    queue.decoded_rows.clear();
    queue.waits = queue.copies = 0;
    while (last->delivered < 8) {
      late.advance(no_poll);
      CHECK(queue.count("decode") == (count == 1 ? 3 : 1));
    }
    CHECK(queue.waits == 0 && queue.copies == 0 && queue.decoded_rows == std::vector(6, count));
    finish(late, *last);
  }
}

void a_mask_is_made_while_its_step_runs(Generator& late) {
  std::vector<std::string> pending;
  const auto fill = [&](std::span<uint32_t> mask) {
    pending.push_back(queue.entries.empty() ? "nothing" : queue.entries.back().method);
    mask[0] = 1U << pending.size();
  };
  const auto job = add(late, 7, {.max_new_tokens = 4, .constraint = {{fill, [](int64_t) {}}}});
  finish(late, *job);
  CHECK(pending == std::vector<std::string>{"prefill", "decode", "decode", "decode"});
  CHECK(job->texts[0] == std::vector<int64_t>{7, 3, 1, 2, 3, 4});
}

void a_slow_mask_is_made_beside_a_step_that_blocks() {
  Generator blocking(session_on(std::make_shared<LateDevice>(true)));
  std::counting_semaphore<> masks(0);
  queue.before_run = [&](const Method& method, const Storage&) {
    if (method.name == "decode") CHECK(masks.try_acquire_for(std::chrono::minutes(1)));
  };
  const auto fill = [&, made = 0](std::span<uint32_t> mask) mutable {
    if (made++ > 0) masks.release();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    mask[0] = 1U << made;
  };
  const auto job = add(blocking, 7, {.max_new_tokens = 3, .constraint = {{fill, [](int64_t) {}}}});
  finish(blocking, *job);
  CHECK(job->texts[0] == std::vector<int64_t>{7, 3, 1, 2, 3});
  queue.before_run = nullptr;
}

void a_fault_in_a_prompt_fails_only_its_job(Generator& late) {
  const auto other = add(late, 8, {.max_new_tokens = 12, .config = kNoRepeats});
  while (other->delivered < 2) late.advance(no_poll);
  queue.before_run = [](const Method& method, const Storage& storage) {
    if (method.name == "prefill") *reinterpret_cast<int32_t*>(storage.flag) = 1;
  };
  const auto faulty = add(late, 9, {.max_new_tokens = 4});
  finish(late, *other);
  CHECK(faulty->finish == Finish::Failed && other->delivered == 12);
  queue.before_run = nullptr;
}

// Each takes a slot that still has steps of an earlier job queued.
void jobs_come_and_go(Generator& late) {
  const GenerationOptions kinds[] = {
      {.max_new_tokens = 20, .config = R"({"eos_token_id": [0, 2, 4, 6, 8, 10, 12, 14, 16]})"},
      {.max_new_tokens = 7, .temperature = 2, .config = kNoRepeats, .logprobs = 2},
      {.max_new_tokens = 4, .config = R"({"no_repeat_ngram_size": 1})"},
      {.max_new_tokens = 24,
       .config = R"({"logit_bias": {"5": 50}, "frequency_penalty": 0.1})",
       .logprobs = 0}};
  const auto left = add(late, 23, {.max_new_tokens = 20});
  std::vector<Generator::JobPtr> jobs;
  for (int64_t n = 0; n < 8; ++n) jobs.push_back(add(late, 10 + n, kinds[n % 4]));
  while (left->delivered < 3) late.advance(no_poll);
  late.cancel(*left, 3);
  Generator cpu(session_on(open_device_named("cpu")));
  for (int64_t n = 0; n < 8; ++n) {
    const auto alone = add(cpu, 10 + n, kinds[n % 4]);
    finish(cpu, *alone);
    finish(late, *jobs[n]);
    CHECK(std::ranges::equal(jobs[n]->output, alone->output, [](const Token& a, const Token& b) {
      return a.id == b.id && a.logprob == b.logprob && a.top == b.top;
    }));
  }
  CHECK(jobs[0]->finish == Finish::Stop && jobs[7]->speculation.accepted > 0);
}

}  // namespace

int main() {
  a_slow_mask_is_made_beside_a_step_that_blocks();
  Generator late(session_on(std::make_shared<LateDevice>()));
  no_token_waits_for_the_host(late);
  a_mask_is_made_while_its_step_runs(late);
  a_fault_in_a_prompt_fails_only_its_job(late);
  jobs_come_and_go(late);
  return check::failed;
}
