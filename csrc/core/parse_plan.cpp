#include <algorithm>
#include <functional>

#include "core/error.h"
#include "core/json.h"
#include "core/plan.h"

namespace fuseline {
namespace {

constexpr size_t kMaxSymbols = 256;

int64_t at_least(int64_t least, const Json& json, const char* what) {
  if (json.integer() < least) fail(what, " is ", json.integer(), ", less than ", least);
  return json.integer();
}

// For what devices and their libraries take in 32 bits.
int64_t small(int64_t least, const Json& json, const char* what) {
  if (json.integer() > INT32_MAX) fail(what, " is ", json.integer(), ", more than ", INT32_MAX);
  return at_least(least, json, what);
}

size_t index_below(size_t count, const Json& json, const char* what) {
  const size_t index = at_least(0, json, what);
  if (index >= count) fail("there is no ", what, " ", index, ", of ", count);
  return index;
}

template <class Enum>
Enum one_of(std::initializer_list<std::string_view> names, const Json& json, const char* what) {
  const auto* name = std::ranges::find(names, json.string());
  if (name == names.end()) fail("unknown ", what, " '", json.string(), "'");
  return static_cast<Enum>(name - names.begin());
}

template <class Read>
auto list(const Json& json, const Read& read) {
  std::vector<decltype(read(json))> values;
  values.reserve(json.items().size());
  for (const Json& item : json.items()) values.push_back(read(item));
  return values;
}

template <size_t kCount, class Read>
auto array(const Json& json, const Read& read) {
  if (json.items().size() != kCount) fail("expected ", kCount, " sizes, got ", json.items().size());
  std::array<decltype(read(json)), kCount> values;
  std::ranges::transform(json.items(), values.begin(), read);
  return values;
}

template <size_t kCount>
auto integers(int64_t least, const Json& json, const char* what) {
  return array<kCount>(json, [&](const Json& item) { return small(least, item, what); });
}

template <class Read>
auto optional(const Json* json, const Read& read) {
  return json ? std::optional(read(*json)) : std::nullopt;
}

std::string text_or_empty(const Json* json) { return json ? json->string() : ""; }

class MethodParser {
 public:
  explicit MethodParser(const Plan& plan) : plan_(plan) {}
  MethodParser(const MethodParser&) = delete;
  MethodParser& operator=(const MethodParser&) = delete;

  Method parse(const Json& json) && {
    method_.name = json["name"].string();
    method_.arena_bytes = at_least(0, json["arena_bytes"], "the arena's size");
    if (json["symbols"].items().size() > kMaxSymbols) fail("it has over ", kMaxSymbols, " symbols");
    for (const Json& symbol : json["symbols"].items()) {
      names_.push_back(symbol["name"].string());
      low_.push_back(at_least(0, symbol["min"], "a symbol's min"));
      high_.push_back(at_least(low_.back(), symbol["max"], "a symbol's max"));
    }
    method_.inputs = list(json["inputs"], [&](const Json& item) { return port(item, false); });
    method_.outputs = list(json["outputs"], [&](const Json& item) { return port(item, true); });
    method_.symbols = list(json["symbols"], [&](const Json& item) { return symbol(item); });
    if (const Json* counted = json.find("counted")) {
      method_.counted = list(*counted, [&](const Json& item) { return counted_axis(item); });
    }
    if (plan_.generation) migrate_rows();
    with_counters_ = names_;
    method_.requirements = list(json["requires"], [&](const Json& item) {
      return Requirement{expr_(item["holds"]), item["text"].string()};
    });
    method_.steps = steps(json["steps"]);
    method_.writes_state = writes_state_;
    return std::move(method_);
  }

 private:
  CountedAxis counted_axis(const Json& json) const {
    const std::vector<Port>& outputs = method_.outputs;
    const size_t size = index_below(outputs.size(), json["size"], "output");
    const size_t output = index_below(size, json["output"], "output");
    if (outputs[size].dtype != DType::Int64 || !outputs[size].shape.empty()) {
      fail("the size of output ", output, " is not one int64");
    }
    return {output, index_below(outputs[output].shape.size(), json["axis"], "axis"), size};
  }

