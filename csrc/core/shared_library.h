#pragma once

#include <memory>
#include <string>

namespace fuseline {

// A library opened at run time. It is closed when the last copy of this goes.
class SharedLibrary {
 public:
  // Takes a path, or a name for the system's loader to find. Throws with the loader's reason.
  explicit SharedLibrary(const std::string& path);

  // Null if the library has no such symbol.
  void* find(const char* name) const;

  // Throws if the library has no such symbol. `Pointer` is a pointer to a function.
  template <class Pointer>
  Pointer get(const char* name) const {
    return reinterpret_cast<Pointer>(require(name));
  }

 private:
  void* require(const char* name) const;

  std::string path_;
  std::shared_ptr<void> handle_;
};

}  // namespace fuseline
