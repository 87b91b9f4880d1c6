#include "core/extra_inputs.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/signature.h"

namespace fuseline {
namespace {

constexpr std::string_view kMask = "attention_mask", kEmbeddings = "inputs_embeds";
constexpr char kGrid[] = "image_grid_thw";
constexpr char kTornPicture[] = "The tokens of a picture must stand together, in one prompt.";
constexpr int64_t kPlaceShape[] = {1};

int64_t bytes_in(DType dtype, Sizes shape) {
  return std::accumulate(shape.begin(), shape.end(), size_of(dtype), checked_multiply);
}

bool has_nonzero(const std::byte* data, int64_t bytes) {
  return std::any_of(data, data + bytes, [](std::byte x) { return x != std::byte{}; });
}

std::string text_of(Sizes shape) {
  std::string text;
  for (const int64_t size : shape) text += concat(text.empty() ? "" : ", ", size);
  return concat("[", text, "]");
}

// The last input of each method is its place in the state.
std::span<const Port> ports_of(const Method& method) {
  if (method.inputs.size() < 2) fail("The program is malformed: '", method.name, "' lacks inputs.");
  return std::span(method.inputs).first(method.inputs.size() - 1);
}

const Tensor& needed(const NamedTensors& inputs, const std::string& name) {
  const auto found = inputs.find(name);
  if (found == inputs.end()) fail<BadInput>("The model needs the input '", name, "'.");
  if (found->second.shape.empty()) fail<BadInput>("'", name, "' needs an axis for the batch.");
  return found->second;
}

// For each row of `x`, the first position along its next axis that is not padding, and how many.
std::vector<std::pair<int64_t, int64_t>> unmasked(const NamedTensors& inputs, const Tensor& x) {
  if (x.shape.size() < 2) fail<BadInput>("An input has no axis for its length.");
  const int64_t length = x.shape[1];
  std::vector<std::pair<int64_t, int64_t>> spans(x.shape[0], {0, length});
  const auto found = inputs.find(kMask);
  if (found == inputs.end()) return spans;
  const Tensor& mask = found->second;
  if (!std::ranges::equal(mask.shape, x.shape.first(2))) {
    fail<BadInput>("attention_mask has the shape ", text_of(mask.shape), ", and must have ",
                   text_of(x.shape.first(2)), ".");
  }
  for (int64_t row = 0, size = size_of(mask.dtype); auto& [first, count] : spans) {
    const std::byte* data = mask.data + row++ * length * size;
    const auto is_kept = [&](int64_t n) { return has_nonzero(data + n * size, size); };
    while (first < length && !is_kept(first)) ++first;
    for (count = 0; first + count < length && is_kept(first + count);) ++count;
    if (has_nonzero(data + (first + count) * size, (length - first - count) * size)) {
      fail<BadInput>("attention_mask has padding in the middle of a row.");
    }
  }
  return spans;
}

bool has_padding(const NamedTensors& inputs) {
  const auto found = inputs.find(kMask);
  if (found == inputs.end()) return false;
  const Tensor& mask = found->second;
  const int64_t size = size_of(mask.dtype), bytes = bytes_in(mask.dtype, mask.shape);
  for (int64_t at = 0; at < bytes; at += size) {
    if (!has_nonzero(mask.data + at, size)) return true;
  }
  return false;
}

const Method* find_method(const Plan& plan, std::string_view name) {
  const auto found = std::ranges::find(plan.methods, name, &Method::name);
  return found == plan.methods.end() ? nullptr : &*found;
}

// Cuts the caller's tensors into the runs of a method.
class InputReader {
 public:
  struct Call {
    std::vector<std::vector<int64_t>> shapes;
    std::vector<Tensor> tensors;
    int64_t rows = 1;  // Of the state, which it fills.
  };

  InputReader(const Plan& plan, const Generation& limits) : plan_(plan), limits_(limits) {}

