#include "core/caches.h"

#include <algorithm>

#include "core/error.h"

namespace fuseline {
namespace {

bool is_given(int64_t token) { return token < 0; }

}  // namespace

void Caches::clear() { std::ranges::fill(slots_, Slot{}); }

void Caches::forget_given(bool blocks) {
  blocks_ = blocks;
  for (Slot& slot : slots_) {
    const auto first = std::ranges::find_if(slot.tokens, is_given);
    slot.is_live &= first == slot.tokens.end();
    slot.tokens.erase(first, slot.tokens.end());
    if (slot.prefilled > std::ssize(slot.tokens)) slot.prefilled = 0;
  }
}

bool Caches::is_long(size_t length) const {
  return static_cast<int64_t>(length) > model_.limits().rotary_switch.value_or(INT64_MAX);
}

int64_t Caches::shared_prefix(size_t slot, std::span<const int64_t> prompt) const {
  if (slots_[slot].is_long != is_long(prompt.size())) return 0;
  return std::ranges::mismatch(prompt, slots_[slot].tokens).in1 - prompt.begin();
}

// Where a prefill may start.
int64_t Caches::reusable(size_t slot, std::span<const int64_t> prompt) const {
  int64_t length = std::min(shared_prefix(slot, prompt), std::ssize(prompt) - 1);
  while (blocks_ && length > 0 && is_given(prompt[length - 1])) --length;
  if (!model_.limits().recurrent) return length;
  return length >= slots_[slot].prefilled ? slots_[slot].prefilled : 0;
}

std::vector<int64_t> Caches::lacking(Prompts prompts) const {
  std::vector<int64_t> counts(prompts.size());
  for (size_t row = 0; row < prompts.size(); ++row) {
    counts[row] = std::ssize(prompts[row]) - reusable(row, prompts[row]);
  }
  return counts;
}

bool Caches::adds_one_token(Prompts prompts) const {
  for (size_t row = 0; row < prompts.size(); ++row) {
    const int64_t shared = shared_prefix(row, prompts[row]);
    const bool is_whole = slots_[row].is_live && shared == std::ssize(slots_[row].tokens);
    if (shared + 1 != std::ssize(prompts[row]) || (blocks_ && is_given(prompts[row].back())) ||
        (model_.limits().recurrent && !is_whole)) {
      return false;
    }
  }
  return true;
}

// That of the text which is about to run.
void Caches::set_length(size_t slot, size_t length) {
  if (slots_[slot].is_long != is_long(length)) slots_[slot] = {.is_long = is_long(length)};
}

void Caches::set_modes(int32_t of_all) {
  std::vector<int32_t> modes(slots_.size(), of_all);
  for (size_t n = 0; n < modes.size(); ++n)
    modes[n] |= slots_[n].is_long ? LanguageModel::kLong : 0;
  model_.set_modes(std::move(modes));
}

// How many of these tokens a chunk takes, so that it ends within no block.
int64_t Caches::chunk_of(std::span<const int64_t> rest, int64_t width) const {
  if (std::ssize(rest) <= width) return std::ssize(rest);
  while (blocks_ && width > 0 && is_given(rest[width]) && is_given(rest[width - 1])) --width;
  if (width == 0) {
    fail<BadInput>("The prompt has more than ", model_.limits().chunk,
                   " tokens of pictures in a row.\nPut text between them.");
  }
  return width;
}

void Caches::prefill(Prompts prompts) {
  const size_t rows = prompts.size();
  std::vector<int64_t> left = lacking(prompts);
  for (size_t row = 0; row < rows; ++row) {
    set_length(row, prompts[row].size());
    Slot& slot = slots_[row];
    slot.tokens.resize(slot.prefilled = std::ssize(prompts[row]) - left[row]);
    slot.is_live = false;
  }
  set_modes();
  while (const int64_t longest = std::ranges::max(left)) {
    interrupt_();
    const int64_t width = std::min(rounded_width(longest), model_.limits().chunk);
    std::vector<int32_t> ids(rows * width), ahead(ids.size()), start(rows), count(rows);
    for (size_t row = 0; row < rows; ++row) {
      if (left[row] == 0) continue;
      const auto rest = std::span(prompts[row]).last(left[row]);
      start[row] = static_cast<int32_t>(slots_[row].tokens.size());
      count[row] = static_cast<int32_t>(chunk_of(rest, width));
      std::copy_n(rest.begin(), count[row], &ids[row * width]);
      for (int64_t n = count[row] - 1, at = row * width + n; blocks_ && n > 0; --n, --at) {
        if (is_given(rest[n]) && is_given(rest[n - 1])) ahead[at - 1] = ahead[at] + 1;
      }
    }
    model_.prefill(ids, start, count, ahead);
    for (size_t row = 0; row < rows; ++row) {
      Slot& slot = slots_[row];
      std::copy_n(&ids[row * width], count[row], std::back_inserter(slot.tokens));
      slot.prefilled += count[row];
      slot.is_live = true;
      left[row] -= count[row];
    }
  }
}

void Caches::decode(Prompts prompts) {
  LanguageModel::Rows rows;
  for (int64_t row = 0; row < std::ssize(prompts); ++row) {
    set_length(row, prompts[row].size());
    rows.add(prompts[row].back(), std::ssize(prompts[row]) - 1, row);
  }
  for (int64_t row = 0; row < std::ssize(prompts); ++row) {
    for (int64_t n = shared_prefix(row, prompts[row]); n + 1 < std::ssize(prompts[row]); ++n) {
      rows.add(prompts[row][n], n, row);
    }
  }
  set_modes();
  model_.force(rows);
  model_.decode(std::ssize(rows.tokens));
  for (size_t row = 0; row < prompts.size(); ++row) slots_[row].tokens = prompts[row];
}

void Caches::score(size_t slot, std::span<const int64_t> text, std::span<float> logits) {
  if (blocks_ && std::ranges::any_of(text, is_given)) {
    fail<BadInput>("The tokens of the model's pictures see later ones, so they have no logits.");
  }
  const Generation& limits = model_.limits();
  slots_[slot] = {.is_long = is_long(text.size())};
  set_modes();
  const int64_t most = limits.recurrent ? 1 : limits.step_rows;
  for (int64_t first = 0; first < std::ssize(text); first += most) {
    interrupt_();
    LanguageModel::Rows rows;
    const int64_t count = std::min(most, std::ssize(text) - first);
    for (int64_t n = first; n < first + count; ++n)
      rows.add(text[n], n, static_cast<int64_t>(slot));
    model_.force(rows);
    model_.decode(count);
    std::ranges::copy(model_.logits(count), &logits[first * limits.vocabulary]);
  }
}

void Caches::release() {
  for (Slot& slot : slots_) slot.is_live = false;
  set_modes(model_.limits().recurrent ? LanguageModel::kReplying : 0);
}

void Caches::extend(size_t slot, std::span<const int64_t> text) {
  slots_[slot].tokens.assign(text.begin(), text.end());
}

}  // namespace fuseline
