// One variant of a flat program, parsed and checked. docs/format.md says what each field means.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "core/expr.h"
#include "core/tensor.h"

namespace fuseline {

enum class Space : uint8_t { Arena, Weight, State, Input, Output, Flag, Workspace };

struct Ref {
  Space space = Space::Arena;
  size_t index = 0;
  Expr offset;
  int64_t bytes = 0;
  int64_t extent = 0;  // The largest size of the memory that this points into.
  bool reads = false;
  bool writes = false;

  // Whether the address may differ from one call to the next.
  bool is_callers() const { return space == Space::Input || space == Space::Output; }
};

struct LaunchSizes {
  std::array<Expr, 3> grid;
  std::array<int64_t, 3> block{};
  int64_t scratch = 0;
};

// Matrices of 16-bit elements in one of a kernel's buffers, as CUDA's copy engine is to read them.
struct TensorMap {
  size_t buffer = 0;
  int64_t columns = 0, box_rows = 0;
  Expr rows, stride;
};

struct KernelStep : LaunchSizes {
  size_t kernel = 0;
  std::vector<Ref> buffers;
  std::vector<Expr> scalars;
  bool counts = false;  // Whether a scalar depends on the counter of a loop.
  bool dependent = false;
  std::optional<LaunchSizes> portable;  // Those of its portable form, if it has one.
  std::vector<TensorMap> tensor_maps;
};

enum class Activation : uint8_t { None, Relu, GeluTanh };

struct Matrix {
  Ref ref;
  bool transposed = false;
  Expr stride;
  Expr batch_stride;
};

struct GemmStep {
  DType dtype = DType::Float32;
  Expr batch, m, n, k;
  Matrix a, b, out;
  std::optional<Matrix> residual;
  std::optional<Ref> bias;
  Activation activation = Activation::None;
};

struct ConvStep {
  DType dtype = DType::Float32;
  Ref x, w, out;
  std::optional<Ref> bias, residual;
  Activation activation = Activation::None;
  std::array<Expr, 4> x_shape, w_shape, out_shape;
  std::array<int64_t, 2> stride{}, padding{}, dilation{};
  int64_t groups = 1;
};

struct HostStep {
  struct Operand {
    Ref ref;
    DType dtype = DType::Float32;
    std::vector<Expr> shape;
  };
  size_t position = 0;  // Among the method's steps.
  std::string op;
  std::vector<Operand> inputs, outputs;
  std::string args, kwargs;  // As JSON.
  bool holds = false;        // Whether some result stays in PyTorch.
};

struct Step;
using Steps = std::span<const Step>;

// A condition is one bool in the device's memory.
struct IfStep {
  Ref condition;
  std::vector<Step> then, otherwise;
};

struct WhileStep {
  std::vector<Step> test;
  Ref condition;
  std::vector<Step> body;
};

struct RepeatStep {
  Expr count;
  size_t counter = 0;  // Its place among a call's symbols.
  std::vector<Step> body;
};

constexpr size_t kMaxBranches = 8;

struct Step {
  std::string label, module, source;
  Expr guard{1};
  std::variant<KernelStep, GemmStep, ConvStep, HostStep, IfStep, WhileStep, RepeatStep> work;
  size_t branch = 0;

