#pragma once

#include "core/session.h"
#include "python/frameworks.h"

namespace fuseline::python {

// Calls one method of a session on Python's tensors.
class Runner {
 public:
  // `host` runs a host step: host(position, symbols, input addresses, output addresses, stream).
  Runner(std::shared_ptr<Session> session, std::string_view method, py::object host);

  // Returns a list of the outputs, followed by the values of the symbols. Returns None, having run
  // nothing, if an input must first be imported through DLPack, or copied to where the program is.
  py::object call(const py::tuple& arguments) const { return call_with(arguments, {}); }
  py::object call_with(const py::tuple& arguments, const std::vector<int64_t>& scalars) const;

  // Runs on the caller's own outputs.
  void run(const py::tuple& arguments, const py::tuple& results) const;

 private:
  enum class Kind : uint8_t { Array, HostTensor, DeviceTensor };

  std::optional<Tensor> read(py::handle object, const Port& port, Scratch& scratch) const;
  void launch(std::span<const Tensor> inputs, std::span<const Tensor> outputs, bool on_device,
              Symbols scalars = {}) const;
  py::object allocate(size_t output, Kind kind, Symbols symbols, Scratch& scratch,
                      Tensor& tensor) const;
  void run_host_step(const HostStep& step, const Call& call, Stream stream) const;

  std::shared_ptr<Session> session_;
  const Method& method_;
  py::object host_;
  int gpu_ = -1;
};

}  // namespace fuseline::python
