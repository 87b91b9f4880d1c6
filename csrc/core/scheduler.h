#pragma once

#include <condition_variable>
#include <thread>

#include "core/generator.h"
#include "core/notifier.h"

namespace fuseline {

class Reply;

// Lets any number of threads share a generator. One thread at a time is its driver. A request that
// is alone, and that runs only as it is read, has its reader for that, so no token passes from one
// thread to another. Otherwise the scheduler has a thread, for as long as there is such work.
//
//   const auto reply = scheduler->submit(prompts, {.max_new_tokens = 100}, Pace::Eager);
//   while (reply->wait()) show(reply->read());
//
// No callback runs or is destroyed under its lock, so one may submit or cancel. It may not wait.
class Scheduler : public std::enable_shared_from_this<Scheduler> {
 public:
  enum class Pace {
    Eager,   // It runs whether or not it is read, and is refused if too many wait.
    AsRead,  // While it is alone.
  };
  struct Load {
    int64_t slots = 0, running = 0, waiting = 0;
  };

  static std::shared_ptr<Scheduler> create(const std::shared_ptr<Session>& session);

  const LanguageModel& model() const { return generator_.model(); }

  // It never waits for the device. A request that is refused changes nothing.
  std::unique_ptr<Reply> submit(Prompts prompts, GenerationOptions options, Pace pace);
  // Calls `work` on this thread, after the earlier requests and before the later ones.
  void run_alone(const std::function<void(Generator&)>& work, const Poll& poll);
  // No later request reuses what the caches hold.
  void reset();
  // Waits for its thread to go. From then on, requests advance only while a reader waits.
  void stop_thread(const Poll& poll = [] {});

  Load load();
  int64_t max_waiting();
  void set_max_waiting(int64_t count);
  // Of the latest request.
  Speculation speculation();

 private:
  friend class Reply;
  using Lock = std::unique_lock<std::mutex>;

  // What its reader and the driver share. Only the driver touches the job.
  struct Request {
    std::shared_ptr<Job> job;  // Null for `run_alone`.
    int64_t rows = 0;
    Pace pace = Pace::AsRead;
    bool is_added = false, is_dropped = false, precedes_reset = false;
    std::deque<Token> unread;
    int64_t read = 0, cached_tokens = 0;
    Finish finish = Finish::None;
    std::exception_ptr error;
    std::optional<Notifier> notifier;

    bool is_ready() const { return !unread.empty() || finish != Finish::None; }
    void notify();
  };
  using RequestPtr = std::shared_ptr<Request>;

  explicit Scheduler(const std::shared_ptr<Session>& session) : generator_(session) {}
  static void destroy(Scheduler* scheduler);

  bool is_lost() const;
  Lock enter();
  void refuse_driver() const;
  void sleep(Lock& lock, const Poll& poll);
  Load load(const Lock&) const;

  bool has_driver() const { return driver_ != std::thread::id(); }
  bool can_advance() const;
  bool needs_thread() const;
  void start_thread();
  void serve();
  template <class Work>
  void drive(Lock& lock, const Work& work);
  void step_down(Lock& lock);
  void sweep(Lock& lock);
  void update(Lock& lock);
  void take_turn(Lock& lock, const Poll& poll);
  void publish();
  void drop(Lock& lock, Request& request);

  Generator generator_;

  // The process's lock guards the rest, so a fork finds it whole.
  std::condition_variable changed_;
  std::vector<RequestPtr> requests_;  // In their order, until the generator has done with them.
  std::thread::id driver_;
  bool has_thread_ = false, allows_thread_ = true, forgets_ = false;
  int64_t sleepers_ = 0;
  uint32_t fork_depth_ = fork_depth();
  int64_t max_waiting_ = 256;
  const Request* latest_ = nullptr;
  Speculation speculation_;
};

// The tokens of a request: one for each of its rows, step after step. Any thread may call it.
class Reply {
 public:
  Reply(std::shared_ptr<Scheduler> scheduler, Scheduler::RequestPtr request);
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;
  ~Reply() { cancel(); }

  // Waits for a token or the end, and returns whether `read` has something to give or to throw.
  // If `poll` throws, the request goes on.
  bool wait(const Poll& poll = [] {});
  // Never waits. After the last token of a request that has failed, it throws the cause.
  std::vector<Token> read(size_t most = SIZE_MAX);
  // Drops what is unread. Its slot keeps the tokens that were read.
  void cancel() noexcept;
  // Also waits for any of its callbacks that is running on another thread.
  void close() noexcept;

  // Readable while there is something to read, and from the end on.
  int descriptor();
  // None until all has been read.
  Finish finish();
  int64_t rows() const { return request_->rows; }
  int64_t prompt_tokens() const { return prompt_tokens_; }
  // Of the first prompt. It is known by the first token.
  int64_t cached_tokens();

 private:
  std::shared_ptr<Scheduler> scheduler_;
  Scheduler::RequestPtr request_;
  int64_t prompt_tokens_;
};

}  // namespace fuseline
