#pragma once

#include "api/boundary.h"
#include "api/program.h"
#include "core/scheduler.h"

struct fuseline_session {
  explicit fuseline_session(const fuseline_program& loaded);

  static_assert(std::atomic<bool>::is_always_lock_free, "A signal handler sets it.");
  std::atomic<bool> interrupted = false;
  fuseline::Poll poll = [this] {
    if (!interrupted.load(std::memory_order_relaxed)) return;
    fuseline::fail<fuseline::Interrupted>("The call was interrupted.");
  };

  fuseline::Turns turns;
  std::shared_ptr<fuseline::Session> session;
  std::shared_ptr<fuseline::Scheduler> scheduler;  // Of a language model.
  fuseline::api::Fallbacks fallbacks;

  // For the call in progress. They are kept so that it allocates nothing.
  std::vector<fuseline::Tensor> inputs, outputs;
  fuseline::api::Fallbacks::Scratch scratch;
};

namespace fuseline::api {

template <class Work>
fuseline_status in_turn(fuseline_session* session, const Work& work) {
  return guarded([&] {
    const std::lock_guard turn(required(session, "session")->turns);
    session->interrupted.store(false, std::memory_order_relaxed);
    work(*session);
  });
}

}  // namespace fuseline::api
