#include "python/state.h"

#include "core/error.h"
#include "core/signature.h"

namespace fuseline::python {

py::list get_state(Session& session) {
  const NumPy& numpy = NumPy::get();
  py::list arrays;
  std::vector<Tensor> tensors;
  for (const Port& port : session.program().plan().state_ports) {
    const py::object array = numpy.empty(port.dtype, port.max_shape);
    arrays.append(array);
    tensors.push_back({numpy.data(array), port.dtype, port.max_shape});
  }
  {
    const py::gil_scoped_release released;
    session.get_state(tensors);
  }
  return arrays;
}

void set_state(Session& session, const py::tuple& values) {
  const Plan& plan = session.program().plan();
  check_state_count(plan, values.size());
  const Torch* torch = Torch::if_imported();
  Scratch scratch;
  std::vector<Tensor> tensors;
  for (const py::handle value : values) {
    const Port& port = plan.state_ports[tensors.size()];
    std::optional<Tensor> tensor;
    if (NumPy::get().owns(value)) tensor = NumPy::get().read(value, port, scratch);
    if (torch && torch->owns(value)) tensor = torch->read(value, port, -1, scratch);
    if (!tensor) {
      fail(port.label, ": expected ", describe(port), ", got ", Py_TYPE(value.ptr())->tp_name,
           ".\nPass a torch, NumPy or DLPack array.");
    }
    tensors.push_back(*tensor);
  }
  const py::gil_scoped_release released;
  session.set_state(tensors);
}

}  // namespace fuseline::python
