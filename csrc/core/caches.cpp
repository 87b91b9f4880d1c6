#include "core/caches.h"

#include <algorithm>
#include <bit>
#include <tuple>

namespace fuseline {
namespace {

// Other requests wait for a chunk.
constexpr int64_t kSharedChunk = 1024;

bool has_blocks(const Sequence& sequence) { return sequence.inputs && sequence.inputs->blocks; }

// How many of these tokens a chunk takes, so that it ends within no block.
int64_t chunk_of(std::span<const int64_t> rest, int64_t width, bool blocks) {
  if (std::ssize(rest) <= width) return std::ssize(rest);
  while (blocks && width > 0 && is_given(rest[width]) && is_given(rest[width - 1])) --width;
  return width > 0 ? width : std::ranges::find_if_not(rest, is_given) - rest.begin();
}

}  // namespace

bool Caches::is_long(size_t length) const {
  return static_cast<int64_t>(length) > model_.limits().rotary_switch.value_or(INT64_MAX);
}

bool Caches::holds_inputs(const Sequence& sequence, int64_t slot) const {
  const auto &wanted = sequence.inputs, &held = slots_[slot].inputs;
  return !wanted || wanted == held || (held && *wanted == *held);
}

int64_t Caches::shared_prefix(const Sequence& sequence, int64_t slot) const {
  const auto& tokens = sequence.tokens;
  if (slots_[slot].is_long != is_long(tokens.size())) return 0;
  const auto end = std::ranges::mismatch(tokens, slots_[slot].tokens).in1;
  if (holds_inputs(sequence, slot)) return end - tokens.begin();
  return model_.limits().source ? 0 : std::find_if(tokens.begin(), end, is_given) - tokens.begin();
}

int64_t Caches::reusable(const Sequence& sequence, int64_t slot) const {
  int64_t length = std::min(shared_prefix(sequence, slot), std::ssize(sequence.tokens) - 1);
  while (has_blocks(sequence) && length > 0 && is_given(sequence.tokens[length - 1])) --length;
  if (!model_.limits().recurrent) return length;
  return length >= slots_[slot].prefilled ? slots_[slot].prefilled : 0;
}

void Caches::place(std::span<Sequence> sequences, std::span<const int64_t> free) {
  std::vector<std::tuple<int64_t, bool, int64_t, int64_t, size_t>> matches;
  for (size_t row = 0; row < sequences.size(); ++row) {
    for (const int64_t slot : free) {
      if (!model_.limits().has_slots() && slot != static_cast<int64_t>(row)) continue;
      matches.emplace_back(-reusable(sequences[row], slot), !holds_inputs(sequences[row], slot),
                           slots_[slot].last_used, slot, row);
    }
  }
  std::ranges::sort(matches);
  std::vector<bool> is_placed(sequences.size()), is_taken(slots_.size());
  for (const auto& [prefix, lacks_inputs, last_used, slot, row] : matches) {
    if (is_placed[row] || is_taken[slot]) continue;
    is_placed[row] = is_taken[slot] = true;
    sequences[row].slot = slot;
  }
  if (sequences.size() == 1) spare(sequences[0], free);
}

// All chats begin alike, and each would overwrite the last.
void Caches::spare(Sequence& sequence, std::span<const int64_t> free) {
  const Generation& limits = model_.limits();
  if (!model_.can_fork() || limits.recurrent || limits.source || sequence.inputs) return;
  const Slot& match = slots_[sequence.slot];
  const int64_t oldest = std::ranges::min(free, {}, [&](int64_t n) { return slots_[n].last_used; });
  const int64_t kept = reusable(sequence), lost = std::ssize(match.tokens) - kept;
  if (oldest == sequence.slot || kept == 0 || lost <= (slots_[oldest].tokens.empty() ? 1 : kept)) {
    return;
  }
  const int32_t source[] = {static_cast<int32_t>(sequence.slot)};
  const int32_t target[] = {static_cast<int32_t>(oldest)};
  // Each length is a graph.
  model_.fork(source, target, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(kept))));
  slots_[oldest] = {.tokens = {match.tokens.begin(), match.tokens.begin() + kept},
                    .is_long = match.is_long};
  sequence.slot = oldest;
}

bool Caches::adds_one_token(Sequences sequences) const {
  return std::ranges::all_of(sequences, [&](const Sequence& sequence) {
    const Slot& slot = slots_[sequence.slot];
    const int64_t shared = shared_prefix(sequence, sequence.slot);
    const bool is_whole = slot.is_live && shared == std::ssize(slot.tokens);
    return shared + 1 == std::ssize(sequence.tokens) &&
           !(has_blocks(sequence) && is_given(sequence.tokens.back())) &&
           (model_.limits().recurrent ? is_whole : reusable(sequence) == shared);
  });
}

void Caches::trim(Sequences sequences) {
  for (const Sequence& sequence : sequences) {
    Slot& slot = slots_[sequence.slot];
    slot.tokens.resize(slot.prefilled = reusable(sequence));
    slot.is_live = false;
    slot.is_long = is_long(sequence.tokens.size());
    slot.last_used = ++clock_;
    if (!holds_inputs(sequence, sequence.slot)) slot.loaded = 0;
    if (sequence.inputs) slot.inputs = sequence.inputs;
  }
}

