// Finds and opens NVIDIA's libraries, and words their failures.

#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <filesystem>

#include "core/error.h"
#include "core/fork.h"
#include "cuda/api/cublas.h"
#include "cuda/api/cudnn.h"
#include "cuda/api/driver.h"
#include "cuda/api/nvrtc.h"
#include "cuda/cuda.h"

namespace fuseline::cuda {
namespace {

std::vector<std::string> added_directories;

// What to ask the loader for, best first. A bare name searches the system's directories.
std::vector<std::string> candidates(const std::string& file) {
  const auto lock = lock_process();
  std::vector<std::string> paths;
  for (const std::filesystem::path directory : added_directories) {
    if (std::error_code error; exists(directory / file, error)) paths.push_back(directory / file);
  }
  paths.push_back(file);
  return paths;
}

// Opened at first use, and never destroyed, because sessions may be freed during exit.
template <class Api>
const Api& opened() {
  static const Api* const api = new Api;
  return *api;
}

std::atomic<Driver*> open_driver;

// The driver's locks may belong to threads that a forked child lacks, so a child never enters it,
// not even to free something.
void cut_off_driver() {
  Driver* api = open_driver;
  if (!api) return;
#define FUSELINE_CUT_OFF(name, ...) \
  api->name.unchecked = [](auto...) { return CUDA_ERROR_NOT_INITIALIZED; };
  FUSELINE_DRIVER_FUNCTIONS(FUSELINE_CUT_OFF)
#undef FUSELINE_CUT_OFF
}

[[maybe_unused]] const int cuts_off_driver = pthread_atfork(nullptr, nullptr, cut_off_driver);

}  // namespace

Driver::Driver() { open_driver = this; }

void add_library_directories(std::vector<std::string> directories) {
  const auto lock = lock_process();
  std::ranges::move(directories, std::back_inserter(added_directories));
}

// It needs none of the functions that an old driver lacks, and does not start the driver.
int driver_version() try {
  const Library library({"libcuda.so.1"}, "");
  int version = 0;
  decltype(Driver::cuDriverGetVersion)(library, "cuDriverGetVersion").unchecked(&version);
  return version;
} catch (const Error&) {
  return 0;
}

std::vector<std::string> versions_of(const std::string& library) {
  std::vector files{library + ".so.13", library + ".so.12"};
  if (driver_version() / 1000 == 12) std::ranges::reverse(files);
  return files;
}

Library::Library(const std::vector<std::string>& files, const std::string& remedy, Prefer prefer)
    : name_(files.front()) {
  const auto opens = [&](const std::string& path, int mode) {
    handle_ = dlopen(path.c_str(), RTLD_LAZY | mode);
    return handle_ != nullptr;
  };
  const auto is_loaded = [&](const std::string& file) { return opens(file, RTLD_NOLOAD); };
  if (prefer == Prefer::Loaded && std::ranges::any_of(files, is_loaded)) return;
  std::string reason;
  for (const std::string& file : files) {
    if (is_loaded(file)) return;
    for (const std::string& path : candidates(file)) {
      if (opens(path, RTLD_LOCAL)) return;
      if (reason.empty()) reason = dlerror();
    }
  }
  fail("cannot open ", name_, " (", reason, ").\n", remedy);
}

void* Library::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) {
    fail("the installed ", name_, " has no ", name,
         ".\nUpgrade it: Fuseline needs CUDA 12.3 or later, and cuDNN 9.");
  }
  return address;
}

void Library::load_sibling(const char* own_symbol, const std::string& file) const {
  if (Dl_info found{}; dladdr(symbol(own_symbol), &found) != 0) {
    dlopen(std::filesystem::path(found.dli_fname).replace_filename(file).c_str(), RTLD_LAZY);
  }
}

Nvrtc::Nvrtc() {
  int major = 0;
  int minor = 0;
  nvrtcVersion(&major, &minor);
  version = concat(major, ".", minor);
  // NVRTC asks for this by name alone, and a wheel's directory is on no search path.
  library.load_sibling(nvrtcVersion.name, "libnvrtc-builtins.so." + version);
}

Cudnn::Cudnn() {
  // cuDNN opens these by name when an engine needs them.
  nvrtc();
  cublas();
  // Its parts must be of one version, whatever other copy is on the search path.
  for (const char* part :
       {"graph", "heuristic", "engines_precompiled", "engines_runtime_compiled"}) {
    library.load_sibling(cudnnCreate.name, concat("libcudnn_", part, ".so.9"));
  }
}

const Driver& driver() { return opened<Driver>(); }
const Nvrtc& nvrtc() { return opened<Nvrtc>(); }
const Cublas& cublas() { return opened<Cublas>(); }
const Cudnn& cudnn() { return opened<Cudnn>(); }

void throw_status(CUresult status, const char* call) {
  const char* name = nullptr;
  const char* text = nullptr;
  driver().cuGetErrorName.unchecked(status, &name);
  driver().cuGetErrorString.unchecked(status, &text);
  if (!name && status == CUDA_ERROR_NOT_INITIALIZED) {
    fail("CUDA was started before the process forked, so it cannot be used here.\n",
         "Start workers with spawn, or fork before the first use of the GPU.");
  }
  if (!name || !text) fail(call, " failed with status ", static_cast<unsigned>(status));
  fail(call, " failed with ", name, ": ", text);
}

void throw_status(nvrtcResult status, const char* call) {
  fail(call, " failed with ", nvrtc().nvrtcGetErrorString(status));
}

void throw_status(cublasStatus_t status, const char* call) {
  fail(call, " failed with ", cublas().cublasLtGetStatusName(status), ": ",
       cublas().cublasLtGetStatusString(status));
}

void throw_status(cudnnStatus_t status, const char* call) {
  std::array<char, 1024> text{};
  cudnn().cudnnGetLastErrorString(text.data(), text.size() - 1);
  fail(call, " failed with ", cudnn().cudnnGetErrorString(status), ": ", text.data());
}

}  // namespace fuseline::cuda
