#include "core/signature.h"

#include <algorithm>

#include "core/error.h"
#include "core/layout.h"

namespace fuseline {
namespace {

std::string describe(const Tensor& tensor) {
  std::string sizes;
  for (const int64_t size : tensor.shape) sizes += concat(sizes.empty() ? "" : ", ", size);
  return concat(name_of(tensor.dtype), "[", sizes, "]");
}

[[noreturn]] void refuse(const Port& port, const Tensor& tensor, Symbols symbols,
                         const std::string& advice, const std::string& limit = "") {
  fail<BadInput>(port.label, ": expected ", describe(port, symbols), ", got ", describe(tensor),
                 limit, ".\n", advice);
}

void check_type(const Port& port, const Tensor& tensor) {
  if (tensor.dtype != port.dtype) {
    refuse(port, tensor, {},
           concat("Convert it to ", name_of(port.dtype), ", or compile with an example in ",
                  name_of(tensor.dtype), "."));
  }
  if (tensor.shape.size() != port.shape.size()) {
    refuse(port, tensor, {}, "Give it as many dimensions as the example had.");
  }
}

int64_t solve(const Symbol& symbol, const Port& port, const Tensor& tensor) {
  const auto size_at = [&](int64_t value) {
    return checked_add(checked_multiply(value, symbol.scale), symbol.offset);
  };
  const int64_t size = tensor.shape[symbol.axis];
  const int64_t least = size_at(symbol.min), most = size_at(symbol.max);
  const int64_t above = checked_add(size, checked_multiply(least, -1));
  if (size < least || size > most || above % symbol.scale != 0) {
    refuse(port, tensor, {}, "Compile with a wider Dim in dynamic_shapes to accept this size.",
           concat(". Axis ", symbol.axis, " must be from ", least, " to ", most,
                  symbol.scale == 1 ? "" : concat(" in steps of ", symbol.scale)));
  }
  return symbol.min + above / symbol.scale;
}

void check_sizes(const Port& port, const Tensor& tensor, Symbols symbols) {
  for (size_t axis = 0; axis < port.shape.size(); ++axis) {
    if (tensor.shape[axis] == port.shape[axis](symbols)) continue;
    refuse(port, tensor, symbols,
           port.shape[axis].is_constant()
               ? concat("Compile with dynamic_shapes to accept other sizes on axis ", axis, ".")
               : concat("The size of axis ", axis, " follows from the other sizes in the call."));
  }
}

void check_strides(const Port& port, const Tensor& tensor, Symbols symbols) {
  int64_t dense = 1;
  for (size_t axis = port.strides.size(); axis-- > 0; dense *= tensor.shape[axis]) {
    const int64_t due = port.strides[axis](symbols);
    const int64_t given =
        tensor.strides.empty() ? dense : tensor.strides[axis] / size_of(tensor.dtype);
    if (given == due || tensor.shape[axis] == 1 || bytes_of(tensor) == 0) continue;
    fail<BadInput>(port.label, ": expected a stride of ", due, " on axis ", axis, ", got ", given,
                   ". The model's result turns on its strides: it asks for them, uses as_strided, "
                   "or writes to what contiguous() or reshape() returns.\nLay it out like the "
                   "example, or call contiguous() on both.");
  }
}

// An expanded tensor has several elements at one address.
void check_writable(const Port& port, const Tensor& tensor) {
  if (bytes_of(tensor) == 0) return;
  for (size_t axis = 0; axis < tensor.strides.size(); ++axis) {
    if (tensor.strides[axis] == 0 && tensor.shape[axis] > 1) {
      fail<BadInput>(port.label, ": the model writes to it, but it is expanded along axis ", axis,
                     ".\nPass a copy.");
    }
  }
}

}  // namespace

std::string describe(const Port& port, Symbols symbols) {
  std::string sizes;
  for (const Expr& size : port.shape) {
    sizes += sizes.empty() ? "" : ", ";
    sizes += size.is_constant() || !symbols.empty() ? std::to_string(size(symbols)) : "?";
  }
  return concat(name_of(port.dtype), "[", sizes, "]");
}

void check_input_count(const Method& method, size_t count) {
  if (count != method.inputs.size()) {
    fail<BadInput>("'", method.name, "' takes ", method.inputs.size(), " tensors, and got ", count,
                   ".");
  }
}

void check_output_count(const Method& method, size_t count) {
  if (count != method.outputs.size()) {
    fail<BadInput>("'", method.name, "' has ", method.outputs.size(), " outputs, not ", count, ".");
  }
}

void bind_symbols(const Method& method, std::span<const Tensor> inputs, std::span<int64_t> symbols,
                  Symbols scalars) {
  check_input_count(method, inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) check_type(method.inputs[i], inputs[i]);
  for (size_t i = 0; i < method.symbols.size(); ++i) {
    const Symbol& symbol = method.symbols[i];
    if (symbol.input) {
      symbols[i] = solve(symbol, method.inputs[*symbol.input], inputs[*symbol.input]);
    } else if (scalars.empty() || scalars[0] < symbol.min || scalars[0] > symbol.max) {
      fail<BadInput>("'", method.name, "' takes a scalar '", symbol.name, "', from ", symbol.min,
                     " to ", symbol.max, ".");
    } else {
      symbols[i] = scalars[0];
      scalars = scalars.subspan(1);
    }
  }
  for (size_t i = 0; i < inputs.size(); ++i) {
    check_sizes(method.inputs[i], inputs[i], symbols);
    check_strides(method.inputs[i], inputs[i], symbols);
    if (method.inputs[i].mutated) check_writable(method.inputs[i], inputs[i]);
  }
  for (const Requirement& requirement : method.requirements) {
    if (requirement.holds(symbols) > 0) continue;
    std::string given;
    for (size_t i = 0; i < inputs.size(); ++i) {
      given += concat(i ? ", '" : "'", method.inputs[i].name, "' ", describe(inputs[i]));
    }
    fail<BadInput>("The program requires ", requirement.text, ", and got ", given, ".");
  }
}

void check_outputs(const Method& method, std::span<const Tensor> outputs, Symbols symbols) {
  check_output_count(method, outputs.size());
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Port& port = method.outputs[i];
    const auto same = [&](const Expr& size, int64_t given) { return size(symbols) == given; };
    if (outputs[i].dtype != port.dtype || !std::ranges::equal(port.shape, outputs[i].shape, same)) {
      fail<BadInput>(port.label, ": expected ", describe(port, symbols), ", got ",
                     describe(outputs[i]), ".");
    }
    check_writable(port, outputs[i]);
  }
}

