#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace fuseline {

// Every error that the runtime raises on purpose. Python sees it as FuselineError.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// The kinds of error that some caller tells apart.
struct BadInput : Error {
  using Error::Error;
};
struct BadFile : Error {
  using Error::Error;
};
struct OutOfMemory : Error {
  using Error::Error;
};
// The host asked the call to stop.
struct Interrupted : Error {
  using Error::Error;
};
struct QueueFull : Error {
  using Error::Error;
};
// The system or the driver does not load a module's binary.
struct BadBinary : Error {
  using Error::Error;
};

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Throws an Error whose message is the parts, one after another.
template <class Kind = Error, class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Kind(concat(parts...));
}

}  // namespace fuseline
