#pragma once

#include <stdexcept>

namespace fuseline {

// Every error that the runtime raises on purpose. Python sees it as FuselineError.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace fuseline
