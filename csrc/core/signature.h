// Holds a caller's tensors against what a method was compiled for.
#pragma once

#include "core/layout.h"
#include "core/plan.h"

namespace fuseline {

// Fills `symbols`, one for each of the method's, from the inputs' shapes. Throws, naming the
// input, unless the method accepts them.
void bind_symbols(const Method& method, std::span<const Tensor> inputs, std::span<int64_t> symbols,
                  Symbols scalars = {});

void check_input_count(const Method& method, size_t count);
void check_output_count(const Method& method, size_t count);
void check_outputs(const Method& method, std::span<const Tensor> outputs, Symbols symbols);

// A tensor for each state, of its type and shape. `written` if they are to receive the state.
void check_state_count(const Plan& plan, size_t count);
void check_state(const Plan& plan, std::span<const Tensor> tensors, bool written);

// Kernels take their tensors to be apart, so what the model writes may overlap nothing else.
// `spans` is scratch.
void check_apart(const Method& method, std::span<const Tensor> inputs,
                 std::span<const Tensor> outputs, std::vector<Span>& spans);

// "float16[?, 3, 224, 224]". Sizes that vary are filled in if `symbols` has their values.
std::string describe(const Port& port, Symbols symbols = {});

}  // namespace fuseline
