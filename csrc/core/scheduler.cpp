#include "core/scheduler.h"

#include <algorithm>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace fuseline {
namespace {

constexpr std::chrono::milliseconds kPollPeriod(20);

// Gives a lock up for a while.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<std::mutex>& lock) : lock_(lock) { lock_.unlock(); }
  ~Unlocked() { lock_.lock(); }

 private:
  std::unique_lock<std::mutex>& lock_;
};

}  // namespace

void Scheduler::Request::notify() {
  if (notifier) notifier->set(is_ready());
}

std::shared_ptr<Scheduler> Scheduler::create(const std::shared_ptr<Session>& session) {
  return {new Scheduler(session), destroy};
}

// Each reply has been dropped, so its thread is about to go. One of its callbacks may be the
// caller.
void Scheduler::destroy(Scheduler* scheduler) {
  Lock lock = lock_process();
  if (scheduler->is_lost()) return;
  if (scheduler->driver_ == std::this_thread::get_id()) {
    return std::thread(destroy, scheduler).detach();
  }
  lock.unlock();
  scheduler->stop_thread();
  delete scheduler;
}

bool Scheduler::is_lost() const {
  return fork_depth_ != fork_depth() && (has_driver() || sleepers_ > 0);
}

Scheduler::Lock Scheduler::enter() {
  model().session().program().device().refuse_if_inherited();
  Lock lock = lock_process();
  if (is_lost()) {
    fail("The session was in the middle of a call when the process forked, so its state is lost ",
         "here.\nMake a new session in this process.");
  }
  fork_depth_ = fork_depth();
  return lock;
}

void Scheduler::refuse_driver() const {
  if (driver_ != std::this_thread::get_id()) return;
  fail<BadInput>("The session was called from within one of its own calls.\n",
                 "Use another session there.");
}

void Scheduler::sleep(Lock& lock, const Poll& poll) {
  ++sleepers_;
  changed_.wait_for(lock, kPollPeriod);
  --sleepers_;
  const Unlocked unlocked(lock);
  poll();
}

std::unique_ptr<Reply> Scheduler::submit(Prompts prompts, GenerationOptions options, Pace pace) {
  const auto job = std::make_shared<Job>(model(), prompts, std::move(options));
  const auto request = std::make_shared<Request>();
  request->job = job;
  request->rows = job->rows();
  request->pace = pace;
  auto reply = std::make_unique<Reply>(shared_from_this(), request);
  const Lock lock = enter();
  requests_.push_back(request);
  if (const int64_t waiting = load(lock).waiting; pace == Pace::Eager && waiting > max_waiting_) {
    requests_.pop_back();
    fail<QueueFull>("All slots are taken, and ", waiting - 1, " requests are waiting, where ",
                    "max_waiting is ", max_waiting_, ".\nTry again later.");
  }
  latest_ = request.get();
  speculation_ = {};
  start_thread();
  return reply;
}

void Scheduler::run_alone(const std::function<void(Generator&)>& work, const Poll& poll) {
  const auto ticket = std::make_shared<Request>();
  Lock lock = enter();
  refuse_driver();
  requests_.push_back(ticket);
  start_thread();
  try {
    while (has_driver() || requests_.front() != ticket) {
      const bool helps = !has_driver() && can_advance();
      helps ? drive(lock, [&] { take_turn(lock, poll); }) : sleep(lock, poll);
    }
  } catch (...) {
    drop(lock, *ticket);
    throw;
  }
  drive(lock, [&] {
    update(lock);
    ticket->is_dropped = true;
    const Unlocked unlocked(lock);
    work(generator_);
  });
}

void Scheduler::reset() {
  const Lock lock = enter();
  forgets_ = true;
  for (const RequestPtr& request : requests_) request->precedes_reset = true;
}

