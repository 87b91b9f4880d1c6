#include "python/frameworks.h"

#include <pybind11/numpy.h>

#include <algorithm>

#include "core/error.h"
#include "core/signature.h"

namespace fuseline::python {
namespace {

py::object attribute(py::handle object, py::handle name) {
  return own(PyObject_GetAttr(object.ptr(), name.ptr()));
}

py::object call(py::handle object, py::handle method) {
  return own(PyObject_CallMethodNoArgs(object.ptr(), method.ptr()));
}

bool is_true(py::handle value) { return value.ptr() == Py_True; }

bool is_instance(py::handle object, py::handle type) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(type.ptr()));
}

Sizes read_sizes(const py::tuple& tuple, int64_t scale, Scratch& scratch) {
  const std::span sizes = allocate_sizes(scratch, tuple.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    sizes[i] = PyLong_AsLongLong(PyTuple_GET_ITEM(tuple.ptr(), i)) * scale;
  }
  if (PyErr_Occurred()) throw py::error_already_set();
  return sizes;
}

// A private part of torch, or None where this build or version lacks it.
py::object find_private(const py::module_& torch, std::initializer_list<const char*> path) {
  py::object object = torch.attr("_C");
  for (const char* name : path) object = py::getattr(object, name, py::none());
  return object;
}

// NumPy has none of its own. Without ml_dtypes, this gives what equals no type.
py::object bfloat16(const py::module_& numpy) {
  try {
    return numpy.attr("dtype")(py::module_::import("ml_dtypes").attr("bfloat16"));
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_ImportError)) throw;
    return py::ellipsis();
  }
}

}  // namespace

py::tuple to_tuple(Sizes values) {
  py::tuple tuple(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), i, py::int_(values[i]).release().ptr());
  }
  return tuple;
}

DTypeTable::DTypeTable(const std::function<py::object(const std::string&)>& named) {
  for (size_t i = 0; i < kDTypeCount; ++i) {
    objects_[i] = named(std::string(name_of(static_cast<DType>(i))));
  }
}

DType DTypeTable::find(py::handle object, const Port& port) const {
  if (object.is((*this)[port.dtype])) return port.dtype;
  for (size_t i = 0; i < kDTypeCount; ++i) {
    if (object.equal(objects_[i])) return static_cast<DType>(i);
  }
  fail(port.label, ": expected ", describe(port), ", got a tensor of ",
       std::string(py::str(object)), ".\nConvert it to ", name_of(port.dtype), ".");
}

// This and NumPy::get guard their instance with the GIL: the lock of a static initialiser would
// deadlock with it. Neither is destroyed, because the interpreter goes first.
const Torch* Torch::if_imported() {
  static const Torch* instance = nullptr;
  if (instance) return instance;
  const py::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
  if (module && !module.is_none()) instance = new Torch(py::module_::import("torch"));
  return instance;
}

Torch::Torch(const py::module_& torch)
    : torch_(torch),
      dtypes_([&](const std::string& name) -> py::object { return torch.attr(name.c_str()); }),
      tensor_type_(torch.attr("Tensor")),
      current_stream_(find_private(torch, {"_cuda_getCurrentRawStream"})),
      current_device_(find_private(torch, {"_cuda_getDevice"})),
      empty_on_cpu_(find_private(torch, {"_dynamo", "guards", "_empty_strided_cpu"})),
      empty_on_gpu_(find_private(torch, {"_dynamo", "guards", "_empty_strided_cuda"})) {}

bool Torch::owns(py::handle object) const { return is_instance(object, tensor_type_); }

