// NVIDIA's libraries are opened at run time, so that one build serves machines with and without
// them. The headers beside this one declare what is used of each, under NVIDIA's own names, as
// lists that tests/cpp/cuda_api.cpp holds against NVIDIA's headers.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>
#include <vector>

struct CUstream_st;

namespace fuseline::cuda {

using CUstream = CUstream_st*;

// A shared library. It is never closed: queued work and other users may outlive us.
class Library {
 public:
  // Among several files: whichever the process has already, or the first that is installed.
  enum class Prefer : uint8_t { Loaded, First };

  // Opens one of `files`: a copy that the process has already, else one in the added directories,
  // else the system's. Throws with `remedy` if there is none.
  Library(const std::vector<std::string>& files, const std::string& remedy,
          Prefer prefer = Prefer::Loaded);

  void* symbol(const char* name) const;

  // Loads a file, if it is there, from the directory that `own_symbol` came from. A later request
  // for that name then gets this copy, whatever the search path holds.
  void load_sibling(const char* own_symbol, const std::string& file) const;

 private:
  void* handle_ = nullptr;
  std::string name_;
};

// The version of CUDA that the driver supports, such as 12030 for 12.3, or 0 if there is none.
int driver_version();

// A library's files for CUDA 13 and 12: the newest first, unless the driver is too old for it.
std::vector<std::string> versions_of(const std::string& library);

template <class Signature>
struct Function;

// An entry point. A call that returns a status other than success throws, through the
// `throw_status` of that status type. `unchecked` leaves the status to the caller.
template <class Result, class... Args>
struct Function<Result(Args...)> {
  Function(const Library& library, const char* name)
      : name(name), unchecked(reinterpret_cast<Result (*)(Args...)>(library.symbol(name))) {}

  auto operator()(Args... args) const {
    if constexpr (std::is_enum_v<Result>) {
      if (const Result status = unchecked(args...); status != Result{}) {
        throw_status(status, name);
      }
    } else {
      return unchecked(args...);
    }
  }

  const char* name;
  Result (*unchecked)(Args...);
};

inline constexpr const char* install_libraries =
    "Install NVIDIA's libraries with Fuseline's cuda extra: pip install \".[cuda]\"";

}  // namespace fuseline::cuda

#define FUSELINE_DECLARE_ENUM(name) enum class name : unsigned {};
#define FUSELINE_DECLARE_CONSTANT(type, name, value) inline constexpr type name{value};
#define FUSELINE_DECLARE_FUNCTION(name, ...) Function<__VA_ARGS__> name{library, #name};