void Scheduler::stop_thread(const Poll& poll) {
  Lock lock = lock_process();
  if (is_lost()) return;
  fork_depth_ = fork_depth();
  allows_thread_ = false;
  while (has_thread_ && driver_ != std::this_thread::get_id()) sleep(lock, poll);
}

Scheduler::Load Scheduler::load() { return load(enter()); }

// A request counts as running once there is room for it, though the driver may be in a step.
Scheduler::Load Scheduler::load(const Lock&) const {
  const bool has_slots = model().limits().has_slots();
  Load found{has_slots ? model().limits().max_batch : 1};
  int64_t room = found.slots;
  for (const RequestPtr& request : requests_) {
    if (request->is_dropped) continue;
    room = request->job ? room - (has_slots ? request->rows : 1) : -1;
    if (request->job) ++(room >= 0 ? found.running : found.waiting);
  }
  return found;
}

int64_t Scheduler::max_waiting() {
  const Lock lock = enter();
  return max_waiting_;
}

void Scheduler::set_max_waiting(int64_t count) {
  if (count < 0) fail<BadInput>("max_waiting must be at least 0, not ", count, ".");
  const Lock lock = enter();
  max_waiting_ = count;
}

Speculation Scheduler::speculation() {
  const Lock lock = enter();
  return speculation_;
}

bool Scheduler::can_advance() const {
  return !requests_.empty() && (requests_.front()->job || requests_.front()->is_dropped);
}

bool Scheduler::needs_thread() const {
  if (!allows_thread_ || !can_advance()) return false;
  return requests_.size() > 1 || requests_.front()->pace == Pace::Eager;
}

void Scheduler::start_thread() {
  if (has_driver() || !needs_thread()) return;
  try {
    std::thread thread(&Scheduler::serve, this);
    driver_ = thread.get_id();
    has_thread_ = true;
    thread.detach();
  } catch (const std::system_error& error) {
    const Error cause(concat("Cannot start the scheduler's thread: ", error.what(), "."));
    for (const RequestPtr& request : requests_) {
      if (request->pace != Pace::Eager || request->is_dropped) continue;
      request->error = std::make_exception_ptr(cause);
      request->finish = Finish::Failed;
      request->is_dropped = true;
      request->notify();
    }
  }
}

// It steps down under the very lock that gave out its last token, so a reader may fork at once.
void Scheduler::serve() {
  Lock lock = lock_process();
  while (needs_thread()) take_turn(lock, [] {});
  step_down(lock);
}

template <class Work>
void Scheduler::drive(Lock& lock, const Work& work) {
  driver_ = std::this_thread::get_id();
  try {
    work();
  } catch (...) {
    step_down(lock);
    throw;
  }
  step_down(lock);
}

void Scheduler::step_down(Lock& lock) {
  sweep(lock);
  driver_ = {};
  has_thread_ = false;
  start_thread();
  changed_.notify_all();
}

// Takes those that were dropped out of the generator, which destroys their callbacks.
void Scheduler::sweep(Lock& lock) {
  while (true) {
    const auto found = std::ranges::find(requests_, true, &Request::is_dropped);
    if (found == requests_.end()) return;
    const Request* request = found->get();
    if (const auto& job = request->job) {
      const int64_t steps = request->read / request->rows;
      const Unlocked unlocked(lock);
      generator_.cancel(*job, steps);
      job->error = nullptr;
    }
    std::erase_if(requests_, [&](const RequestPtr& other) { return other.get() == request; });
  }
}

// Tells the generator what has changed.
void Scheduler::update(Lock& lock) {
  sweep(lock);
  if (std::exchange(forgets_, false)) generator_.forget();
  for (const RequestPtr& request : requests_) {
    if (!request->job) break;
    if (std::exchange(request->is_added, true)) continue;
    request->job->is_forgotten = request->precedes_reset;
    generator_.add(request->job);
  }
}

void Scheduler::take_turn(Lock& lock, const Poll& poll) {
  update(lock);
  {
    const Unlocked unlocked(lock);
    poll();
    generator_.advance(poll);
  }
  publish();
}

