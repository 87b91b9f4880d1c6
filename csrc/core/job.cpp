#include "core/job.h"

#include <algorithm>
#include <utility>

#include "core/error.h"

namespace fuseline {
namespace {

void check_search(const Job& job) {
  const GenerationOptions& options = job.options;
  if (options.temperature > 0) {
    fail<BadInput>("num_beams is ", job.config.num_beams, ", and a beam search cannot sample.\n",
                   "Pass num_beams=1, or a temperature of 0.");
  }
  if (options.logprobs || options.constraint) {
    fail<BadInput>("num_beams is ", job.config.num_beams, ", and a beam search takes neither ",
                   "logprobs nor a constraint.\nPass num_beams=1.");
  }
  if (const int64_t most = job.steps_until_switch(); most < options.max_new_tokens) {
    fail<BadInput>("A beam search cannot cross the length at which the model's rotary embedding ",
                   "changes.\nAsk for at most ", most, " new tokens, or pass num_beams=1.");
  }
}

}  // namespace

Texts decoder_prompts(const LanguageModel& model, const NamedTensors& inputs,
                      const GenerationConfig& config) {
  const int64_t count = count_sources(model.session().program().plan(), model.limits(), inputs);
  if (std::ranges::count(config.decoder_prompt, GenerationConfig::kDetected) > 0) {
    check_ids(model.limits(), config.languages, "The list of languages");
    if (config.languages.empty()) fail<BadInput>("The model has no languages to choose from.");
    if (config.decoder_prompt[0] < 0) fail("The program is malformed: its decoder has no start.");
  }
  return Texts(count, config.decoder_prompt);
}

Job::Job(const LanguageModel& model, Prompts prompts, GenerationOptions given)
    : limits(model.limits()), options(std::move(given)), texts(prompts.begin(), prompts.end()) {
  check_options(options);
  config = read_config(limits, options.config);
  if (limits.source && texts.empty()) {
    texts = decoder_prompts(model, options.inputs, config);
    const auto place = std::ranges::find(config.decoder_prompt, GenerationConfig::kDetected);
    if (place != config.decoder_prompt.end()) {
      language_position = place - config.decoder_prompt.begin();
      for (auto& text : texts) text[*language_position] = text[0];
    }
  }
  sequences = read_sequences(model.session().program().plan(), limits, texts, options.inputs,
                             options.max_new_tokens);
  options.inputs.clear();
  for (Sequence& sequence : sequences) {
    if (texts.size() < sequences.size()) texts.push_back(sequence.tokens);
    prompt_lengths.push_back(std::ssize(sequence.tokens));
    if (language_position) sequence.tokens.resize(*language_position);
  }
  if (rows() > 1 && (options.is_single || options.logprobs || options.constraint)) {
    fail<BadInput>("The inputs must have a batch of one, not ", rows(),
                   ".\nSubmit each by itself.");
  }
  if (searches()) check_search(*this);
  processing = plan_processing(limits, config, texts, options);
  reply_lengths.resize(rows());
  is_live.resize(rows(), true);
}

int64_t Job::steps_until_switch() const {
  int64_t least = INT32_MAX;
  for (const int64_t length : prompt_lengths) {
    const int64_t room = limits.rotary_switch.value_or(0) - length;
    if (room >= 0 && room + 1 >= queued) least = std::min(least, room + 1 - queued);
  }
  return least;
}

std::vector<int64_t> Job::fed_text(int64_t row, int64_t new_tokens) const {
  const auto prompt = std::span(sequences[row].tokens).first(prompt_lengths[row]);
  std::vector<int64_t> text(prompt.begin(), prompt.end());
  std::copy_n(texts[row].begin() + prompt_lengths[row], new_tokens, std::back_inserter(text));
  return text;
}

void Job::set_languages(std::span<const float> logits) {
  for (int64_t row = 0; row < rows(); ++row) {
    const auto score = [&](int64_t token) { return logits[row * limits.vocabulary + token]; };
    texts[row][*language_position] = std::ranges::max(config.languages, {}, score);
    sequences[row].tokens = texts[row];
  }
  language_position.reset();
  processing = plan_processing(limits, config, texts, options);
}

Texts Job::replies() const {
  Texts found(rows());
  for (int64_t row = 0; row < rows(); ++row) {
    found[row].assign(texts[row].begin() + prompt_lengths[row], texts[row].end());
    std::fill(found[row].begin() + reply_lengths[row], found[row].end(), config.pad_token);
  }
  return found;
}

void Job::make_mask() {
  if (!options.constraint || std::exchange(masked, queued) == queued) return;
  mask.assign(mask_words(limits.vocabulary), 0);
  const auto start = std::chrono::steady_clock::now();
  options.constraint->fill(mask);
  slowest_mask = std::max(slowest_mask, std::chrono::steady_clock::now() - start);
}

void Job::process_on_host(Prompts replies, std::span<float> scores) const {
  Texts prompts;
  for (int64_t row = 0; row < rows(); ++row) {
    prompts.emplace_back(texts[row].begin(), texts[row].begin() + prompt_lengths[row]);
  }
  const size_t vocabulary = limits.vocabulary;
  for (size_t n = 0; n < replies.size(); ++n) {
    const size_t row = n / (replies.size() / prompts.size());
    const auto own = scores.subspan(n * vocabulary, vocabulary);
    std::vector<int64_t> text = prompts[row];
    if (row < options.padding.size()) {  // transformers counts it as text.
      text.insert(text.begin(), options.padding[row].begin(), options.padding[row].end());
    }
    text.insert(text.end(), replies[n].begin(), replies[n].end());
    ban_repeats(text, config.no_repeat_ngram_size, own);
    if (processing) processing->apply(row, replies[n], own);
  }
  if (options.processor) options.processor(prompts, replies, scores);
  if (options.constraint) apply_mask(mask, scores);
}

void Job::deliver(std::vector<Token> tokens) {
  for (int64_t row = 0; row < rows(); ++row) {
    const int64_t id = tokens[row].id;
    if (is_live[row] && (id < 0 || id >= limits.vocabulary)) {
      fail("The model chose ", id, ", which is not a token: its logits may have overflowed.\n",
           "Compile with a wider dtype.");
    }
  }
  if (options.constraint) {
    const int64_t id = tokens[0].id;
    if (!allows(mask, id) ||
        (processing && !processing->allows(0, delivered, processing->marks[id]))) {
      fail("The constraint and the other settings leave no choice for new token ", delivered, ".");
    }
    options.constraint->accept(id);
  }
  for (int64_t row = 0; row < rows(); ++row) {
    if (is_live[row]) {
      texts[row].push_back(tokens[row].id);
      ++reply_lengths[row];
      is_live[row] = std::ranges::count(config.end_tokens, tokens[row].id) == 0;
    } else {
      texts[row].push_back(texts[row].back());
      tokens[row].id = config.pad_token;
    }
  }
  std::ranges::move(tokens, std::back_inserter(output));
  ++delivered;
}

Finish Job::outcome() const {
  if (std::ranges::count(is_live, true) == 0) return Finish::Stop;
  return delivered == options.max_new_tokens ? Finish::Length : Finish::None;
}

}  // namespace fuseline