void check_state_count(const Plan& plan, size_t count) {
  if (count != plan.state_ports.size()) {
    fail<BadInput>("The program has ", plan.state_ports.size(), " states, not ", count, ".");
  }
}

void check_state(const Plan& plan, std::span<const Tensor> tensors, bool written) {
  check_state_count(plan, tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    const Port& port = plan.state_ports[i];
    if (tensors[i].dtype != port.dtype || !std::ranges::equal(tensors[i].shape, port.max_shape)) {
      fail<BadInput>(port.label, ": expected ", describe(port), ", got ", describe(tensors[i]),
                     ".");
    }
    if (written) check_writable(port, tensors[i]);
  }
}

void check_apart(const Method& method, std::span<const Tensor> inputs,
                 std::span<const Tensor> outputs, std::vector<Span>& spans) {
  const size_t count = inputs.size();
  const auto port = [&](size_t i) -> const Port& {
    return i < count ? method.inputs[i] : method.outputs[i - count];
  };
  spans.clear();
  for (const Tensor& input : inputs) spans.push_back(span_of(input));
  for (const Tensor& output : outputs) spans.push_back(span_of(output));
  for (size_t written = 0; written < spans.size(); ++written) {
    if (!port(written).mutated) continue;
    for (size_t other = 0; other < spans.size(); ++other) {
      if (other == written || !spans[written].meets(spans[other])) continue;
      fail<BadInput>(port(other).label, " shares memory with '", port(written).name,
                     "', which the model writes to.\nPass a copy of one.");
    }
  }
}

}  // namespace fuseline