  // Version 1 has no scalars. A language model's number of rows is the size of an empty input.
  void migrate_rows() {
    if (method_.inputs.size() != 1 || method_.inputs[0].name != "rows") return;
    method_.inputs.clear();
    for (Symbol& symbol : method_.symbols) symbol.input.reset();
  }

  Port port(const Json& json, bool output) const {
    const Json* mutated = json.find("mutated");
    const std::string& name = json["name"].string();
    Port port{name, (output ? "output '" : "input '") + name + "'",
              dtype_named(json["dtype"].string()), list(json["shape"], expr_),
              output || (mutated && mutated->boolean())};
    if (port.shape.size() > kMaxRank) fail(port.label, " has over ", kMaxRank, " axes");
    if (const Json* strides = json.find("strides")) {
      port.strides = list(*strides, expr_);
      if (port.strides.size() != port.shape.size()) fail(port.label, " lacks a stride for an axis");
    }
    port.max_bytes = size_of(port.dtype);
    for (const Expr& size : port.shape) {
      const auto [least, most] = size.bounds(low_, high_);
      if (most < 0) fail(port.label, " has a negative size");
      port.min_shape.push_back(std::max<int64_t>(least, 0));
      port.max_shape.push_back(most);
      // Even an empty tensor has strides, which must not overflow.
      port.max_bytes = checked_multiply(port.max_bytes, std::max<int64_t>(most, 1));
    }
    if (std::ranges::count(port.max_shape, 0) > 0) port.max_bytes = 0;
    return port;
  }

  Symbol symbol(const Json& json) const {
    Symbol symbol{json["name"].string(), json["min"].integer(), json["max"].integer()};
    if (!json.find("input")) return symbol;
    const size_t input = index_below(method_.inputs.size(), json["input"], "input");
    symbol.input = input;
    symbol.axis = index_below(method_.inputs[input].shape.size(), json["axis"], "axis");
    symbol.scale = at_least(1, json["scale"], "a symbol's scale");
    symbol.offset = json["offset"].integer();
    return symbol;
  }

  int64_t extent(Space space, const Json& index) const {
    const auto pick = [&](const auto& items, const char* what) {
      return &items[index_below(items.size(), index, what)];
    };
    switch (space) {
      case Space::Arena:
        return method_.arena_bytes;
      case Space::Weight:
        return pick(plan_.weights, "weight")->bytes;
      case Space::State:
        return pick(plan_.states, "state")->bytes;
      case Space::Workspace:
        return plan_.workspace_bytes;
      case Space::Input:
        return pick(method_.inputs, "input")->max_bytes;
      case Space::Output:
        return pick(method_.outputs, "output")->max_bytes;
      default:
        return sizeof(int32_t);
    }
  }

  Ref ref(const Json& json) const {
    enum Access : uint8_t { Read, Write, Both };
    const auto access = one_of<Access>({"r", "w", "rw"}, json["access"], "access");
    const auto space =
        one_of<Space>({"arena", "weight", "state", "input", "output", "flag", "workspace"},
                      json["space"], "space");
    Ref ref{space,
            static_cast<size_t>(at_least(0, json["index"], "an index")),
            expr_(json["offset"]),
            at_least(0, json["bytes"], "a buffer's size"),
            extent(space, json["index"]),
            access != Write,
            access != Read};
    // An offset that varies need not be largest when the size is. Call::address checks it.
    const int64_t offset = ref.offset.is_constant() ? ref.offset({}) : 0;
    if (offset < 0 || checked_add(offset, ref.bytes) > ref.extent) {
      fail(ref.bytes, " bytes at offset ", offset, " do not fit in ", json["space"].string(), " ",
           ref.index, ", which has ", ref.extent);
    }
    if (ref.writes && space == Space::Weight) fail("it writes to a weight");
    if (ref.writes && space == Space::Input && !method_.inputs[ref.index].mutated) {
      fail("it writes to an input that is not marked as mutated");
    }
    if (depth_ > 0 && ref.is_callers()) fail("a nested step touches an input or an output");
    writes_state_ |= ref.writes && space == Space::State && ref.index != plan_.random_state;
    return ref;
  }

