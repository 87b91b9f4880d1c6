// What the tests of the CPU kernels share.
#pragma once

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "../../cpu_kernels/prelude.hpp"

// Ends the test, with a message as printf takes it, unless the condition holds.
#define REQUIRE(condition, ...)                                 \
  do {                                                          \
    if (condition) break;                                       \
    std::printf("%s:%d: %s: ", __FILE__, __LINE__, #condition); \
    std::printf(__VA_ARGS__);                                   \
    std::puts("");                                              \
    std::exit(1);                                               \
  } while (false)

template <class T>
std::vector<T> random_values(int64_t count) {
  static std::mt19937 engine;
  std::uniform_real_distribution<float> uniform(-1, 1);
  std::vector<T> values(count);
  for (T& value : values) fl::store(&value, uniform(engine));
  return values;
}

// Scratch memory full of NaN, so that a kernel which trusts its contents fails.
inline std::vector<float> dirty_scratch(int64_t bytes) {
  return std::vector<float>(bytes / sizeof(float), NAN);
}
