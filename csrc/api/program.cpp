#include "api/program.h"

#include <algorithm>
#include <cstdio>

#include "api/boundary.h"
#include "core/devices.h"
#include "core/signature.h"

using namespace fuseline;
using namespace fuseline::api;

namespace {

void warn(const std::string& message) {
  if (!message.empty()) std::fprintf(stderr, "fuseline: warning: %s\n", message.c_str());
}

std::shared_ptr<const Program> place(Bundle bundle, const char* given) {
  const bool any = !given || std::string_view(given) == "auto";
  const auto [name, passed_over] =
      any ? best_device(bundle) : std::pair(std::string(given), std::string());
  warn(passed_over);
  auto program = std::make_shared<Program>(std::move(bundle), open_device_named(name));
  warn(program->warning());
  return program;
}

std::vector<fuseline_port> export_ports(std::span<const Port> ports) {
  std::vector<fuseline_port> result;
  for (const Port& port : ports) {
    result.push_back({port.name.c_str(), static_cast<fuseline_dtype>(port.dtype), port.mutated,
                      port.shape.size(), port.min_shape.data(), port.max_shape.data()});
  }
  return result;
}

template <class Read>
fuseline_status load(const Read& read, const char* device, const fuseline_fallback* fallbacks,
                     size_t fallback_count, fuseline_program** program) {
  const auto work = [&] {
    *required(program, "program") = nullptr;
    *program =
        new fuseline_program(read(), device, required(fallbacks, fallback_count, "fallbacks"));
  };
  return guarded(work, FUSELINE_UNAVAILABLE);
}

}  // namespace

const Method& api::method_at(const Plan& plan, size_t index) {
  if (plan.generation) {
    fail<BadInput>("The program is a language model, which generates and cannot be run.");
  }
  if (index >= plan.methods.size()) {
    fail<BadInput>("There is no method ", index, ". The program has ", plan.methods.size(), ".");
  }
  return plan.methods[index];
}

fuseline_program::fuseline_program(Bundle bundle, const char* device,
                                   std::span<const fuseline_fallback> given)
    : program(place(std::move(bundle), device)), fallbacks(program->plan(), given) {
  if (program->plan().generation) {
    vocabulary = Vocabulary::read(program->header());
    return;
  }
  states = export_ports(program->plan().state_ports);
  for (const Method& method : program->plan().methods) {
    const fuseline_port* inputs = ports.emplace_back(export_ports(method.inputs)).data();
    const fuseline_port* outputs = ports.emplace_back(export_ports(method.outputs)).data();
    methods.push_back(
        {method.name.c_str(), inputs, method.inputs.size(), outputs, method.outputs.size()});
    auto& axes = counted.emplace_back();
    for (const CountedAxis& x : method.counted) axes.push_back({x.output, x.axis, x.size});
  }
}

fuseline_status fuseline_load(const char* path, const char* device,
                              const fuseline_fallback* fallbacks, size_t fallback_count,
                              fuseline_program** program) {
  const auto read = [&] { return read_bundle(required(path, "path")); };
  return load(read, device, fallbacks, fallback_count, program);
}

fuseline_status fuseline_load_memory(const void* data, size_t size, const char* device,
                                     const fuseline_fallback* fallbacks, size_t fallback_count,
                                     fuseline_program** program) {
  const auto read = [&] {
    const auto bytes = required(static_cast<const std::byte*>(data), size, "data");
    return unpack_bundle({{bytes.data(), [](const std::byte*) {}}, size});
  };
  return load(read, device, fallbacks, fallback_count, program);
}

void fuseline_program_free(fuseline_program* program) { delete program; }

const char* fuseline_device(const fuseline_program* program) {
  return program ? program->program->device().info().name.c_str() : "";
}

fuseline_status fuseline_find_method(const fuseline_program* program, const char* name,
                                     size_t* method) {
  return guarded([&] {
    const Program& loaded = *required(program, "program")->program;
    const size_t index = &loaded.method(required(name, "name")) - loaded.plan().methods.data();
    method_at(loaded.plan(), index);
    *required(method, "method") = index;
  });
}

const fuseline_method* fuseline_methods(const fuseline_program* program, size_t* count) {
  if (count) *count = program ? program->methods.size() : 0;
  return program ? program->methods.data() : nullptr;
}

const fuseline_port* fuseline_states(const fuseline_program* program, size_t* count) {
  if (count) *count = program ? program->states.size() : 0;
  return program ? program->states.data() : nullptr;
}

const fuseline_counted_axis* fuseline_counted_axes(const fuseline_program* program, size_t method,
                                                   size_t* count) {
  const bool exists = program && method < program->counted.size();
  if (count) *count = exists ? program->counted[method].size() : 0;
  return exists ? program->counted[method].data() : nullptr;
}

const char* fuseline_tokenizer(const fuseline_program* program, size_t* size) {
  const bool exists = program && program->vocabulary;
  if (size) *size = exists ? program->vocabulary->tokenizer().size() : 0;
  return exists ? program->vocabulary->tokenizer().c_str() : nullptr;
}

const char* fuseline_token_bytes(const fuseline_program* program, int64_t token, size_t* size) {
  std::string_view bytes;
  if (program && program->vocabulary && token >= 0) {
    if (static_cast<size_t>(token) < program->vocabulary->size()) {
      bytes = program->vocabulary->bytes_of(token);
    } else if (token < program->program->plan().generation->vocabulary) {
      bytes = "";
    }
  }
  if (size) *size = bytes.size();
  return bytes.data();
}

fuseline_status fuseline_output_shape(const fuseline_program* program, size_t method,
                                      const fuseline_tensor* inputs, size_t input_count,
                                      size_t output, int64_t* shape) {
  return guarded([&] {
    const Method& chosen = method_at(required(program, "program")->program->plan(), method);
    if (output >= chosen.outputs.size()) {
      fail<BadInput>("There is no output ", output, ". '", chosen.name, "' has ",
                     chosen.outputs.size(), ".");
    }
    check_input_count(chosen, input_count);
    std::vector<Tensor> views;
    import_tensors(inputs, chosen.inputs, views);
    std::vector<int64_t> symbols(chosen.symbols.size());
    bind_symbols(chosen, views, symbols);
    const std::vector<int64_t> sizes = evaluate(chosen.outputs[output].shape, symbols);
    std::ranges::copy(sizes, required(shape, sizes.size(), "shape").begin());
  });
}
