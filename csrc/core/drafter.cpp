#include "core/drafter.h"

#include <algorithm>
#include <bit>

#include "core/generator.h"

namespace fuseline {
namespace {

// Each number of rows is a graph of its own, so a row's tokens with its proposal are 2, 4, 8 or 16.
int64_t rounded_proposal(int64_t wanted, int64_t most) {
  const auto whole = std::bit_floor(static_cast<uint64_t>(std::min(wanted, most) + 1));
  return static_cast<int64_t>(whole) - 1;
}

// The length of a match is how many tokens in a row it would have guessed right, at no cost. So
// that decides whether to propose, and how far.
class LookupDrafter final : public Drafter {
 public:
  void start(const Job&) override { needed_ = kShortestMatch; }

  bool is_hopeful(const Texts& texts) override { return least_match(texts) >= needed_; }

  std::vector<int64_t> propose(const Texts& texts, int64_t most, const Poll&) override {
    const int64_t length = least_match(texts), rows = std::ssize(texts.all);
    const int64_t count = length >= needed_ ? rounded_proposal(length + 1, most) : 0;
    std::vector<int64_t> tokens(count * rows);
    for (int64_t row = 0; row < rows; ++row) {
      if (!texts.live[row]) continue;
      const auto rest = std::span(texts.all[row]).subspan(longest_match(texts.all[row]).end);
      for (int64_t n = 0; n < count; ++n) tokens[n * rows + row] = rest[n % rest.size()];
    }
    return tokens;
  }

  void learn(int64_t, int64_t accepted) override {
    needed_ =
        accepted > 0 ? std::max(needed_ / 2, kShortestMatch) : std::min(needed_ * 2, kLongestMatch);
  }

 private:
  static constexpr int64_t kShortestMatch = 2, kLongestMatch = 64;

  struct Match {
    int64_t end = 0, length = 0;
  };

  // Of the text's end, with an earlier place. Among equals it is the latest.
  static Match longest_match(std::span<const int64_t> text) {
    Match best;
    for (int64_t end = std::ssize(text) - 1; end > best.length && best.length < kLongestMatch;
         --end) {
      const int64_t most = std::min(end, kLongestMatch);
      int64_t length = 0;
      while (length < most && text[end - 1 - length] == text[text.size() - 1 - length]) ++length;
      if (length > best.length) best = {end, length};
    }
    return best;
  }

  static int64_t least_match(const Texts& texts) {
    int64_t least = kLongestMatch;
    for (size_t row = 0; row < texts.all.size(); ++row) {
      if (texts.live[row]) least = std::min(least, longest_match(texts.all[row]).length);
    }
    return least;
  }

  int64_t needed_ = kShortestMatch;
};

// It samples with the model's own noise, so the two agree wherever their logits nearly do. After a
// proposal of which nothing is accepted, it rests for twice as many tokens as the last time.
class ModelDrafter final : public Drafter {
 public:
  ModelDrafter(std::unique_ptr<Generator> generator, int64_t vocabulary)
      : generator_(std::move(generator)), vocabulary_(vocabulary) {}

  void start(const Job& job) override {
    const GenerationOptions& own = job.options;
    options_ = {1, own.temperature, own.top_k, own.top_p, own.seed};
    min_p_ = job.config.min_p;
    wanted_ = kFirstProposal;
    rest_ = resting_ = 0;
  }

  void reset() override { generator_->forget(); }

  bool is_hopeful(const Texts&) override { return --resting_ < 0; }

  std::vector<int64_t> propose(const Texts& texts, int64_t most, const Poll& poll) override {
    std::vector<std::vector<int64_t>> prompts(texts.all.begin(), texts.all.end());
    for (auto& prompt : prompts) {  // Vocabularies may be padded differently.
      for (int64_t& token : prompt) token = std::min(token, vocabulary_ - 1);
    }
    options_.max_new_tokens = rounded_proposal(wanted_, most);
    const auto job = std::make_shared<Job>(generator_->model(), prompts, options_);
    job->config.min_p = min_p_;
    generator_->run(job, poll);
    std::vector<int64_t> tokens;
    for (const Token& token : job->output) tokens.push_back(token.id);
    return tokens;
  }

  void learn(int64_t proposed, int64_t accepted) override {
    wanted_ = accepted == proposed ? 2 * proposed + 1 : std::max(accepted + 2, proposed / 2);
    resting_ = rest_ = accepted > 0 ? 0 : std::clamp<int64_t>(2 * rest_, 1, kLongestRest);
  }

 private:
  static constexpr int64_t kFirstProposal = 3, kLongestRest = 128;

  std::unique_ptr<Generator> generator_;
  int64_t vocabulary_;
  GenerationOptions options_;
  float min_p_ = 0;
  int64_t wanted_ = kFirstProposal, rest_ = 0, resting_ = 0;
};

}  // namespace

std::unique_ptr<Drafter> lookup_drafter() { return std::make_unique<LookupDrafter>(); }

std::unique_ptr<Drafter> model_drafter(std::unique_ptr<Generator> generator, int64_t vocabulary) {
  return std::make_unique<ModelDrafter>(std::move(generator), vocabulary);
}

}  // namespace fuseline
