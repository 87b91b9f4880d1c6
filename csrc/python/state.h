// A session's state as Python's arrays, in the order of the plan's states.
#pragma once

#include "core/session.h"
#include "python/frameworks.h"

namespace fuseline::python {

py::list get_state(Session& session);

// Takes NumPy arrays, and torch tensors on the host.
void set_state(Session& session, const py::tuple& values);

}  // namespace fuseline::python