  Ref library_ref(const Json& json) const {
    Ref result = ref(json);
    if (result.is_callers()) fail("a library step touches an input or an output");
    return result;
  }

  static Activation activation(const Json& json) {
    return one_of<Activation>({"none", "relu", "gelu_tanh"}, json["activation"], "activation");
  }

  KernelStep kernel(const Json& json) const {
    const auto sizes = [&](const Json& item) {
      return LaunchSizes{array<3>(item["grid"], expr_),
                         integers<3>(1, item["block"], "a block's size"),
                         at_least(0, item["scratch"], "scratch")};
    };
    const auto scalars =
        list(json["scalars"], [&](const Json& item) { return Expr(item, with_counters_); });
    const auto tensor_map = [&](const Json& item) {
      return TensorMap{index_below(json["buffers"].items().size(), item["buffer"], "buffer"),
                       small(1, item["columns"], "a tensor map's columns"),
                       small(1, item["box_rows"], "a box's rows"), expr_(item["rows"]),
                       expr_(item["stride"])};
    };
    const Json* tensor_maps = json.find("tensor_maps");
    return {sizes(json),
            index_below(plan_.kernels.size(), json["kernel"], "kernel"),
            list(json["buffers"], [&](const Json& item) { return ref(item); }),
            scalars,
            std::ranges::any_of(scalars, [&](auto& x) { return x.reaches_beyond(names_.size()); }),
            json["dependent"].boolean(),
            optional(json.find("portable"), sizes),
            tensor_maps ? list(*tensor_maps, tensor_map) : std::vector<TensorMap>()};
  }

  GemmStep gemm(const Json& json) const {
    const auto matrix = [&](const Json& item) {
      return Matrix{library_ref(item["ref"]), item["transposed"].boolean(), expr_(item["stride"]),
                    expr_(item["batch_stride"])};
    };
    return {dtype_named(json["dtype"].string()),
            expr_(json["batch"]),
            expr_(json["m"]),
            expr_(json["n"]),
            expr_(json["k"]),
            matrix(json["a"]),
            matrix(json["b"]),
            matrix(json["out"]),
            optional(json.find("residual"), matrix),
            optional(json.find("bias"), [&](const Json& item) { return library_ref(item); }),
            activation(json)};
  }

  ConvStep conv(const Json& json) const {
    const auto tensor = [&](const Json& item) { return library_ref(item); };
    if (activation(json) == Activation::GeluTanh) fail("a convolution cannot end in gelu_tanh");
    return {dtype_named(json["dtype"].string()),
            tensor(json["x"]),
            tensor(json["w"]),
            tensor(json["out"]),
            optional(json.find("bias"), tensor),
            optional(json.find("residual"), tensor),
            activation(json),
            array<4>(json["x_shape"], expr_),
            array<4>(json["w_shape"], expr_),
            array<4>(json["out_shape"], expr_),
            integers<2>(1, json["stride"], "a stride"),
            integers<2>(0, json["padding"], "padding"),
            integers<2>(1, json["dilation"], "dilation"),
            small(1, json["groups"], "groups")};
  }

  HostStep host(const Json& json, size_t position) const {
    if (depth_ > 0) fail("a host step is nested");
    const auto operand = [&](const Json& item) {
      return HostStep::Operand{ref(item["ref"]), dtype_named(item["dtype"].string()),
                               list(item["shape"], expr_)};
    };
    return {position,
            json["operator"].string(),
            list(json["inputs"], operand),
            list(json["outputs"], operand),
            std::string(json["args"].text()),
            std::string(json["kwargs"].text()),
            !json["held"].items().empty()};
  }

