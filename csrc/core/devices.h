#pragma once

#include "core/device.h"

namespace fuseline {

// `target` is "cpu", "cuda" or "metal". Throws an Error that says what is absent.
std::shared_ptr<Device> open_device(std::string_view target, int ordinal = 0);

// `name` is "cpu", "metal", "cuda" or, say, "cuda:1".
std::shared_ptr<Device> open_device_named(std::string_view name);

// The name of the first device that works here and that the bundle has a variant for. If there is
// none, that of one which does not work, so that opening it says why. With it comes a warning if a
// GPU was passed over, and otherwise "".
std::pair<std::string, std::string> best_device(const Bundle& bundle);

// Compiles one module of a flat program. The device need not be present.
std::string build_module(std::string_view target, std::string_view arch, std::string_view source);

}  // namespace fuseline
