#include "cpu/thread_pool.h"

#include <algorithm>

#include "check.h"

using fuseline::cpu::ThreadPool;

namespace {

template <class Work>
void run(ThreadPool& pool, int64_t tasks, const Work& work) {
  const auto call = [](const void* context, int64_t begin, int64_t end, int thread) {
    (*static_cast<const Work*>(context))(begin, end, thread);
  };
  pool.run(tasks, call, &work);
}

void runs_each_task_once(ThreadPool& pool) {
  for (int64_t tasks = 1; tasks < 2000; ++tasks) {
    std::vector<int> counts(tasks);
    run(pool, tasks, [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) ++counts[i];
    });
    CHECK(std::ranges::count(counts, 1) == tasks);
  }
}

void splits_more_tasks_than_32_bits_hold(ThreadPool& pool) {
  const int64_t tasks = (int64_t{1} << 62) + 5;
  std::atomic<int64_t> total = 0;
  run(pool, tasks, [&](int64_t begin, int64_t end, int) { total += end - begin; });
  CHECK(total == tasks);
}

// The first task waits for all the others, so this ends only if workers wake up and steal.
void steals_from_a_slow_thread(ThreadPool& pool) {
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  const int64_t tasks = 100;
  std::atomic<int64_t> done = 0;
  run(pool, tasks, [&](int64_t begin, int64_t end, int) {
    done += end - begin;
    while (begin == 0 && done < tasks) std::this_thread::yield();
  });
}

}  // namespace

int main() {
  ThreadPool alone(1), pool(5);
  runs_each_task_once(alone);
  std::thread other([&] { runs_each_task_once(pool); });
  runs_each_task_once(pool);
  other.join();
  splits_more_tasks_than_32_bits_hold(pool);
  steals_from_a_slow_thread(pool);
  return check::failed;
}