std::optional<Tensor> Torch::read(py::handle object, const Port& port, int gpu,
                                  Scratch& scratch) const {
  Tensor tensor;
  try {
    tensor.on_device = gpu >= 0 && is_true(attribute(object, is_cuda_));
    const bool near = tensor.on_device ? call(object, get_device_).cast<int>() == gpu
                                       : is_true(attribute(object, is_cpu_));
    if (!near || is_true(call(object, is_neg_))) return std::nullopt;
    tensor.dtype = dtypes_.find(attribute(object, dtype_), port);
    tensor.data = data(object);
    tensor.shape = read_sizes(attribute(object, shape_), 1, scratch);
    if (!is_true(call(object, is_contiguous_))) {
      tensor.strides = read_sizes(call(object, stride_), size_of(tensor.dtype), scratch);
    }
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    fail(port.label, " is not a plain dense tensor: ", std::string(py::str(error.value())));
  }
  if (!tensor.data && std::ranges::find(tensor.shape, 0) == tensor.shape.end()) {
    fail(port.label, " has a shape but no data. Pass a plain dense tensor.");
  }
  return tensor;
}

py::object Torch::empty(DType dtype, Sizes shape, int gpu) const {
  // What torch.compile's own code calls. It takes a third of the time of torch.empty, which is a
  // large part of a call, but allocates only on the current GPU.
  const py::object& direct = gpu < 0 ? empty_on_cpu_ : empty_on_gpu_;
  if (direct.is_none() || (gpu >= 0 && current_device_().cast<int>() != gpu)) {
    return torch_.attr("empty")(to_tuple(shape), py::arg("dtype") = dtypes_[dtype],
                                py::arg("device") = gpu < 0 ? "cpu" : concat("cuda:", gpu));
  }
  const py::tuple strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    PyTuple_SET_ITEM(strides.ptr(), axis, py::int_(stride).release().ptr());
    stride = checked_multiply(stride, std::max<int64_t>(shape[axis], 1));
  }
  return direct(to_tuple(shape), strides, dtypes_[dtype]);
}

std::byte* Torch::data(py::handle tensor) const {
  return static_cast<std::byte*>(PyLong_AsVoidPtr(call(tensor, data_ptr_).ptr()));
}

Stream Torch::current_stream(int gpu) const { return PyLong_AsVoidPtr(current_stream_(gpu).ptr()); }

const NumPy& NumPy::get() {
  static const NumPy* instance = nullptr;
  if (!instance) instance = new NumPy(py::module_::import("numpy"));
  return *instance;
}

NumPy::NumPy(const py::module_& numpy)
    : dtypes_([&](const std::string& name) {
        return name == "bfloat16" ? bfloat16(numpy) : numpy.attr("dtype")(name);
      }),
      array_type_(numpy.attr("ndarray")),
      empty_(numpy.attr("empty")) {}

bool NumPy::owns(py::handle object) const { return is_instance(object, array_type_); }

Tensor NumPy::read(py::handle object, const Port& port, Scratch& scratch) const {
  const auto array = py::reinterpret_borrow<py::array>(object);
  if (port.mutated && !array.writeable()) {
    fail(port.label, ": the model writes to it, but it is read-only.\nPass a copy.");
  }
  // These are copied because another thread may reshape the array while the GIL is released.
  const auto keep = [&](const py::ssize_t* values) {
    const std::span sizes = allocate_sizes(scratch, array.ndim());
    std::copy_n(values, sizes.size(), sizes.begin());
    return sizes;
  };
  return {data(array), dtypes_.find(array.dtype(), port), keep(array.shape()),
          keep(array.strides())};
}

py::object NumPy::empty(DType dtype, Sizes shape) const {
  if (dtypes_[dtype].ptr() == Py_Ellipsis) {
    fail("NumPy cannot hold the program's bfloat16.\nInstall ml_dtypes, which adds that type.");
  }
  return empty_(to_tuple(shape), dtypes_[dtype]);
}

std::byte* NumPy::data(py::handle array) const {
  const void* data = py::reinterpret_borrow<py::array>(array).data();
  return static_cast<std::byte*>(const_cast<void*>(data));
}

}  // namespace fuseline::python
