// Guesses at the next few tokens, which one step of the model then checks together.
#pragma once

#include <memory>

#include "core/device.h"
#include "core/request.h"

namespace fuseline {

class Generator;
class Job;

// A guess never changes a token. It only decides how many of them a step gives.
class Drafter {
 public:
  // Of `rows` of texts, the ones that have not ended.
  struct Texts {
    Prompts all;
    std::vector<bool> live;
  };

  virtual ~Drafter() = default;

  virtual void start(const Job& job) = 0;
  // Forgets any cache.
  virtual void reset() {}
  // Whether a proposal is worth a wait for the steps that are queued. It is asked once a token.
  virtual bool is_hopeful(const Texts& texts) = 0;
  // The same number of tokens for each row, from 0 to `most`: the first of every row, and so on.
  virtual std::vector<int64_t> propose(const Texts& texts, int64_t most, const Poll& poll) = 0;
  virtual void learn(int64_t proposed, int64_t accepted) = 0;
};

// Proposes what followed the same tokens earlier in the text.
std::unique_ptr<Drafter> lookup_drafter();
// Proposes what a smaller model generates.
std::unique_ptr<Drafter> model_drafter(std::unique_ptr<Generator> generator, int64_t vocabulary);

}  // namespace fuseline