  const Method* method_for(const NamedTensors& inputs) const;
  std::vector<Call> calls(const Method& method, const NamedTensors& inputs) const;
  Texts feed(const Method& method, std::span<const Call> calls, const NamedTensors& inputs,
             Prompts prompts) const;
  // Takes those of this prompt from the front of `calls`.
  void attach(Sequence& sequence, const Method* method, std::span<const Call>& calls) const;

 private:
  std::vector<Call> source_calls(const Method& method, const NamedTensors& inputs) const;
  std::vector<Call> picture_calls(const Method& method, const NamedTensors& inputs) const;
  std::vector<Call> grid_calls(const Method& method, const NamedTensors& inputs) const;
  std::vector<Call> embedding_calls(const NamedTensors& inputs) const;
  std::vector<int32_t> offsets(std::span<const Call> grids, std::span<const int64_t> text) const;
  bool takes_grids() const { return limits_.pictures && limits_.pictures->merge; }

  const Plan& plan_;
  const Generation& limits_;
  mutable std::vector<std::byte> ones_;  // For a mask that was not given.
};

const Method* InputReader::method_for(const NamedTensors& inputs) const {
  if (inputs.empty() && !limits_.source) return nullptr;
  const bool embeds = inputs.contains(kEmbeddings);
  if (!embeds && limits_.no_pictures) {
    fail<BadInput>("The program takes no pictures: ", *limits_.no_pictures);
  }
  const Method* method = find_method(plan_, limits_.source ? "encode"
                                            : embeds       ? "embed"
                                                           : "picture");
  for (const auto& [name, tensor] : inputs) {
    const bool serves = name == kMask || (name == kGrid && takes_grids() && !embeds);
    if (!method || (!serves && !std::ranges::count(ports_of(*method), name, &Port::name))) {
      if (name == kMask && inputs.size() > 1) continue;
      fail<BadInput>("The model does not take the input '", name, "'",
                     method ? concat(" with '", ports_of(*method)[0].name, "'.") : ".");
    }
    if (tensor.on_device || !is_dense(tensor)) {
      fail<BadInput>("'", name, "' must be dense, and in the host's memory.");
    }
  }
  if (!method || (method->name == "picture" && !limits_.pictures)) {
    fail("The program is malformed: it has no method for its inputs.");
  }
  return method;
}

std::vector<InputReader::Call> InputReader::source_calls(const Method& method,
                                                         const NamedTensors& inputs) const {
  const Tensor& main = needed(inputs, ports_of(method)[0].name);
  if (main.shape[0] < 1 || main.shape[0] > limits_.max_batch) {
    fail<BadInput>("The batch has ", main.shape[0], " sources, and max_batch is ",
                   limits_.max_batch, ".\nSplit the batch, or compile with a larger one.");
  }
  const Port& first = method.inputs[0];
  const bool varies = first.shape.size() > 1 && first.min_shape[1] < first.max_shape[1];
  if (!varies && !limits_.source->ignores_mask && has_padding(inputs)) {
    fail<BadInput>("attention_mask has padding, and the program's sources have one length.\n",
                   "Compile with an example whose dynamic_shapes lets axis 1 vary.");
  }
  const auto spans = varies ? unmasked(inputs, main) : decltype(unmasked(inputs, main)){};
  std::vector<Call> calls(main.shape[0]);
  for (int64_t row = 0; Call& call : calls) {
    for (const Port& port : ports_of(method)) {
      const Tensor& x = needed(inputs, port.name);
      if (x.shape[0] != main.shape[0]) fail<BadInput>("The inputs differ in their batch.");
      auto& shape = call.shapes.emplace_back(x.shape.begin(), x.shape.end());
      shape[0] = 1;
      call.tensors.push_back({x.data + row * bytes_in(x.dtype, shape), x.dtype, shape});
      if (!varies || shape.size() < 2 || shape[1] != main.shape[1]) continue;
      shape[1] = spans[row].second;
      if (shape[1] == 0) fail<BadInput>("Source ", row, " is empty.");
      if (spans[row].first > 0) fail<BadInput>("A source must be padded on the right.");
      if (shape[1] > first.max_shape[1]) {
        fail<BadInput>("Source ", row, " has the length ", shape[1], ", and the most is ",
                       first.max_shape[1], ".\nShorten it, or compile with a larger max_length.");
      }
    }
    ++row;
  }
  return calls;
}

// The axes before those of a picture only count them.
std::vector<InputReader::Call> InputReader::picture_calls(const Method& method,
                                                          const NamedTensors& inputs) const {
  const auto count_of = [&](const Port& port) {
    const Tensor& x = needed(inputs, port.name);
    const auto own = std::ranges::find_if(port.max_shape, [](int64_t n) { return n != 1; });
    const Sizes one(own, port.max_shape.end());
    if (x.dtype != port.dtype || x.shape.size() < one.size() ||
        !std::ranges::equal(x.shape.last(one.size()), one)) {
      fail<BadInput>(port.label, ": expected pictures of ", name_of(port.dtype), text_of(one),
                     ", got ", name_of(x.dtype), text_of(x.shape), ".");
    }
    return bytes_in(DType::UInt8, x.shape.first(x.shape.size() - one.size()));
  };
  const Generation::Pictures& pictures = *limits_.pictures;
  const int64_t count = count_of(ports_of(method)[0]);
  std::vector<Call> calls;
  for (int64_t n = 0; n < count; ++n) {
    Call call{.rows = pictures.tokens};
    for (const Port& port : ports_of(method)) {
      if (port.dtype == DType::Bool && !inputs.contains(port.name)) {
        ones_.resize(port.max_bytes, std::byte{1});
        call.tensors.push_back({ones_.data(), port.dtype, port.max_shape});
        continue;
      }
      if (count_of(port) != count) fail<BadInput>("The inputs differ in their number of pictures.");
      std::byte* data = needed(inputs, port.name).data + n * port.max_bytes;
      call.tensors.push_back({data, port.dtype, port.max_shape});
    }
    const bool is_blank = !has_nonzero(call.tensors[0].data, method.inputs[0].max_bytes);
    if (!is_blank || !pictures.skips_blank) calls.push_back(std::move(call));
  }
  return calls;
}

// Their patches come one after another, and the method takes them by the rows and columns of
// tokens.
std::vector<InputReader::Call> InputReader::grid_calls(const Method& method,
                                                       const NamedTensors& inputs) const {
  const Port& port = ports_of(method)[0];
  const Tensor &patches = needed(inputs, port.name), &grids = needed(inputs, kGrid);
  if (port.shape.size() != 4) fail("The program is malformed: its pictures are no grids.");
  if (grids.dtype != DType::Int64 || grids.shape.size() != 2 || grids.shape[1] != 3) {
    fail<BadInput>(kGrid, " must be int64[picture, 3].");
  }
  const int64_t merge = limits_.pictures->merge, size = port.max_shape[3];
  std::vector<Call> calls(grids.shape[0]);
  int64_t taken = 0;
  for (const std::byte* next = grids.data; Call& call : calls) {
    int64_t grid[3];
    std::memcpy(grid, std::exchange(next, next + sizeof(grid)), sizeof(grid));
    const int64_t rows = grid[1] / merge, columns = grid[2] / merge;
    if (grid[0] != 1 || rows < 1 || columns < 1 || grid[1] % merge || grid[2] % merge) {
      fail<BadInput>(kGrid, " has ", text_of(grid), ", which is not one frame of whole tokens.");
    }
    if (rows > port.max_shape[0] || columns > port.max_shape[1]) {
      fail<BadInput>("A picture has ", rows, " by ", columns, " tokens, and the longest side is ",
                     port.max_shape[0], ".\nShrink it, or compile with a larger max_length.");
    }
    call = {{{rows, columns, merge * merge, size}}, {}, rows * columns};
    taken += grid[1] * grid[2];
  }
  if (!std::ranges::equal(patches.shape, std::array{taken, size})) {
    fail<BadInput>(port.label, " has the shape ", text_of(patches.shape), ", and ", kGrid,
                   " needs [", taken, ", ", size, "].");
  }
  for (std::byte* next = patches.data; Call& call : calls) {
    call.tensors = {{next, patches.dtype, call.shapes[0]}};
    next += bytes_in(patches.dtype, call.shapes[0]);
  }
  return calls;
}

// A picture's tokens share a time, and go by row and column. The text goes on past the longer side.
std::vector<int32_t> InputReader::offsets(std::span<const Call> grids,
                                          std::span<const int64_t> text) const {
  std::vector<int32_t> found;
  for (int64_t at = 0, offset = 0; at < limits_.max_length;) {
    if (grids.empty() || at >= std::ssize(text) || text[at] >= 0) {
      found.insert(found.end(), 3, static_cast<int32_t>(offset));
      ++at;
      continue;
    }
    const int64_t count = grids[0].rows, columns = grids[0].shapes[0][1];
    for (int64_t n = 0; n < count; ++n, ++at) {
      if (at >= std::ssize(text) || text[at] >= 0) fail<BadInput>(kTornPicture);
      for (const int64_t own : {int64_t{0}, n / columns, n % columns}) {
        found.push_back(static_cast<int32_t>(offset + own - n));
      }
    }
    offset += std::max(count / columns, columns) - count;
    grids = grids.subspan(1);
  }
  return found;
}

std::vector<InputReader::Call> InputReader::embedding_calls(const NamedTensors& inputs) const {
  const Tensor& x = inputs.find(kEmbeddings)->second;
  if (x.shape.size() != 3) fail<BadInput>("inputs_embeds must be [batch, length, size].");
  const int64_t bytes = bytes_in(x.dtype, x.shape.last(1)), chunk = limits_.chunk;
  std::vector<Call> calls;
  for (int64_t row = 0; const auto& [first, count] : unmasked(inputs, x)) {
    for (int64_t done = 0; done < count; done += chunk) {
      Call& call = calls.emplace_back(Call{.rows = std::min(chunk, count - done)});
      call.shapes = {{call.rows, x.shape[2]}};
      call.tensors = {
          {x.data + (row * x.shape[1] + first + done) * bytes, x.dtype, call.shapes[0]}};
    }
    ++row;
  }
  return calls;
}

std::vector<InputReader::Call> InputReader::calls(const Method& method,
                                                  const NamedTensors& inputs) const {
  if (method.name == "embed") return embedding_calls(inputs);
  if (method.name == "encode") return source_calls(method, inputs);
  return takes_grids() ? grid_calls(method, inputs) : picture_calls(method, inputs);
}

Texts InputReader::feed(const Method& method, std::span<const Call> calls,
                        const NamedTensors& inputs, Prompts prompts) const {
  Texts fed(prompts.begin(), prompts.end());
  if (method.name == "embed") {
    if (!fed.empty()) fail<BadInput>("Pass either token ids or inputs_embeds, and not both.");
    for (const auto& span : unmasked(inputs, inputs.find(kEmbeddings)->second)) {
      for (int64_t own = 0; int64_t& token : fed.emplace_back(span.second)) token = -++own;
    }
  } else if (const auto& pictures = limits_.pictures) {
    int64_t given = 0, rows = 0;
    for (const Call& call : calls) rows += call.rows;
    for (auto& text : fed) {
      int64_t own = 0;
      for (int64_t& token : text) token = token == pictures->token ? -++own : token;
      given += own;
    }
    if (given != rows) {
      fail<BadInput>("The prompts have ", given, " tokens for pictures, and the ", calls.size(),
                     " pictures need ", rows, ".\nMake both with the model's processor.");
    }
  } else if (calls.size() != fed.size()) {
    fail<BadInput>("The batch has ", calls.size(), " sources, and ", fed.size(), " prompts.");
  }
  return fed;
}

ExtraInputs::Run copied(const Method& method, std::vector<Tensor> tensors, int64_t first_row) {
  ExtraInputs::Run run{.first_row = static_cast<int32_t>(first_row)};
  tensors.push_back({nullptr, DType::Int32, kPlaceShape});
  std::vector<int64_t> symbols(method.symbols.size());
  bind_symbols(method, tensors, symbols);
  tensors.pop_back();
  for (const Tensor& x : tensors) {
    const std::string_view bytes(reinterpret_cast<const char*>(x.data), bytes_in(x.dtype, x.shape));
    run.inputs.push_back({x.dtype, {x.shape.begin(), x.shape.end()}, std::string(bytes)});
  }
  return run;
}

// A chunk of prefill ends within none.
void check_blocks(std::span<const int64_t> text, int64_t chunk) {
  for (int64_t length = 0; const int64_t token : text) {
    length = is_given(token) ? length + 1 : 0;
    if (length <= chunk) continue;
    fail<BadInput>("The prompt has more than ", chunk,
                   " tokens of pictures in a row.\nPut text between them.");
  }
}

void InputReader::attach(Sequence& sequence, const Method* method,
                         std::span<const Call>& calls) const {
  const bool sees = method && method->name == "picture";
  ExtraInputs own{method, sees && limits_.pictures->blocks};
  const int64_t wanted = limits_.source ? 1 : std::ranges::count_if(sequence.tokens, is_given);
  for (int64_t rows = 0; rows != wanted;) {
    if (rows > wanted || own.runs.size() == calls.size()) fail<BadInput>(kTornPicture);
    const Call& call = calls[own.runs.size()];
    own.runs.push_back(copied(*method, call.tensors, rows));
    rows += call.rows;
  }
  if (own.blocks) check_blocks(sequence.tokens, limits_.chunk);
  if (takes_grids()) {
    sequence.offsets = offsets(calls.first(sees ? own.runs.size() : 0), sequence.tokens);
  }
  calls = calls.subspan(own.runs.size());
  if (wanted > 0) sequence.inputs = std::make_shared<ExtraInputs>(std::move(own));
}

}  // namespace

void ExtraInputs::run(Session& session, size_t index, int64_t base) const {
  std::vector<Tensor> tensors;
  for (const Input& x : runs[index].inputs) {
    auto* data = reinterpret_cast<std::byte*>(const_cast<char*>(x.bytes.data()));
    tensors.push_back({data, x.dtype, x.shape});
  }
  auto place = static_cast<int32_t>(base + runs[index].first_row);
  tensors.push_back({reinterpret_cast<std::byte*>(&place), DType::Int32, kPlaceShape});
  session.run(*method, tensors, {});
}

std::vector<Sequence> read_sequences(const Plan& plan, const Generation& limits, Prompts prompts,
                                     const NamedTensors& inputs, int64_t new_tokens) {
  const InputReader reader(plan, limits);
  const Method* method = reader.method_for(inputs);
  const auto calls = method ? reader.calls(*method, inputs) : std::vector<InputReader::Call>();
  Texts fed =
      method ? reader.feed(*method, calls, inputs, prompts) : Texts(prompts.begin(), prompts.end());
  check_lengths(limits, fed, new_tokens);
  for (size_t row = 0; row < prompts.size(); ++row) {
    check_ids(limits, prompts[row], name_of_prompt(prompts, row));
  }
  std::vector<Sequence> sequences;
  std::span rest(calls);
  for (auto& tokens : fed) {
    reader.attach(sequences.emplace_back(Sequence{std::move(tokens)}), method, rest);
  }
  return sequences;
}

int64_t count_sources(const Plan& plan, const Generation& limits, const NamedTensors& inputs) {
  if (!limits.source) fail<BadInput>("The model has no encoder, so it needs a prompt.");
  const InputReader reader(plan, limits);
  return std::ssize(reader.calls(*reader.method_for(inputs), inputs));
}

}  // namespace fuseline