  // Whether it has steps inside it.
  bool nests() const;
  // False where the guard is not positive, and for a kernel whose grid is empty.
  bool runs(Symbols symbols) const;
  // For messages: the label, with the module path and source line where they are known.
  std::string describe() const;
};

// Calls `visit` with each step that does not nest, at any depth.
void for_each_step(auto& steps, const auto& visit) {
  for (auto& step : steps) {
    if (auto* choice = std::get_if<IfStep>(&step.work)) {
      for_each_step(choice->then, visit);
      for_each_step(choice->otherwise, visit);
    } else if (auto* loop = std::get_if<WhileStep>(&step.work)) {
      for_each_step(loop->test, visit);
      for_each_step(loop->body, visit);
    } else if (auto* repeat = std::get_if<RepeatStep>(&step.work)) {
      for_each_step(repeat->body, visit);
    } else {
      visit(step);
    }
  }
}

struct Symbol {
  std::string name;
  int64_t min = 0, max = 0;
  std::optional<size_t> input;  // Without one it is a scalar, which the caller gives.
  size_t axis = 0;
  int64_t scale = 1, offset = 0;
};

struct Requirement {
  Expr holds;
  std::string text;
};

// An input or an output of a method, or a state.
struct Port {
  std::string name;
  std::string label;  // For messages: "input 'pixels'".
  DType dtype = DType::Float32;
  std::vector<Expr> shape;
  bool mutated = false;  // An output always is.
  std::vector<int64_t> min_shape, max_shape;
  int64_t max_bytes = 0;
  std::vector<Expr> strides;  // In elements. Empty unless the result turns on an input's.
};

// An axis of an output that is real only as far as another output, an int64, says.
struct CountedAxis {
  size_t output = 0, axis = 0, size = 0;
};

struct Method {
  std::string name;
  std::vector<Symbol> symbols;
  std::vector<Requirement> requirements;
  std::vector<Port> inputs, outputs;
  std::vector<CountedAxis> counted;
  int64_t arena_bytes = 0;
  std::vector<Step> steps;
  bool writes_state = false;
  bool nests = false;   // Whether any of its steps does.
  size_t counters = 0;  // The most loops with a counter that are inside each other.
};

// What makes a program a language model.
struct Generation {
  int64_t max_length = 0, max_batch = 0, chunk = 0, vocabulary = 0;
  std::vector<int64_t> end_tokens;
  int64_t pad_token = 0;
  // The checkpoint's settings, as JSON. Format version 1 has none, and no method `process`.
  std::optional<std::string> config;
  // The most rows of `decode`. Before version 3 that is one, and a row is its own slot.
  int64_t step_rows = 1;
  bool looks_up = false;                    // Whether it drafts from the text so far.
  std::optional<int64_t> draft_vocabulary;  // Of the smaller model that drafts for it, if any.
  int64_t max_beams = 1;
  // If a slot has state that cannot be rewound, a prefill keeps that at a multiple of this.
  std::optional<int64_t> recurrent;
  // The length past which a text has another rotary embedding, and so another cache.
  std::optional<int64_t> rotary_switch;

  struct Source {
    std::string start;          // How the reply begins, as JSON.
    bool ignores_mask = false;  // Whether the encoder takes padding for a part of its input.
  };
  std::optional<Source> source;  // Of an encoder-decoder.

  struct Pictures {
    int64_t token = 0, tokens = 0;  // The id that stands for one in a prompt, and how many times.
    bool skips_blank = false;       // Whether one of zeros is padding.
    bool blocks = false;            // Whether its tokens all see each other.
    int64_t merge = 0;  // The patches along a token's side, if it is a grid of any size.
  };
  std::optional<Pictures> pictures;
  std::optional<std::string> no_pictures;  // Why it takes none, if the model does.

  // Whether a row can have any slot, and each slot its own settings.
  bool has_slots() const { return step_rows > 1; }
};

struct Plan {
  struct Module {
    size_t source = 0;
    std::optional<size_t> binary;
    bool portable = false;  // Whether it is to be built in its portable form.
  };
  struct Kernel {
    size_t module = 0;
    std::string entry;
  };
  struct Weight {
    std::string name;
    size_t blob = 0;
    int64_t bytes = 0;
  };
  struct State {
    std::string name;
    std::optional<size_t> blob;
    int64_t bytes = 0;
    bool visible = false;
  };

  std::string target, arch;
  std::vector<Module> modules;
  std::vector<Kernel> kernels;
  std::vector<Weight> weights;
  std::vector<State> states;
  std::optional<size_t> random_state;  // The key of random numbers, which is the runtime's own.
  std::vector<Port> state_ports;       // Each of the other states as a tensor.
  std::vector<Method> methods;
  int64_t arena_bytes = 0;  // What the largest method needs.
  int64_t workspace_bytes = 0;
  std::optional<Generation> generation;
};

// Throws unless every index, offset and extent is in range.
Plan parse_plan(const Json& variant, Sizes blob_sizes);

}  // namespace fuseline
