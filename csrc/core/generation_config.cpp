#include "core/generation_config.h"

#include <algorithm>
#include <cctype>
#include <cfloat>
#include <charconv>
#include <map>

#include "core/error.h"
#include "core/json.h"
#include "core/request.h"

namespace fuseline {
namespace {

struct Unimplemented {
  std::string_view name;
  std::optional<double> off;  // Beside null, false and the empty list.
};

// What a call may name only to turn it off. It may do the same with any setting of the checkpoint.
constexpr Unimplemented kUnimplemented[] = {
    {"num_beam_groups", 1},
    {"num_return_sequences", 1},
    {"encoder_no_repeat_ngram_size", 0},
    {"encoder_repetition_penalty", 1},
    {"guidance_scale", 1},
    {"penalty_alpha", 0},
    {"typical_p", 1},
    {"epsilon_cutoff", 0},
    {"eta_cutoff", 0},
    {"top_h"},
    {"bad_words_ids"},
    {"sequence_bias"},
    {"force_words_ids"},
    {"constraints"},
    {"dola_layers"},
    {"exponential_decay_length_penalty"},
    {"remove_invalid_values"},
    {"stop_strings"},
    {"max_time"},
    {"token_healing"},
    {"watermarking_config"},
    {"return_timestamps"},
};

// The settings that have not been read yet.
class UnreadSettings {
 public:
  UnreadSettings(const Json& checkpoint, const Json& call) : checkpoint_(checkpoint) {
    for (const Json* source : {&checkpoint, &call}) {
      for (const Json& member : source->members()) values_[member.key()] = &member;
    }
  }

  bool has(std::string_view name) const { return values_.contains(name); }

  // Null if the setting is absent or null.
  const Json* take(std::string_view name) {
    const auto found = values_.extract(name);
    return found && !found.mapped()->is_null() ? found.mapped() : nullptr;
  }

  void refuse_the_rest() const {
    for (const auto& [name, value] : values_) {
      const auto* known = std::ranges::find(kUnimplemented, name, &Unimplemented::name);
      const bool listed = known != std::end(kUnimplemented);
      if (!listed && !checkpoint_.find(name)) fail("there is no setting '", name, "'.");
      if (value->is_null() || value->text() == "false" || value->text() == "[]") continue;
      if (listed && value->is_number() && value->number() == known->off) continue;
      fail(value == checkpoint_.find(name) ? "the model's generation_config" : "the call", " sets ",
           name, " to ", value->text(),
           ", which is not implemented.\nTo generate without it, pass ", name,
           "=None, or from C or the command line {\"", name, "\": null}.");
    }
  }

