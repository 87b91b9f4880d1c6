// Forwards to the real NVRTC, at REAL_NVRTC, but gives PTX for the cubin. For sm_90 it stops before
// ptxas, to save time. For other cards, ptxas says which instructions they lack.
#include "cuda/api/nvrtc.h"

#include <dlfcn.h>

#include "libraries/entry.h"

namespace emulator {

FUSELINE_NVRTC_FUNCTIONS(DECLARE_ENTRY)

namespace {

// The version is in the key of the kernel cache, so one that no NVRTC has keeps PTX apart.
constexpr int kVersionShift = 1000;

template <class Signature>
Signature* real(Signature&, const char* name) {
  // NVRTC asks for its builtins by name alone.
  static void* const library = (dlopen(REAL_BUILTINS, RTLD_LAZY), dlopen(REAL_NVRTC, RTLD_LAZY));
  if (!library) fail("cannot open ", REAL_NVRTC);
  return reinterpret_cast<Signature*>(dlsym(library, name));
}

#define REAL(name) real(name, #name)

}  // namespace

extern "C" {

nvrtcResult nvrtcVersion(int* major, int* minor) {
  const nvrtcResult status = REAL(nvrtcVersion)(major, minor);
  *minor += kVersionShift;
  return status;
}

const char* nvrtcGetErrorString(nvrtcResult status) { return REAL(nvrtcGetErrorString)(status); }

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* name,
                               int count, const char* const* headers, const char* const* names) {
  return REAL(nvrtcCreateProgram)(program, source, name, count, headers, names);
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  return REAL(nvrtcDestroyProgram)(program);
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* given) {
  std::vector<std::string> options(given, given + count);
  std::vector<const char*> pointers{"--no-cache"};  // Its own cache is in the driver.
  for (std::string& option : options) {
    if (const size_t at = option.find("=sm_90"); at != option.npos)
      option.replace(at, 3, "=compute");
    pointers.push_back(option.c_str());
  }
  return REAL(nvrtcCompileProgram)(program, pointers.size(), pointers.data());
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, size_t* size) {
  return REAL(nvrtcGetProgramLogSize)(program, size);
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  return REAL(nvrtcGetProgramLog)(program, log);
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, size_t* size) {
  return real(nvrtcGetCUBINSize, "nvrtcGetPTXSize")(program, size);
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* image) {
  return real(nvrtcGetCUBIN, "nvrtcGetPTX")(program, image);
}

}  // extern "C"
}  // namespace emulator
