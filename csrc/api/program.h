#pragma once

#include "api/fallbacks.h"
#include "core/program.h"
#include "core/vocabulary.h"

struct fuseline_program {
  fuseline_program(fuseline::Bundle bundle, const char* device,
                   std::span<const fuseline_fallback> given);

  std::shared_ptr<const fuseline::Program> program;
  fuseline::api::Fallbacks fallbacks;
  // What the interface lends.
  std::optional<fuseline::Vocabulary> vocabulary;
  std::vector<std::vector<fuseline_counted_axis>> counted;
  std::vector<std::vector<fuseline_port>> ports;
  std::vector<fuseline_method> methods;
  std::vector<fuseline_port> states;
};

namespace fuseline::api {

// Throws if the host may not call such a method.
const Method& method_at(const Plan& plan, size_t index);

}  // namespace fuseline::api
