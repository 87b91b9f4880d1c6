// What every generated kernel may call: loads and stores, mathematics, reductions over a team of
// threads, and the two ends of a dependent launch.
#pragma once

#include "lanes.cuh"

namespace fl {

#define FL_UNARY(name, function)                             \
  FL_INLINE float name(float x) { return ::function##f(x); } \
  FL_INLINE double name(double x) { return ::function(x); }
#define FL_BINARY(name)                                              \
  FL_INLINE float name(float x, float y) { return ::name##f(x, y); } \
  FL_INLINE double name(double x, double y) { return ::name(x, y); }

FL_UNARY(exp, exp)
FL_UNARY(exp2, exp2)
FL_UNARY(expm1, expm1)
FL_UNARY(log, log)
FL_UNARY(log2, log2)
FL_UNARY(log10, log10)
FL_UNARY(log1p, log1p)
FL_UNARY(sin, sin)
FL_UNARY(cos, cos)
FL_UNARY(tan, tan)
FL_UNARY(asin, asin)
FL_UNARY(acos, acos)
FL_UNARY(atan, atan)
FL_UNARY(sinh, sinh)
FL_UNARY(cosh, cosh)
FL_UNARY(tanh, tanh)
FL_UNARY(asinh, asinh)
FL_UNARY(acosh, acosh)
FL_UNARY(atanh, atanh)
FL_UNARY(erf, erf)
FL_UNARY(erfc, erfc)
FL_UNARY(sqrt, sqrt)
FL_UNARY(rsqrt, rsqrt)
FL_UNARY(floor, floor)
FL_UNARY(ceil, ceil)
FL_UNARY(trunc, trunc)
FL_UNARY(rint, rint)
FL_UNARY(abs, fabs)
FL_BINARY(atan2)
FL_BINARY(pow)
FL_BINARY(fmod)
FL_BINARY(copysign)

#undef FL_UNARY
#undef FL_BINARY

// Within 2 ulp, and zero where the result would be subnormal.
FL_INLINE float quick_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2 ulp, and with no branch.
FL_INLINE float quick_div(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FL_INLINE double quick_div(double a, double b) { return a / b; }

// Within 2e-7, in a third of erf's instructions. The polynomial is a minimax fit to the logarithm
// of the tail, and falls for good beyond it.
FL_INLINE float normal_cdf(float x) {
  const float a = fabsf(x);
  float p = fmaf(a, -1.4548465e-6f, 2.2835415e-5f);
  p = fmaf(fmaf(fmaf(p, a, -1.0861153e-4f), a, -3.180413e-4f), a, 7.2853854e-3f);
  p = fmaf(fmaf(fmaf(p, a, -0.052634448f), a, -0.45916957f), a, -1.1511086f);
  const float tail = quick_exp2(fmaf(p, a, -1.0f));
  return x < 0 ? tail : 1 - tail;
}
FL_INLINE double normal_cdf(double x) { return 0.5 * (1 + erf(x * 0.7071067811865476)); }

// Negates as unsigned, so that the lowest integer wraps as it does in PyTorch.
template <class T>
FL_INLINE T abs(T x) {
  return int64_t(x) < 0 ? T(0 - uint64_t(x)) : x;
}

template <class T>
FL_INLINE T infinity() {
  return T(__uint_as_float(0x7f800000));
}

template <class T>
FL_INLINE T nan() {
  return T(__uint_as_float(0x7fc00000));
}

// Unlike fmax and fmin, these give NaN if either operand is NaN.
template <class A, class B>
FL_INLINE auto maximum(A a, B b) {
  return a > b || a != a ? a : b;
}
template <class A, class B>
FL_INLINE auto minimum(A a, B b) {
  return a < b || a != a ? a : b;
}
FL_INLINE float maximum(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
FL_INLINE float minimum(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

FL_INLINE float float_of_bits(int32_t bits) { return __int_as_float(bits); }
FL_INLINE float half_of_bits(int32_t bits) { return widen(half{uint16_t(bits)}); }

// The nearest finite one.
FL_INLINE uint8_t e4m3_of(float x) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
  return pair;
#else
  const float size = fminf(fabsf(x), 448);
  const uint32_t bits = __float_as_uint(size), subnormal = __float_as_uint(size + 0x1p14f);
  const uint32_t normal = (bits + 0x7ffff + (bits >> 20 & 1) >> 20) - (120 << 3);
  return (size < 0x1p-6f ? subnormal : normal) | __float_as_uint(x) >> 24 & 128;
#endif
}

// An integer that sorts as the number does. Zeros are equal, and so are NaNs, which are greatest.
FL_INLINE int32_t ordinal(float x) {
  const int32_t size = __float_as_uint(x) & 0x7fffffff;
  return x != x ? 0x7fffffff : x < 0 ? -size : size;
}
FL_INLINE int64_t ordinal(double x) {
  const int64_t size = __double_as_longlong(x) & 0x7fffffffffffffff;
  return x != x ? 0x7fffffffffffffff : x < 0 ? -size : size;
}

#define FL_COMBINER(Name, expression)        \
  struct Name {                              \
    template <class T>                       \
    FL_INLINE T operator()(T a, T b) const { \
      return T(expression);                  \
    }                                        \
  };

FL_COMBINER(Sum, a + b)
FL_COMBINER(Product, (a * b))
FL_COMBINER(Max, maximum(a, b))
FL_COMBINER(Min, minimum(a, b))

#undef FL_COMBINER

// Combines the lanes as a tree, in the same order on every run.
template <class T, int N, class Combine>
FL_INLINE T across(Lanes<T, N> x, Combine combine) {
#pragma unroll
  for (int step = 1; step < N; step *= 2) {
#pragma unroll
    for (int i = 0; i + step < N; i += 2 * step) x[i] = combine(x[i], x[i + step]);
  }
  return x[0];
}

// Some of a block's warps, with a shared word for each, and a barrier of their own.
struct Team {
  int64_t* scratch;
  int number;  // of those in the block, unless it is the whole block

  FL_INLINE Team(int64_t* scratch = nullptr, int number = -1) : scratch(scratch), number(number) {}

  template <int Threads>
  FL_INLINE void sync() const {
    if (number < 0) return __syncthreads();
    asm volatile("bar.sync %0, %1;" ::"r"(number + 1), "n"(Threads) : "memory");
  }
};

// Gives every thread of a team the team's total. A team is an aligned group of up to 32 lanes, or
// else a `Team`. Every lane of the warp must call.
template <int Threads, class T, class Combine>
FL_INLINE T team_reduce(T value, Combine combine, Team team = {}) {
  constexpr bool power_of_two = (Threads & (Threads - 1)) == 0;
  static_assert(power_of_two || Threads % 32 == 0, "a team is part of a warp, or whole warps");
  if constexpr (Threads <= 32) {
#pragma unroll
    for (int step = Threads / 2; step > 0; step /= 2) {
      value = combine(value, T(__shfl_xor_sync(0xffffffff, +value, step)));
    }
    return value;
  } else {
    constexpr int warps = Threads / 32;
    T* totals = reinterpret_cast<T*>(team.scratch);
    value = team_reduce<32>(value, combine);
    team.sync<Threads>();  // An earlier call may still be reading.
    if (threadIdx.x % 32 == 0) totals[threadIdx.x / 32 % warps] = value;
    team.sync<Threads>();
    if constexpr (power_of_two && warps > 8) {
      return team_reduce<warps>(totals[threadIdx.x % warps], combine);
    } else {
      Lanes<T, warps> all;
#pragma unroll
      for (int i = 0; i < warps; ++i) all[i] = totals[i];
      return across(all, combine);
    }
  }
}

// Lets the next kernel start, up to its own wait_for_producer.
FL_INLINE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Until this returns, earlier kernels may be running: read only constants, and write nothing.
FL_INLINE void wait_for_producer() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Also false if they are so large that their sum overflows.
template <int N>
FL_INLINE bool is_finite(const Lanes<float, N>& x) {
  return abs(across(x, Sum{})) < infinity<float>();
}

}  // namespace fl
