#include "core/control_flow.h"

#include <algorithm>

namespace fuseline {
namespace {

struct Interpreter {
  void run(Steps steps) {
    while (!steps.empty()) {
      const size_t straight = std::ranges::find_if(steps, &Step::nests) - steps.begin();
      if (straight > 0) {
        executor.run(on(steps.first(straight)));
      } else if (steps.front().runs(symbols)) {
        enter(steps.front());
      }
      steps = steps.subspan(std::max<size_t>(straight, 1));
      call.poll();
    }
  }

  void enter(const Step& step) {
    if (const auto* choice = std::get_if<IfStep>(&step.work)) {
      run(holds(choice->condition) ? choice->then : choice->otherwise);
    } else if (const auto* loop = std::get_if<WhileStep>(&step.work)) {
      for (run(loop->test); holds(loop->condition); run(loop->test)) {
        run(loop->body);
        call.poll();  // Both may be empty.
      }
    } else {
      repeat(std::get<RepeatStep>(step.work));
    }
  }

  void repeat(const RepeatStep& step) {
    const int64_t count = step.count(symbols);
    if (count <= 0 || step.body.empty()) return;
    const bool is_alone =
        step.counter == call.method.symbols.size() && std::ranges::none_of(step.body, &Step::nests);
    if (is_alone && executor.run_unrolled(on(step.body), count)) return;
    for (int64_t turn = 0; turn < count; ++turn) {
      symbols[step.counter] = turn;
      run(step.body);
    }
  }

  bool holds(const Ref& condition) {
    std::byte truth{};
    executor.download(&truth, call.address(condition), 1);
    return truth != std::byte{};
  }

  Call on(Steps steps) const {
    Call part = call;
    part.steps = steps;
    return part;
  }

  Executor& executor;
  const Call& call;
  std::span<int64_t> symbols;
};

}  // namespace

void run_nested(Executor& executor, const Call& call, std::span<int64_t> symbols) {
  Interpreter{executor, call, symbols}.run(call.steps);
}

}  // namespace fuseline