bool Caches::load(Sequences sequences) {
  for (const Sequence& sequence : sequences) {
    Slot& slot = slots_[sequence.slot];
    if (!sequence.inputs || slot.loaded == sequence.inputs->runs.size()) continue;
    const int64_t rows = model_.limits().source ? 1 : model_.limits().max_length;
    sequence.inputs->run(model_.session(), slot.loaded, sequence.slot * rows);
    ++slot.loaded;
    return true;
  }
  return false;
}

void Caches::prepare(const Sequence& sequence) {
  model_.set_modes(sequence.slot, is_long(sequence.tokens.size()) ? LanguageModel::kLong : 0);
  model_.set_offsets(sequence.slot, sequence.offsets);
}

// Each slot has its own rows of the given embeddings.
int64_t Caches::fed_id(const Sequence& sequence, int64_t position) const {
  const int64_t token = sequence.tokens[position];
  return is_given(token) ? token - sequence.slot * model_.limits().max_length : token;
}

bool Caches::prefill(Sequences sequences) {
  const Generation& limits = model_.limits();
  const size_t rows = sequences.size();
  const bool shares = rows == 1 && limits.max_batch > 1 && limits.has_slots();
  const int64_t every = limits.recurrent.value_or(1);
  const int64_t most = shares ? std::clamp(kSharedChunk, every, limits.chunk) : limits.chunk;
  std::vector<int32_t> start(rows), count(rows), slots(rows);
  std::vector<bool> ends(rows);
  for (size_t row = 0; row < rows; ++row) {
    const Sequence& sequence = sequences[row];
    slots[row] = static_cast<int32_t>(sequence.slot);
    start[row] = static_cast<int32_t>(slots_[sequence.slot].tokens.size());
    const auto rest = std::span(sequence.tokens).subspan(start[row]);
    count[row] = static_cast<int32_t>(chunk_of(rest, most, has_blocks(sequence)));
    ends[row] = count[row] == std::ssize(rest);
    if (!ends[row]) count[row] -= static_cast<int32_t>(count[row] % every);
    prepare(sequence);
  }
  // All end in one chunk, since a step between two would overwrite the logits.
  const bool is_last = std::ranges::count(ends, false) == 0;
  for (size_t row = 0; row < rows && !is_last; ++row) {
    if (ends[row]) start[row] = count[row] = 0;
  }
  const int64_t width = std::min(rounded_width(std::ranges::max(count)), limits.chunk);
  std::vector<int32_t> ids(rows * width), ahead(ids.size());
  for (size_t row = 0; row < rows; ++row) {
    for (int64_t n = count[row] - 1, at = row * width + n; n >= 0; --n, --at) {
      ids[at] = static_cast<int32_t>(fed_id(sequences[row], start[row] + n));
      const bool joins = n + 1 < count[row] && is_given(ids[at]) && is_given(ids[at + 1]);
      if (joins && has_blocks(sequences[row])) ahead[at] = ahead[at + 1] + 1;
    }
  }
  model_.prefill(ids, start, count, slots, ahead);
  for (size_t row = 0; row < rows; ++row) {
    Slot& slot = slots_[slots[row]];
    std::copy_n(&sequences[row].tokens[start[row]], count[row], std::back_inserter(slot.tokens));
    slot.prefilled += count[row] / every * every;
    slot.is_live |= count[row] > 0;
  }
  return is_last;
}

void Caches::decode(Sequences sequences) {
  LanguageModel::Rows rows;
  for (const Sequence& sequence : sequences) {
    const int64_t last = std::ssize(sequence.tokens) - 1;
    rows.add(fed_id(sequence, last), last, sequence.slot);
    prepare(sequence);
  }
  // A recurrent state is that of all but the last token, of which `trim` knows nothing.
  for (const Sequence& sequence : model_.limits().recurrent ? Sequences() : sequences) {
    for (size_t n = slots_[sequence.slot].tokens.size(); n + 1 < sequence.tokens.size(); ++n) {
      rows.add(fed_id(sequence, n), n, sequence.slot);
    }
  }
  model_.force(rows);
  model_.decode(std::ssize(rows.tokens));
  for (const Sequence& sequence : sequences) {
    slots_[sequence.slot].tokens = sequence.tokens;
    slots_[sequence.slot].is_live = true;
  }
}

void Caches::score(const Sequence& sequence, std::span<float> logits, const Poll& poll) {
  const Generation& limits = model_.limits();
  slots_[sequence.slot].tokens.clear();
  slots_[sequence.slot].prefilled = 0;
  prepare(sequence);
  const int64_t most = limits.recurrent ? 1 : limits.step_rows;
  for (int64_t first = 0; first < std::ssize(sequence.tokens); first += most) {
    poll();
    LanguageModel::Rows rows;
    const int64_t count = std::min(most, std::ssize(sequence.tokens) - first);
    for (int64_t n = first; n < first + count; ++n) rows.add(fed_id(sequence, n), n, sequence.slot);
    model_.force(rows);
    model_.decode(count);
    std::ranges::copy(model_.logits(count), &logits[first * limits.vocabulary]);
  }
}

void Caches::release(int64_t slot) {
  slots_[slot].is_live = false;
  if (!model_.limits().recurrent) return;
  const int32_t is_long = slots_[slot].is_long ? LanguageModel::kLong : 0;
  model_.set_modes(slot, is_long | LanguageModel::kReplying);
}

void Caches::extend(int64_t slot, std::vector<int64_t> text) {
  slots_[slot].tokens = std::move(text);
  slots_[slot].last_used = ++clock_;
}

}  // namespace fuseline