 private:
  const Json& checkpoint_;
  std::map<std::string_view, const Json*> values_;
};

// One id, or a list of them.
std::vector<int64_t> token_ids(const Generation& model, const Json* json) {
  std::vector<int64_t> ids;
  if (!json) return ids;
  for (const Json& id : json->text().starts_with('[') ? json->items() : std::span(json, 1)) {
    if (!id.is_integer()) fail(json->key(), " must be token ids, not ", json->text(), ".");
    ids.push_back(id.integer());
  }
  check_ids(model, ids, json->key() == "eos_token_id" ? "the list of end tokens" : json->key());
  return ids;
}

std::optional<int64_t> token_count(const Json* json) {
  if (!json) return std::nullopt;
  if (!json->is_integer() || json->integer() < 0) {
    fail(json->key(), " must be an integer of at least 0, not ", json->text(), ".");
  }
  return json->integer();
}

float penalty_factor(const Json* json) {
  if (!json) return 1;
  if (!json->is_number() || json->number() < FLT_MIN || json->number() > FLT_MAX) {
    fail(json->key(), " must be a finite number above 0, not ", json->text(), ".");
  }
  return static_cast<float>(json->number());
}

float number_within(const Json* json, std::string_view name, double least, double most) {
  if (!json) return 0;
  if (!json->is_number() || json->number() < least || json->number() > most) {
    fail(name, " must be a number from ", least, " to ", most, ", not ", json->text(), ".");
  }
  return static_cast<float>(json->number());
}

std::vector<std::pair<int64_t, float>> read_bias(const Generation& model, const Json* json) {
  std::vector<std::pair<int64_t, float>> bias;
  if (!json) return bias;
  if (!json->text().starts_with('{')) fail("logit_bias must map token ids to numbers.");
  for (const Json& member : json->members()) {
    const char *first = member.key().data(), *last = first + member.key().size();
    int64_t id = -1;
    if (std::from_chars(first, last, id).ptr != last || id < 0 || id >= model.vocabulary) {
      fail("logit_bias has the key ", member.key(), ", and the model's ids are from 0 to ",
           model.vocabulary - 1, ".");
    }
    bias.emplace_back(id, number_within(&member, "each value of logit_bias", -100, 100));
  }
  return bias;
}

void read_beams(const Generation& model, UnreadSettings& settings, GenerationConfig& config) {
  config.num_beams = std::max<int64_t>(token_count(settings.take("num_beams")).value_or(1), 1);
  if (config.num_beams > model.max_beams) {
    fail("num_beams is ", config.num_beams, ", and max_beams is ", model.max_beams,
         ".\nCompile with max_beams=", config.num_beams,
         ", or pass num_beams=1, or from C or the command line {\"num_beams\": 1}.");
  }
  if (const Json* json = settings.take("length_penalty")) {
    if (!json->is_number()) fail("length_penalty must be a number, not ", json->text(), ".");
    config.length_penalty = static_cast<float>(json->number());
  }
  if (const Json* json = settings.take("renormalize_logits"); json && json->text() != "false") {
    if (json->text() != "true") {
      fail("renormalize_logits must be True or False, not ", json->text(), ".");
    }
    config.renormalize_logits = true;
  }
  if (const Json* json = settings.take("early_stopping"); json && json->text() != "false") {
    if (json->text() != "true" && json->text() != R"("never")") {
      fail("early_stopping must be True, False or \"never\", not ", json->text(), ".");
    }
    using enum GenerationConfig::EarlyStopping;
    config.early_stopping = json->text() == "true" ? Always : Never;
  }
}

int64_t named_token(const Json& names, const Json& given) {
  std::string name = given.text().starts_with('"') ? given.string() : "";
  std::ranges::transform(name, name.begin(), [](unsigned char x) { return std::tolower(x); });
  const Json* found = names.find(name);
  if (!found) fail("the model has no ", given.key(), " ", given.text(), ".");
  return found->integer();
}

// A speech model's is its start, the language, the task, and a token that says "no timestamps".
void read_decoder_prompt(const Json& source, UnreadSettings& settings, GenerationConfig& config) {
  auto& prompt = config.decoder_prompt;
  for (const Json& token : source["prompt"].items()) {
    prompt.push_back(token.is_null() ? GenerationConfig::kDetected : token.integer());
  }
  if (prompt.empty()) fail("the program is malformed: its decoder has no prompt.");
  const Json* languages = source.find("languages");
  if (!languages) return;
  for (const Json& token : languages->members()) config.languages.push_back(token.integer());
  const auto setting = [&](std::string_view name) {
    return settings.has(name) ? settings.take(name) : source.find(name);
  };
  const Json *language = setting("language"), *task = setting("task");
  if (!language && !task) return;
  prompt = {prompt.front(),
            language ? named_token(*languages, *language) : GenerationConfig::kDetected,
            task ? named_token(source["tasks"], *task) : source["tasks"]["transcribe"].integer(),
            prompt.back()};
}

}  // namespace

GenerationConfig read_config(const Generation& model, std::string_view overrides) try {
  const Json checkpoint = Json::parse(model.config ? std::string_view(*model.config) : "{}");
  const Json call = Json::parse(overrides);
  UnreadSettings settings(checkpoint, call);
  const auto ids = [&](std::string_view name) { return token_ids(model, settings.take(name)); };
  const auto number = [&](std::string_view name, double least, double most) {
    return number_within(settings.take(name), name, least, most);
  };

  GenerationConfig config;
  config.end_tokens = settings.has("eos_token_id") ? ids("eos_token_id") : model.end_tokens;
  std::vector<int64_t> pads = ids("pad_token_id");
  if (pads.empty() && model.config) pads = config.end_tokens;
  config.pad_token = pads.empty() ? model.pad_token : pads[0];
  config.repetition_penalty = penalty_factor(settings.take("repetition_penalty"));
  config.suppress_tokens = ids("suppress_tokens");
  config.begin_suppress_tokens = ids("begin_suppress_tokens");
  config.forced_bos_tokens = ids("forced_bos_token_id");
  config.forced_eos_tokens = ids("forced_eos_token_id");
  config.min_new_tokens = token_count(settings.take("min_new_tokens"));
  config.min_length = token_count(settings.take("min_length")).value_or(0);
  config.no_repeat_ngram_size = token_count(settings.take("no_repeat_ngram_size")).value_or(0);
  config.min_p = number("min_p", 0, 1);
  config.presence_penalty = number("presence_penalty", -2, 2);
  config.frequency_penalty = number("frequency_penalty", -2, 2);
  config.logit_bias = read_bias(model, settings.take("logit_bias"));
  read_beams(model, settings, config);
  if (model.source) read_decoder_prompt(Json::parse(model.source->start), settings, config);
  settings.refuse_the_rest();
  return config;
} catch (const Error& error) {
  fail<BadInput>("Cannot generate: ", error.what());
}

}  // namespace fuseline
