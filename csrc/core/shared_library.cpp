#include "core/shared_library.h"

#include <dlfcn.h>

#include "core/error.h"

namespace fuseline {

SharedLibrary::SharedLibrary(const std::string& path) : path_(path) {
  void* handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!handle) fail(dlerror());
  handle_.reset(handle, dlclose);
}

void* SharedLibrary::find(const char* name) const { return dlsym(handle_.get(), name); }

void* SharedLibrary::require(const char* name) const {
  void* symbol = find(name);
  if (!symbol) fail(path_, " has no symbol '", name, "'.");
  return symbol;
}

}  // namespace fuseline
