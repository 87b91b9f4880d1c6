#include "python/runner.h"

#include "core/error.h"
#include "core/signature.h"
#include "python/signals.h"

namespace fuseline::python {
namespace {

py::list addresses(const std::vector<HostStep::Operand>& operands, const Call& call) {
  py::list list;
  for (const auto& operand : operands) {
    list.append(reinterpret_cast<uintptr_t>(call.address(operand.ref)));
  }
  return list;
}

}  // namespace

Runner::Runner(std::shared_ptr<Session> session, std::string_view method, py::object host)
    : session_(std::move(session)),
      method_(session_->program().method(method)),
      host_(std::move(host)) {
  const std::string& name = session_->program().device().info().name;
  if (name.starts_with("cuda:")) gpu_ = std::stoi(name.substr(name.find(':') + 1));
  const py::gil_scoped_release released;
  session_->prepare(method_);
}

py::object Runner::call_with(const py::tuple& arguments,
                             const std::vector<int64_t>& scalars) const {
  check_input_count(method_, arguments.size());
  std::array<std::byte, 4096> stack;
  Scratch scratch(stack.data(), stack.size());
  std::pmr::vector<Tensor> inputs(arguments.size(), &scratch);
  std::pmr::vector<Tensor> outputs(method_.outputs.size(), &scratch);

  // Results are of the last of these kinds that any input has.
  const Torch* torch = Torch::if_imported();
  Kind kind = torch && inputs.empty() ? Kind::HostTensor : Kind::Array;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const py::handle argument = PyTuple_GET_ITEM(arguments.ptr(), i);
    const std::optional<Tensor> tensor = read(argument, method_.inputs[i], scratch);
    if (!tensor) return py::none();
    inputs[i] = *tensor;
    if (torch && torch->owns(argument)) {
      kind = std::max(kind, tensor->on_device ? Kind::DeviceTensor : Kind::HostTensor);
    }
  }
  const std::span symbols = allocate_sizes(scratch, method_.symbols.size());
  bind_symbols(method_, inputs, symbols, scalars);

  py::list results(outputs.size() + symbols.size());
  const auto put = [&](size_t index, py::object value) {
    PyList_SET_ITEM(results.ptr(), index, value.release().ptr());
  };
  for (size_t i = 0; i < outputs.size(); ++i)
    put(i, allocate(i, kind, symbols, scratch, outputs[i]));
  for (size_t i = 0; i < symbols.size(); ++i) put(outputs.size() + i, py::int_(symbols[i]));

  launch(inputs, outputs, kind == Kind::DeviceTensor, scalars);
  return results;
}

void Runner::run(const py::tuple& arguments, const py::tuple& results) const {
  check_input_count(method_, arguments.size());
  check_output_count(method_, results.size());
  std::array<std::byte, 4096> stack;
  Scratch scratch(stack.data(), stack.size());
  bool on_device = false;
  const auto read_all = [&](const py::tuple& objects, const std::vector<Port>& ports) {
    std::pmr::vector<Tensor> tensors(ports.size(), &scratch);
    for (size_t i = 0; i < ports.size(); ++i) {
      const auto tensor = read(PyTuple_GET_ITEM(objects.ptr(), i), ports[i], scratch);
      if (!tensor) {
        fail(ports[i].label,
             " cannot be used where it lies.\nPass a plain tensor on the host or on ",
             session_->program().device().info().name, ".");
      }
      tensors[i] = *tensor;
      on_device |= tensor->on_device;
    }
    return tensors;
  };
  const auto inputs = read_all(arguments, method_.inputs);
  const auto outputs = read_all(results, method_.outputs);
  launch(inputs, outputs, on_device);
}

std::optional<Tensor> Runner::read(py::handle object, const Port& port, Scratch& scratch) const {
  const Torch* torch = Torch::if_imported();
  if (torch && torch->owns(object)) return torch->read(object, port, gpu_, scratch);
  if (NumPy::get().owns(object)) return NumPy::get().read(object, port, scratch);
  if (py::hasattr(object, "__dlpack__")) return std::nullopt;
  fail(port.label, ": expected ", describe(port), ", got ", Py_TYPE(object.ptr())->tp_name,
       ".\nPass a torch, NumPy or DLPack array.");
}

void Runner::launch(std::span<const Tensor> inputs, std::span<const Tensor> outputs, bool on_device,
                    Symbols scalars) const {
  Stream stream = on_device ? Torch::if_imported()->current_stream(gpu_) : nullptr;
  const py::gil_scoped_release released;
  session_->run(
      method_, inputs, outputs, scalars, stream,
      [this, stream](const HostStep& step, const Call& call) { run_host_step(step, call, stream); },
      SignalPoll());
}

py::object Runner::allocate(size_t output, Kind kind, Symbols symbols, Scratch& scratch,
                            Tensor& tensor) const {
  const Port& port = method_.outputs[output];
  const std::span shape = allocate_sizes(scratch, port.shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = port.shape[axis](symbols);
  tensor = {nullptr, port.dtype, shape, {}, kind == Kind::DeviceTensor};
  try {
    if (kind == Kind::Array) {
      py::object array = NumPy::get().empty(port.dtype, shape);
      tensor.data = NumPy::get().data(array);
      return array;
    }
    const Torch& torch = *Torch::if_imported();
    py::object result = torch.empty(port.dtype, shape, tensor.on_device ? gpu_ : -1);
    tensor.data = torch.data(result);
    return result;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail("Out of memory for output '", port.name, "', ", describe(port, symbols), ": ",
         std::string(py::str(error.value())));
  }
}

void Runner::run_host_step(const HostStep& step, const Call& call, Stream stream) const {
  const py::gil_scoped_acquire acquired;
  host_(step.position, to_tuple(call.sizes()), addresses(step.inputs, call),
        addresses(step.outputs, call), reinterpret_cast<uintptr_t>(stream));
}

}  // namespace fuseline::python
