// Steers a point to a goal, a thousand times a second: control POLICY.fuse
//
// examples/policy.py makes the file. The policy draws its own noise, so a tick is one call.
#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <fuseline/fuseline.hpp>
#include <thread>

using Clock = std::chrono::steady_clock;

constexpr int kTicks = 1000;
constexpr auto kPeriod = std::chrono::milliseconds(1);
constexpr float kStride = 0.01f;

int main(int argc, char** argv) try {
  if (argc != 2) throw std::runtime_error("Usage: control POLICY.fuse");
  fuseline::Session session{fuseline::Program(argv[1])};
  session.seed(7);

  const int64_t shape[] = {1, 2};
  std::array<float, 2> goal{2, -1}, action{};  // The goal is as the point sees it.
  const auto observed = fuseline::tensor(goal.data(), shape);
  const auto chosen = fuseline::tensor(action.data(), shape);
  session.run({observed}, {chosen});  // The first call plans the rest.

  std::vector<double> latencies(kTicks);
  auto tick = Clock::now();
  for (double& latency : latencies) {
    std::this_thread::sleep_until(tick += kPeriod);
    const auto start = Clock::now();
    session.run({observed}, {chosen});
    latency = std::chrono::duration<double, std::micro>(Clock::now() - start).count();
    for (size_t axis = 0; axis < goal.size(); ++axis) goal[axis] -= kStride * action[axis];
  }

  std::ranges::sort(latencies);
  std::printf("%.2f from the goal; p50 %.1f us, p99 %.1f us\n", std::hypot(goal[0], goal[1]),
              latencies[kTicks / 2], latencies[kTicks * 99 / 100]);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