  Ref condition(const Json& json) const {
    Ref result = ref(json["condition"]);
    if (result.is_callers() || !result.offset.is_constant() || result.bytes < 1) {
      fail("its condition is not a byte of the session's own");
    }
    return result;
  }

  std::vector<Step> nested(const Json& json) {
    method_.nests = true;
    ++depth_;
    std::vector<Step> inner = steps(json);
    --depth_;
    return inner;
  }

  RepeatStep repeat(const Json& json) {
    RepeatStep step{expr_(json["count"]), with_counters_.size()};
    with_counters_.push_back(json["counter"].string());
    method_.counters = std::max(method_.counters, with_counters_.size() - names_.size());
    step.body = nested(json["body"]);
    with_counters_.pop_back();
    return step;
  }

  decltype(Step::work) work(const Json& json, size_t position) {
    const std::string& kind = json["kind"].string();
    if (kind == "kernel") return kernel(json);
    if (kind == "gemm") return gemm(json);
    if (kind == "conv") return conv(json);
    if (kind == "host") return host(json, position);
    if (kind == "if")
      return IfStep{condition(json), nested(json["then"]), nested(json["otherwise"])};
    if (kind == "while")
      return WhileStep{nested(json["test"]), condition(json), nested(json["body"])};
    if (kind == "repeat") return repeat(json);
    fail("unknown kind '", kind, "'");
  }

  std::vector<Step> steps(const Json& json) {
    size_t position = 0;
    return list(json, [&](const Json& item) { return step(item, position++); });
  }

  Step step(const Json& json, size_t position) {
    Step step{json["label"].string(), text_or_empty(json.find("module")),
              text_or_empty(json.find("source"))};
    try {
      if (const Json* guard = json.find("guard")) step.guard = expr_(*guard);
      if (const Json* branch = json.find("branch")) {
        step.branch = index_below(kMaxBranches, *branch, "branch");
      }
      step.work = work(json, position);
    } catch (const Error& error) {
      fail("step ", position, ", ", step.describe(), ": ", error.what());
    }
    return step;
  }

