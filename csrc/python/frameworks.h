// Reads and makes torch tensors and NumPy arrays through their Python interfaces, so that the
// module links neither library. Everything here needs the GIL.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <functional>
#include <memory_resource>
#include <optional>

#include "core/plan.h"

namespace fuseline::python {

namespace py = pybind11;

// Holds the shapes and strides of one call's tensors.
using Scratch = std::pmr::monotonic_buffer_resource;

inline std::span<int64_t> allocate_sizes(Scratch& scratch, size_t count) {
  return {std::pmr::polymorphic_allocator<int64_t>(&scratch).allocate(count), count};
}

// Takes a new reference from Python's C API, and throws if the call failed.
inline py::object own(PyObject* object) {
  if (!object) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

py::tuple to_tuple(Sizes values);

// A framework's object for each DType.
class DTypeTable {
 public:
  explicit DTypeTable(const std::function<py::object(const std::string&)>& named);

  py::handle operator[](DType dtype) const { return objects_[static_cast<size_t>(dtype)]; }
  // Throws, naming the input, if the runtime has no such type.
  DType find(py::handle object, const Port& port) const;

 private:
  std::array<py::object, kDTypeCount> objects_;
};

class Torch {
 public:
  // Null until somebody else has imported torch.
  static const Torch* if_imported();

  bool owns(py::handle object) const;
  // Nothing for a tensor that must first be copied: one that is neither on the CPU nor on `gpu`.
  std::optional<Tensor> read(py::handle object, const Port& port, int gpu, Scratch& scratch) const;

  // On the CPU if `gpu` is negative.
  py::object empty(DType dtype, Sizes shape, int gpu) const;
  std::byte* data(py::handle tensor) const;
  Stream current_stream(int gpu) const;

 private:
  explicit Torch(const py::module_& torch);

  // Looking a name up is fastest with the very string that the type holds.
  static py::object intern(const char* name) { return own(PyUnicode_InternFromString(name)); }

  py::module_ torch_;
  DTypeTable dtypes_;
  py::object tensor_type_, current_stream_, current_device_, empty_on_cpu_, empty_on_gpu_;
  py::object dtype_ = intern("dtype"), shape_ = intern("shape"), stride_ = intern("stride"),
             is_cpu_ = intern("is_cpu"), is_cuda_ = intern("is_cuda"), is_neg_ = intern("is_neg"),
             get_device_ = intern("get_device"), data_ptr_ = intern("data_ptr"),
             is_contiguous_ = intern("is_contiguous");
};

class NumPy {
 public:
  static const NumPy& get();

  bool owns(py::handle object) const;
  Tensor read(py::handle object, const Port& port, Scratch& scratch) const;

  py::object empty(DType dtype, Sizes shape) const;
  std::byte* data(py::handle array) const;

 private:
  explicit NumPy(const py::module_& numpy);

  DTypeTable dtypes_;
  py::object array_type_, empty_;
};

}  // namespace fuseline::python
