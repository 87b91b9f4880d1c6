// fuseline._native. python/fuseline/_native.pyi describes it.
#include <pybind11/stl.h>

#include "core/cache.h"
#include "core/crc32c.h"
#include "core/devices.h"
#include "core/error.h"
#include "cpu/cpu.h"
#include "cuda/cuda.h"
#include "metal/metal.h"
#include "python/generation.h"
#include "python/runner.h"
#include "python/state.h"

namespace fuseline::python {
namespace {

using ReleaseGil = py::call_guard<py::gil_scoped_release>;

// Holds the object's buffer for as long as the blob lives, with no copy.
Blob borrow(py::handle object) {
  auto view = std::make_unique<Py_buffer>();
  if (PyObject_GetBuffer(object.ptr(), view.get(), PyBUF_SIMPLE) != 0) {
    throw py::error_already_set();
  }
  const std::shared_ptr<Py_buffer> owner(view.release(), [](Py_buffer* held) {
    const py::gil_scoped_acquire acquired;
    PyBuffer_Release(held);
    delete held;
  });
  return {{owner, static_cast<const std::byte*>(owner->buf)}, static_cast<size_t>(owner->len)};
}

void translate(std::exception_ptr thrown) {  // NOLINT(performance-unnecessary-value-param)
  const auto raise = [](std::string_view message, const char* home = "fuseline.errors",
                        const char* kind = "FuselineError") {
    // A message may quote a damaged file or a compiler's log, which need not be UTF-8.
    const py::object text = own(PyUnicode_DecodeUTF8(message.data(), message.size(), "replace"));
    const py::object type = py::module_::import(home).attr(kind);
    PyErr_SetObject(type.ptr(), text.ptr());
  };
  try {
    if (thrown) std::rethrow_exception(thrown);
  } catch (const QueueFull& error) {
    raise(error.what(), "fuseline.runtime.scheduler", "QueueFull");
  } catch (const Error& error) {
    raise(error.what());
  } catch (const std::bad_alloc&) {
    raise("Out of memory on the host. Free some memory, or compile for smaller inputs.");
  }
}

void define_devices(py::module_& module) {
  py::class_<Device, std::shared_ptr<Device>>(module, "Device")
      .def(py::init(&open_device))
      .def_property_readonly("name", [](const Device& self) { return self.info().name; })
      .def_property_readonly("arch", [](const Device& self) { return self.info().arch; })
      .def_property_readonly("units", [](const Device& self) { return self.info().units; });
  module.def("cpu_arch", &cpu::native_arch);
  module.def("cuda_devices", &cuda::usable_devices, ReleaseGil());
  module.def("metal_build", &metal::build_kind);
  module.def("metal_is_present", &metal::is_present, ReleaseGil());
  module.def("add_library_directories", &cuda::add_library_directories);
  module.def("build_module",
             [](std::string_view target, std::string_view arch, std::string_view source) {
               std::string binary;
               {
                 const py::gil_scoped_release released;
                 binary = build_module(target, arch, source);
               }
               return py::bytes(binary);
             });
}

void define_bundles(py::module_& module) {
  py::class_<Blob>(module, "Blob", py::buffer_protocol()).def_buffer([](const Blob& self) {
    return py::buffer_info(reinterpret_cast<const uint8_t*>(self.data.get()),
                           static_cast<py::ssize_t>(self.size));
  });
  py::class_<Bundle>(module, "Bundle")
      .def(py::init([](std::string header, const py::list& blobs, uint32_t version) {
        Bundle bundle{std::move(header), {}, version};
        for (const py::handle blob : blobs) {
          const bool is_size = py::isinstance<py::int_>(blob);
          bundle.blobs.push_back(is_size ? Blob{nullptr, blob.cast<size_t>()} : borrow(blob));
        }
        return bundle;
      }))
      .def_property_readonly("header", [](const Bundle& self) { return py::bytes(self.header); });
  module.def("best_device", &best_device, ReleaseGil());
  module.def("unpack_bundle", [](const py::bytes& file) { return unpack_bundle(borrow(file)); });
  module.def("read_bundle", &read_bundle, ReleaseGil());
  module.def("read_header", [](const std::string& path) {
    std::string header;
    {
      const py::gil_scoped_release released;
      header = read_header(path);
    }
    return py::bytes(header);
  });
  module.def("crc32c", [](const py::buffer& bytes) {
    const Blob blob = borrow(bytes);
    const py::gil_scoped_release released;
    return crc32c(blob.view());
  });
}

void define_cache(py::module_& module) {
  module.def(
      "find_in_cache",
      [](std::string_view key, bool is_weights) -> std::optional<py::bytes> {
        return find_in_cache(key, is_weights);
      },
      py::arg("key"), py::arg("is_weights") = false);
  module.def("store_in_cache", &store_in_cache, py::arg("key"), py::arg("value"),
             py::arg("is_weights") = false, ReleaseGil());
}

// A blob's index, an address, and whether that is on the device.
using Lent = std::tuple<size_t, uintptr_t, bool>;

// NOLINTBEGIN(performance-no-int-to-ptr): Python gives addresses as integers.
void write_blobs(Program& program, const std::vector<Session*>& sessions,
                 const std::vector<Lent>& lent, uintptr_t stream) {
  std::vector<NewBlob> blobs;
  blobs.reserve(lent.size());
  for (const auto& [index, address, on_device] : lent) {
    blobs.push_back({index, reinterpret_cast<const std::byte*>(address), on_device});
  }
  Session::write_blobs(program, sessions, blobs, reinterpret_cast<Stream>(stream));
}
// NOLINTEND(performance-no-int-to-ptr)

void define_programs(py::module_& module) {
  py::class_<Program, std::shared_ptr<Program>>(module, "Program")
      .def(py::init([](const Bundle& bundle, std::shared_ptr<Device> device) {
        const py::gil_scoped_release released;
        return std::make_shared<Program>(bundle, std::move(device));
      }))
      .def_property_readonly("header", [](const Program& self) { return py::bytes(self.header()); })
      .def_property_readonly("version", &Program::version)
      .def_property_readonly("variant", &Program::variant)
      .def_property_readonly("warning", &Program::warning)
      .def_property_readonly("blob_count", &Program::blob_count)
      .def_property_readonly("arena_bytes",
                             [](const Program& self) { return self.plan().arena_bytes; })
      .def_property_readonly("weight_bytes",
                             [](const Program& self) {
                               int64_t total = 0;
                               for (const auto& weight : self.plan().weights) total += weight.bytes;
                               return total;
                             })
      .def("blob", &Program::blob, ReleaseGil())
      .def("write_blobs", &write_blobs, ReleaseGil());
  py::class_<Session, std::shared_ptr<Session>>(module, "Session")
      .def(py::init([](std::shared_ptr<Program> program) {
        const py::gil_scoped_release released;
        return std::make_shared<Session>(std::move(program));
      }))
      .def("reset", &Session::reset, ReleaseGil())
      .def("seed", &Session::seed, ReleaseGil())
      .def("get_state", &get_state)
      .def("set_state", &set_state)
      .def("synchronize", [](Session& self) { self.synchronize(); }, ReleaseGil());
  py::class_<Runner>(module, "Runner")
      .def(py::init<std::shared_ptr<Session>, std::string_view, py::object>())
      .def("call", &Runner::call)
      .def("call_with", &Runner::call_with)
      .def("run", &Runner::run);
  py::class_<Turns>(module, "Turns")
      .def(py::init())
      .def("__enter__", &Turns::lock, ReleaseGil())
      .def("__exit__", [](Turns& self, const py::args&) { self.unlock(); });
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_local_exception_translator(translate);
  define_devices(module);
  define_bundles(module);
  define_cache(module);
  define_programs(module);
  define_scheduler(module);
}

}  // namespace fuseline::python