  const Plan& plan_;
  Method method_;
  mutable bool writes_state_ = false;
  size_t depth_ = 0;  // Of the step that is being parsed.
  std::vector<std::string> names_, with_counters_;
  std::vector<int64_t> low_, high_;
  std::function<Expr(const Json&)> expr_ = [this](const Json& json) { return Expr(json, names_); };
};

// A state that has no type is its bytes.
Port state_port(const Json& json) {
  const std::string& name = json["name"].string();
  const int64_t bytes = json["bytes"].integer();
  Port port{name, "state '" + name + "'", DType::UInt8};
  port.max_shape = {bytes};
  if (const Json* dtype = json.find("dtype")) {
    port.dtype = dtype_named(dtype->string());
    port.max_shape = list(json["shape"], [](const Json& x) { return at_least(0, x, "a size"); });
  }
  if (port.max_shape.size() > kMaxRank) fail(port.label, " has over ", kMaxRank, " axes");
  port.min_shape = port.max_shape;
  port.max_bytes = size_of(port.dtype);
  for (const int64_t size : port.max_shape) {
    port.shape.emplace_back(size);
    port.max_bytes = checked_multiply(port.max_bytes, std::max<int64_t>(size, 1));
  }
  if (std::ranges::count(port.max_shape, 0) > 0) port.max_bytes = 0;
  if (port.max_bytes != bytes) fail(port.label, " has a shape that is not of ", bytes, " bytes");
  return port;
}

Generation::Source source(const Json& json) {
  const Json* flag = json.find("ignores_mask");
  // In a file that is older than the flag, it holds for speech alone.
  return {std::string(json.text()), flag ? flag->boolean() : json.find("languages") != nullptr};
}

Generation::Pictures pictures(const Json& json) {
  return {json["token"].integer(), small(1, json["tokens"], "tokens"),
          json["skips_blank"].boolean(), json["blocks"].boolean(),
          small(0, json["merge"], "merge")};
}

Generation generation(const Json& json) {
  const auto text = [](const Json& item) { return std::string(item.text()); };
  const auto size = [&](const char* name) { return small(1, json[name], name); };
  const Json* draft = json.find("draft");
  const auto kept_every = [&](const Json& item) {
    const int64_t every = item.text() == "true" ? 1 : small(1, item, "recurrent");
    if (every > size("chunk")) fail("'recurrent' is over 'chunk'");
    return every;
  };
  const bool looks_up = draft && draft->text() == R"("lookup")";
  return {size("max_length"),
          size("max_batch"),
          size("chunk"),
          size("vocabulary"),
          list(json["end_tokens"], [](const Json& item) { return item.integer(); }),
          json["pad_token"].integer(),
          optional(json.find("config"), text),
          json.find("step_rows") ? size("step_rows") : 1,
          looks_up,
          optional(looks_up ? nullptr : draft,
                   [](const Json& item) { return small(1, item["vocabulary"], "vocabulary"); }),
          json.find("max_beams") ? size("max_beams") : 1,
          optional(json.find("recurrent"), kept_every),
          optional(json.find("switch"), [](const Json& item) { return small(1, item, "switch"); }),
          optional(json.find("source"), source),
          optional(json.find("pictures"), pictures),
          optional(json.find("no_pictures"), [](const Json& item) { return item.string(); })};
}

}  // namespace

Plan parse_plan(const Json& variant, Sizes blob_sizes) {
  const auto blob = [&](const Json& json) { return index_below(blob_sizes.size(), json, "blob"); };
  Plan plan{variant["target"].string(), variant["arch"].string()};
  plan.modules = list(variant["modules"], [&](const Json& json) {
    return Plan::Module{blob(json["source"]), optional(json.find("binary"), blob)};
  });
  plan.kernels = list(variant["kernels"], [&](const Json& json) {
    return Plan::Kernel{index_below(plan.modules.size(), json["module"], "module"),
                        json["entry"].string()};
  });
  plan.weights = list(variant["weights"], [&](const Json& json) {
    return Plan::Weight{json["name"].string(), blob(json["blob"]), blob_sizes[blob(json["blob"])]};
  });
  plan.states = list(variant["states"], [&](const Json& json) {
    const Json* visible = json.find("visible");
    Plan::State state{json["name"].string(), optional(json.find("blob"), blob),
                      at_least(0, json["bytes"], "a state's size"), visible && visible->boolean()};
    if (state.blob && blob_sizes[*state.blob] != state.bytes) {
      fail("state '", state.name, "' has ", state.bytes, " bytes, and its initial value has ",
           blob_sizes[*state.blob]);
    }
    return state;
  });
  size_t index = 0;
  for (const Json& json : variant["states"].items()) {
    if (const Json* random = json.find("random"); !random || !random->boolean()) {
      plan.state_ports.push_back(state_port(json));
    } else if (plan.random_state || plan.states[index].bytes != sizeof(uint64_t)) {
      fail("the key of its random numbers must be one state of 8 bytes");
    } else {
      plan.random_state = index;
    }
    ++index;
  }
  if (const Json* bytes = variant.find("workspace_bytes")) {
    plan.workspace_bytes = at_least(0, *bytes, "the workspace's size");
  }
  plan.generation = optional(variant.find("generation"), generation);
  for (const Json& json : variant["methods"].items()) {
    plan.methods.push_back(MethodParser(plan).parse(json));
    plan.arena_bytes = std::max(plan.arena_bytes, plan.methods.back().arena_bytes);
  }
  if (plan.methods.empty()) fail("it has no method");
  return plan;
}

}  // namespace fuseline
