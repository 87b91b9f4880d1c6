#pragma once

#include "core/error.h"
#include "core/plan.h"

namespace fuseline::cuda {

// Calls `action`, and puts `subject`, a step or some words, in front of any error that it throws.
template <class Subject, class Action>
auto explaining(const Subject& subject, const Action& action) {
  try {
    return action();
  } catch (const Error& error) {
    if constexpr (std::is_same_v<Subject, Step>) {
      fail(subject.describe(), ": ", error.what());
    } else {
      fail(subject, ": ", error.what());
    }
  }
}

// Calls `attempt`. If that throws an error, keeps its words in `refusal`.
template <class Attempt>
bool succeeds(std::string& refusal, const Attempt& attempt) {
  try {
    attempt();
    return true;
  } catch (const Error& error) {
    refusal = error.what();
    return false;
  }
}

}  // namespace fuseline::cuda