void Scheduler::publish() {
  for (const RequestPtr& request : requests_) {
    if (!request->is_added || request->is_dropped) continue;
    Job& job = *request->job;
    std::ranges::move(job.output, std::back_inserter(request->unread));
    job.output.clear();
    request->cached_tokens = job.cached_tokens;
    request->finish = job.finish;
    request->error = std::exchange(job.error, nullptr);
    request->notify();
    if (request.get() == latest_) speculation_ = job.speculation;
  }
  std::erase_if(requests_, [](auto& x) { return x->finish != Finish::None && !x->is_dropped; });
  changed_.notify_all();
}

void Scheduler::drop(Lock& lock, Request& request) {
  request.is_dropped = true;
  has_driver() ? changed_.notify_all() : drive(lock, [] {});
}

Reply::Reply(std::shared_ptr<Scheduler> scheduler, Scheduler::RequestPtr request)
    : scheduler_(std::move(scheduler)),
      request_(std::move(request)),
      prompt_tokens_(request_->job->prompt_lengths[0]) {}

bool Reply::wait(const Poll& poll) {
  Scheduler& scheduler = *scheduler_;
  Scheduler::Lock lock = scheduler.enter();
  while (!request_->is_ready()) {
    scheduler.refuse_driver();
    if (scheduler.has_driver() || !scheduler.can_advance()) {
      scheduler.sleep(lock, poll);
    } else {
      scheduler.drive(lock, [&] { scheduler.take_turn(lock, poll); });
    }
  }
  return !request_->unread.empty() || request_->finish == Finish::Failed;
}

std::vector<Token> Reply::read(size_t most) {
  Scheduler::Lock lock = scheduler_->enter();
  auto& unread = request_->unread;
  if (unread.empty() && request_->finish == Finish::Failed) {
    // It is given away, since what a callback threw may come to refer to this reply.
    const std::exception_ptr error = std::exchange(request_->error, nullptr);
    lock.unlock();
    if (error) std::rethrow_exception(error);
    fail("The request has failed, as an earlier read has said.");
  }
  const auto end = unread.begin() + static_cast<ptrdiff_t>(std::min(most, unread.size()));
  std::vector tokens(std::move_iterator(unread.begin()), std::move_iterator(end));
  unread.erase(unread.begin(), end);
  request_->read += std::ssize(tokens);
  request_->notify();
  return tokens;
}

void Reply::cancel() noexcept {
  Scheduler::Lock lock = lock_process();
  if (scheduler_->is_lost()) return;
  scheduler_->fork_depth_ = fork_depth();
  if (request_->finish != Finish::None && request_->unread.empty()) return;
  request_->unread.clear();
  request_->finish = Finish::Cancelled;
  request_->notify();
  if (std::ranges::count(scheduler_->requests_, request_) > 0) scheduler_->drop(lock, *request_);
}

void Reply::close() noexcept {
  cancel();
  Scheduler& scheduler = *scheduler_;
  Scheduler::Lock lock = lock_process();
  if (scheduler.is_lost() || scheduler.driver_ == std::this_thread::get_id()) return;
  while (scheduler.has_driver() && std::ranges::count(scheduler.requests_, request_) > 0) {
    scheduler.sleep(lock, [] {});
  }
}

int Reply::descriptor() {
  const Scheduler::Lock lock = scheduler_->enter();
  if (!request_->notifier) request_->notifier.emplace();
  request_->notify();
  return request_->notifier->descriptor();
}

Finish Reply::finish() {
  const Scheduler::Lock lock = scheduler_->enter();
  return request_->unread.empty() ? request_->finish : Finish::None;
}

int64_t Reply::cached_tokens() {
  const Scheduler::Lock lock = scheduler_->enter();
  return request_->cached_tokens;
}

}  // namespace fuseline
