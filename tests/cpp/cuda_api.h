// Holds the declarations in csrc/cuda/api against NVIDIA's headers. Every check is made by the
// compiler. Ours are in fuseline::cuda, and NVIDIA's, of the same names, are global.
#pragma once

#include <cstddef>
#include <cstdio>
#include <string_view>
#include <type_traits>

// NVIDIA's type for one of ours.
template <class T>
struct Translate {
  using type = T;
};
template <class T>
using Theirs = typename Translate<T>::type;

template <class T>
struct Translate<T*> {
  using type = Theirs<T>*;
};
template <class T>
struct Translate<const T> {
  using type = const Theirs<T>;
};
template <class Result, class... Args>
struct Translate<Result(Args...)> {
  using type = Theirs<Result>(Theirs<Args>...);
};

#define CORRESPONDS(name)                  \
  template <>                              \
  struct Translate<fuseline::cuda::name> { \
    using type = ::name;                   \
  };

#define SAME_TYPE(name)                                          \
  CORRESPONDS(name)                                              \
  static_assert(sizeof(fuseline::cuda::name) == sizeof(::name)); \
  static_assert(alignof(fuseline::cuda::name) == alignof(::name));

#define SAME_FIELD(name, field)                                                    \
  static_assert(offsetof(fuseline::cuda::name, field) == offsetof(::name, field)); \
  static_assert(sizeof(fuseline::cuda::name::field) == sizeof(::name::field));

#define SAME_CONSTANT(type, name, value) static_assert((name) == (value));

// cuda.h renames an entry point to its current version with a macro. Ours must be that version.
#define QUOTE(name) #name
#define SAME_FUNCTION(name, ...)                                               \
  static_assert(std::string_view(#name) == QUOTE(name));                       \
  namespace fuseline::cuda {                                                   \
  static_assert(std::is_same_v<Theirs<__VA_ARGS__>, decltype(::name)>, #name); \
  }

inline int skip(const char* headers) {
  std::printf("skipped: %s not found in FUSELINE_NVIDIA_INCLUDE_PATH\n", headers);
  return 77;
}
