// What every generated kernel may call: loads and stores, mathematics, and reductions over a team
// of threads. Arithmetic is float; half and bfloat exist only in memory. Fast math must be off.
#pragma once

#include <metal_stdlib>

// Even with fast math off, a product would fuse with a sum. x * s - max(x * s) needs one rounding.
#pragma STDC FP_CONTRACT OFF

#define FL_INLINE inline
#define FL_CONSTANT static constant constexpr
#define FL_UNROLL _Pragma("unroll")

namespace fl {

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// N values that a thread works on at once.
template <class T, int N>
struct Lanes {
  T lanes[N];

  thread T& operator[](int l) { return lanes[l]; }
  T operator[](int l) const { return lanes[l]; }
};

// The type that arithmetic on a stored S is done in.
template <class S>
struct ValueOf {
  using Type = S;
};
template <>
struct ValueOf<half> {
  using Type = float;
};
template <>
struct ValueOf<bfloat> {
  using Type = float;
};
template <class S>
using Value = typename ValueOf<S>::Type;

// A template cannot range over address spaces. Joining a thread's neighbouring accesses into wide
// ones is left to the compiler, so that nothing needs more than its element's alignment.
#define FL_ACCESSES(space)                                             \
  template <class S>                                                   \
  inline Value<S> load(space const S* p) {                             \
    return Value<S>(*p);                                               \
  }                                                                    \
  template <class S>                                                   \
  inline void store(space S* p, Value<S> x) {                          \
    *p = S(x);                                                         \
  }                                                                    \
  template <int N, class S>                                            \
  inline Lanes<Value<S>, N> load_lanes(space const S* p) {             \
    Lanes<Value<S>, N> x;                                              \
    FL_UNROLL for (int l = 0; l < N; ++l) x.lanes[l] = Value<S>(p[l]); \
    return x;                                                          \
  }                                                                    \
  template <int N, class S>                                            \
  inline void store_lanes(space S* p, Lanes<Value<S>, N> x) {          \
    FL_UNROLL for (int l = 0; l < N; ++l) p[l] = S(x.lanes[l]);        \
  }

FL_ACCESSES(device)
FL_ACCESSES(threadgroup)

#undef FL_ACCESSES

template <int N, class T>
inline Lanes<T, N> splat(T value) {
  Lanes<T, N> x;
  FL_UNROLL for (int l = 0; l < N; ++l) x[l] = value;
  return x;
}

template <class T, int N>
inline Lanes<T, N> swap_pairs(Lanes<T, N> x) {
  Lanes<T, N> result;
  FL_UNROLL for (int l = 0; l < N; ++l) result[l] = x[l ^ 1];
  return result;
}

inline float round_half(float x) { return float(half(x)); }
inline float round_bfloat(float x) { return float(bfloat(x)); }

template <class T>
inline T infinity() {
  return T(INFINITY);
}

template <class T>
inline T nan() {
  return T(NAN);
}

// Unlike fmax and fmin, these give NaN if either operand is NaN.
template <class T>
inline T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
inline T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

template <class T>
inline T abs(T x) {
  return x < T(0) ? T(-x) : x;
}
inline float abs(float x) { return metal::fabs(x); }

// An integer that sorts as the number does. Zeros are equal, and so are NaNs, which are greatest.
inline int32_t ordinal(float x) {
  const int32_t bits = as_type<int32_t>(x), size = bits & 0x7fffffff;
  return size > 0x7f800000 ? 0x7fffffff : bits < 0 ? -size : size;
}

inline float float_of_bits(int32_t bits) { return as_type<float>(bits); }
inline float half_of_bits(int32_t bits) { return float(as_type<half>(uint16_t(bits))); }

#define FL_UNARY(name) \
  inline float name(float x) { return metal::name(x); }
#define FL_BINARY(name) \
  inline float name(float x, float y) { return metal::name(x, y); }

FL_UNARY(exp)
FL_UNARY(exp2)
FL_UNARY(log)
FL_UNARY(log2)
FL_UNARY(log10)
FL_UNARY(sin)
FL_UNARY(cos)
FL_UNARY(tan)
FL_UNARY(asin)
FL_UNARY(acos)
FL_UNARY(atan)
FL_UNARY(sinh)
FL_UNARY(cosh)
FL_UNARY(tanh)
FL_UNARY(asinh)
FL_UNARY(acosh)
FL_UNARY(atanh)
FL_UNARY(sqrt)
FL_UNARY(rsqrt)
FL_UNARY(floor)
FL_UNARY(ceil)
FL_UNARY(trunc)
FL_UNARY(rint)
FL_BINARY(atan2)
FL_BINARY(copysign)
FL_BINARY(pow)
FL_BINARY(fmod)

#undef FL_UNARY
#undef FL_BINARY

// The language lacks the next four. In the first two, the quotient cancels the error of rounding u.
inline float log1p(float x) {
  const float u = 1.0f + x;
  return u == 1.0f || u == INFINITY ? x : log(u) * (x / (u - 1.0f));
}

inline float expm1(float x) {
  const float u = exp(x);
  return u == 1.0f ? x : abs(x) > 1.0f ? u - 1.0f : (u - 1.0f) * (x / log(u));
}

inline float polynomial(float, float last) { return last; }

template <class... Higher>
inline float polynomial(float x, float lowest, Higher... higher) {
  return metal::fma(polynomial(x, higher...), x, lowest);
}

// Every GELU comes here, so it divides by nothing.
inline float erf(float x) {
  const float a = minimum(abs(x), 4.0f);
  const float inner = polynomial(a * a, 0.12837915f, -0.37612507f, 0.11281961f, -0.026772091f,
                                 0.0050014723f, -0.00060342613f);
  const float outer = polynomial(a, -0.12862708f, -0.6352388f, -0.106091365f, 0.023636142f,
                                 -0.003582685f, 0.00030805287f, -9.753269e-06f);
  const float size = a < 0.875f ? metal::fma(inner, a, a) : 1.0f - exp(metal::fma(outer, a, -a));
  return metal::copysign(size, x);
}

inline float quick_div(float a, float b) { return a / b; }
inline float normal_cdf(float x) { return 0.5f * (1.0f + erf(x * 0.70710678f)); }

// erfc by its continued fraction, for x >= 1.
inline float erfc_of_large(float x) {
  const float square = 2.0f * x * x;
  float tail = square + 97.0f;
  for (int n = 24; n > 0; --n) tail = square + float(4 * n - 3) - float(2 * n * (2 * n - 1)) / tail;
  // exp would magnify the error of rounding x² by x², so the part that was lost is put back.
  const float rounded = x * x, lost = metal::fma(x, x, -rounded);
  return x > 11.0f ? 0.0f : 1.12837917f * x * exp(-rounded) * (1.0f - lost) / tail;
}

inline float erfc(float x) {
  if (abs(x) < 1.0f) return 1.0f - erf(x);
  return x < 0.0f ? 2.0f - erfc_of_large(-x) : erfc_of_large(x);
}

#define FL_COMBINER(Name, expression) \
  struct Name {                       \
    template <class T>                \
    T operator()(T a, T b) const {    \
      return T(expression);           \
    }                                 \
  };

FL_COMBINER(Sum, a + b)
FL_COMBINER(Product, (a * b))
FL_COMBINER(Max, maximum(a, b))
FL_COMBINER(Min, minimum(a, b))

#undef FL_COMBINER

// Combines the lanes as a tree, in the same order on every run.
template <class T, int N, class Combine>
inline T across(Lanes<T, N> x, Combine combine) {
  T tree[2 * N - 1];
  FL_UNROLL for (int i = 0; i < N; ++i) tree[i] = x[i];
  FL_UNROLL for (int i = 0; i < N - 1; ++i) tree[N + i] = combine(tree[2 * i], tree[2 * i + 1]);
  return tree[2 * N - 2];
}

template <class T, int N>
inline float dot(Lanes<T, N> a, Lanes<float, N> b) {
  float sum = 0.0f;
  FL_UNROLL for (int l = 0; l < N; ++l) sum = metal::fma(float(a[l]), b[l], sum);
  return sum;
}

// Shuffles take neither bool nor 64-bit integers.
inline float exchange(float x, int mask) { return metal::simd_shuffle_xor(x, ushort(mask)); }

template <class T>
inline T exchange(T x, int mask) {
  const uint64_t bits = uint64_t(x);
  const uint64_t low = metal::simd_shuffle_xor(uint(bits), ushort(mask));
  const uint64_t high = metal::simd_shuffle_xor(uint(bits >> 32), ushort(mask));
  return T(high << 32 | low);
}

// Gives every thread of an aligned part of a SIMD group the part's total.
template <int Threads, class T, class Combine>
inline T team_reduce(T value, Combine combine) {
  FL_UNROLL for (int step = Threads / 2; step > 0; step /= 2) {
    value = combine(value, exchange(value, step));
  }
  return value;
}

// Waits for the threadgroup, or for the SIMD group, and sees what it wrote to threadgroup memory.
inline void sync_threadgroup() { metal::threadgroup_barrier(metal::mem_flags::mem_threadgroup); }
inline void sync_simdgroup() { metal::simdgroup_barrier(metal::mem_flags::mem_threadgroup); }

// A whole threadgroup, with a word for each of its SIMD groups.
struct Team {
  threadgroup int64_t* words;
  int member;
};

template <int Threads, class T, class Combine>
inline T team_reduce(T value, Combine combine, Team team) {
  threadgroup T* totals = reinterpret_cast<threadgroup T*>(team.words);
  value = team_reduce<32>(value, combine);
  sync_threadgroup();  // An earlier call may be reading.
  if (team.member % 32 == 0) totals[team.member / 32] = value;
  sync_threadgroup();
  Lanes<T, Threads / 32> all;
  FL_UNROLL for (int i = 0; i < Threads / 32; ++i) all[i] = totals[i];
  return across(all, combine);
}

}  // namespace fl
