#pragma once

#include <pybind11/pybind11.h>

namespace fuseline::python {

void define_scheduler(pybind11::module_& module);

}  // namespace fuseline::python
