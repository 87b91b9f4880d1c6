// The mathematical functions of generated code.
//
// The float functions that models spend time in are straight-line scalar code, which the compiler
// vectorises inside a loop over lanes. Their polynomials are minimax fits, and each function is
// within 2 ulp with or without FMA. The others, and all double functions, call libm.
#pragma once

#include "prelude.hpp"

namespace fl {

template <class T>
constexpr T infinity() {
  return static_cast<T>(__builtin_inf());
}
template <class T>
constexpr T nan() {
  return static_cast<T>(__builtin_nan(""));
}

#define FL_DOUBLE(name) \
  FL_INLINE double name(double x) { return __builtin_##name(x); }
#define FL_UNARY(name) \
  FL_DOUBLE(name)      \
  FL_INLINE float name(float x) { return __builtin_##name##f(x); }
#define FL_BINARY(name)                                                        \
  FL_INLINE double name(double x, double y) { return __builtin_##name(x, y); } \
  FL_INLINE float name(float x, float y) { return __builtin_##name##f(x, y); }

// clang-format off
FL_DOUBLE(exp) FL_DOUBLE(log) FL_DOUBLE(sin) FL_DOUBLE(cos) FL_DOUBLE(tanh) FL_DOUBLE(erf)
FL_DOUBLE(exp2) FL_DOUBLE(expm1) FL_DOUBLE(log2) FL_DOUBLE(log10) FL_DOUBLE(log1p)
FL_UNARY(tan) FL_UNARY(asin) FL_UNARY(acos) FL_UNARY(atan) FL_UNARY(sinh) FL_UNARY(cosh)
FL_UNARY(asinh) FL_UNARY(acosh) FL_UNARY(atanh) FL_UNARY(erfc) FL_UNARY(sqrt)
FL_UNARY(floor) FL_UNARY(ceil) FL_UNARY(trunc) FL_UNARY(rint)
FL_BINARY(atan2) FL_BINARY(fmod) FL_BINARY(copysign)
FL_INLINE double pow(double x, double y) { return __builtin_pow(x, y); }
// clang-format on

#undef FL_DOUBLE
#undef FL_UNARY
#undef FL_BINARY

FL_INLINE double rsqrt(double x) { return 1 / sqrt(x); }
FL_INLINE float rsqrt(float x) { return 1 / sqrt(x); }
FL_INLINE double abs(double x) { return __builtin_fabs(x); }
FL_INLINE float abs(float x) { return __builtin_fabsf(x); }
template <class T>
FL_INLINE T abs(T x) {
  return x < T{} ? static_cast<T>(-x) : x;
}

// NaN if either is. Against a constant, as in a clamp, one comparison is enough.
template <class T>
FL_INLINE T maximum(T a, T b) {
  if (__builtin_constant_p(b) && b == b) return a <= b ? b : a;
  return ((a > b) | (a != a)) ? a : b;
}
template <class T>
FL_INLINE T minimum(T a, T b) {
  if (__builtin_constant_p(b) && b == b) return a >= b ? b : a;
  return ((a < b) | (a != a)) ? a : b;
}

// An integer that sorts as the number does. Zeros are equal, and so are NaNs, which are greatest.
template <class Integer, class T>
FL_INLINE Integer ordinal_as(T x) {
  constexpr Integer greatest = ~(Integer{1} << (8 * sizeof(T) - 1));
  const Integer size = __builtin_bit_cast(Integer, x) & greatest;
  const Integer sign = __builtin_bit_cast(Integer, x) >> (8 * sizeof(T) - 1);
  return x != x ? greatest : (size ^ sign) - sign;
}
FL_INLINE int32_t ordinal(float x) { return ordinal_as<int32_t>(x); }
FL_INLINE int64_t ordinal(double x) { return ordinal_as<int64_t>(x); }

FL_INLINE float float_of_bits(int32_t bits) { return __builtin_bit_cast(float, bits); }
FL_INLINE float half_of_bits(int32_t bits) {
  const half x{static_cast<uint16_t>(bits)};
  return load(&x);
}

// a * b + c, fused where the machine can.
template <class T>
FL_INLINE T multiply_add(T a, T b, T c) {
#if defined(__FMA__) || defined(__aarch64__)
  if constexpr (same<T, float>) return __builtin_fmaf(a, b, c);
  if constexpr (same<T, double>) return __builtin_fma(a, b, c);
#endif
  return a * b + c;
}

namespace detail {

inline constexpr double ln2 = 0x1.62e42fefa39efp-1;
inline constexpr float ln2_high = 0x1.62e4p-1f;  // short, so that its multiples are exact
inline constexpr float ln2_low = 0x1.7f7d1cp-20f;

// c0 + x * (c1 + x * (c2 + ...))
template <class T, class... Rest>
FL_INLINE T polynomial(T x, T first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return multiply_add(polynomial(x, rest...), x, first);
  }
}

FL_INLINE float power_of_two(int32_t n) { return from_bits(static_cast<uint32_t>(n + 127) << 23); }

// exp(r) for |r| <= ln(2) / 2.
FL_INLINE float exp_near_zero(float r) {
  return polynomial(r, 1.0f, 1.0f, 0.49999994f, 0.16666521f, 0.041668266f, 0.008368676f,
                    0.0013820743f);
}

// Splits x into n ln(2) and the result, which is near zero.
FL_INLINE float exp_split(float x, int32_t& n) {
  constexpr float shift = 0x1.8p23f;  // rounds to an integer, and leaves it in the low bits
  const float shifted = multiply_add(x, 0x1.715476p0f, shift);
  const float whole = shifted - shift;
  n = static_cast<int32_t>(to_bits(shifted) - to_bits(shift));
  return multiply_add(whole, -ln2_low, multiply_add(whole, -ln2_high, x));
}

// exp(x) where that is a normal number.
FL_INLINE float exp_normal(float x) {
  int32_t n = 0;
  const float fraction = exp_near_zero(exp_split(x, n));
  return fraction * power_of_two(n);
}

// x * 2^n for |n| < 250, in two steps so that it may overflow or become denormal.
FL_INLINE float scale(float x, int32_t n) {
  return x * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

// Splits a positive finite x into 2^n times a result between sqrt(1/2) and sqrt(2).
FL_INLINE float log_split(float x, int32_t& n) {
  const bool denormal = x < 0x1p-126f;
  const uint32_t bits = to_bits(x * (denormal ? 0x1p23f : 1.0f));
  const int32_t exponent = static_cast<int32_t>(bits - to_bits(0.70710678f)) >> 23;
  n = exponent - (denormal ? 23 : 0);
  return from_bits(bits - (exponent << 23));
}

// The logarithm of x, given what it is if x is positive and finite.
FL_INLINE float log_edges(float x, float ordinary) {
  const float nonpositive = x == 0 ? -infinity<float>() : nan<float>();
  const float positive = x < infinity<float>() ? ordinary : x;
  return x > 0 ? positive : nonpositive;
}

FL_INLINE double log2_as_double(float x) {
  int32_t n = 0;
  const double m = log_split(x, n);
  const double s = (m - 1) / (m + 1);
  const double series = polynomial(s * s, 2.000000000008482, 0.6666666523393165, 0.4000038703335825,
                                   0.28534919407014303, 0.23618651603170485);
  return multiply_add(s * series, 1 / ln2, static_cast<double>(n)) + log_edges(x, 0);
}

FL_INLINE float exp2_of_double(double x) {
  const double bounded = minimum(maximum(x, -160.0), 160.0);
  const double whole = rint(bounded);
  const float fraction = exp_near_zero(static_cast<float>((bounded - whole) * ln2));
  return scale(fraction, static_cast<int32_t>(whole == whole ? whole : 0));
}

// x / 2pi less the nearest integer. 1 / 2pi comes in pieces of 28 bits, whose products with a
// float are exact in double, so whole turns drop out with no error however large x is.
FL_INLINE double turns(double x) {
  const auto add = [x](double sum, double piece) __attribute__((always_inline)) {
    const double total = multiply_add(x, piece, sum);
    return total - rint(total);
  };
  double sum = add(add(0, 0x1.45f306cp-3), 0x1.c9c882ap-31);
  sum = add(add(add(sum, 0x1.4fe13a8p-61), 0x1.f47d4dp-88), 0x1.bb81b6cp-115);
  return multiply_add(x, 0x1.4acc9e21c821p-145, sum);
}

// sin(2pi t) for |t| <= 1/4.
FL_INLINE float sin_turns(double t) {
  return static_cast<float>(t * polynomial(t * t, 6.283185273790708, -41.34167747835678,
                                           81.60223124012344, -76.57499211806332,
                                           39.71091764717696));
}

}  // namespace detail

FL_INLINE float exp(float x) {
  // Masked scores come here in bulk, and an underflow costs x86 over a hundred cycles.
  const bool vanishes = x < -104.0f;
  int32_t n = 0;
  const float r = detail::exp_split(vanishes ? 0.0f : (x > 89.0f ? 89.0f : x), n);
  return vanishes ? 0.0f : detail::scale(detail::exp_near_zero(r), n);
}

FL_INLINE float exp2(float x) { return detail::exp2_of_double(x); }

FL_INLINE float expm1(float x) {
  int32_t n = 0;
  const float r = detail::exp_split(minimum(maximum(x, -20.0f), 89.0f), n);
  const float rest =
      detail::polynomial(r, 0.49999997f, 0.16666543f, 0.0416672f, 0.008366538f, 0.0013882515f);
  const float half = detail::power_of_two(n - 1);  // 2^n itself may overflow
  const float y = 2 * multiply_add(half, multiply_add(r * r, rest, r), half - 0.5f);
  return abs(x) < 0x1p-30f ? x : y;
}

FL_INLINE float log(float x) {
  int32_t n = 0;
  const float r = detail::log_split(x, n) - 1;
  const auto whole = static_cast<float>(n);
  const float rest =
      detail::polynomial(r, -0.49999988f, 0.33333325f, -0.250016f, 0.20001999f, -0.16608757f,
                         0.14181265f, -0.13244839f, 0.12908173f, -0.076219074f);
  const float small = r + multiply_add(r * r, rest, whole * detail::ln2_low);
  return detail::log_edges(x, multiply_add(whole, detail::ln2_high, small));
}

FL_INLINE float log2(float x) { return static_cast<float>(detail::log2_as_double(x)); }
FL_INLINE float log10(float x) {
  return static_cast<float>(detail::log2_as_double(x) * 0x1.34413509f79ffp-2);
}

// The second term makes up for what the sum has lost.
FL_INLINE float log1p(float x) {
  const float sum = 1 + x;
  return x == 0 ? x : detail::log_edges(sum, log(sum) + (x - (sum - 1)) / sum);
}

FL_INLINE float tanh(float x) {
  const float a = abs(x) > 10.0f ? 10.0f : abs(x);
  const float rest = detail::polynomial(a * a, -0.33333284f, 0.13331486f, -0.053743172f,
                                        0.020649709f, -0.005716203f);
  const float near = multiply_add(a * a * rest, a, a);
  const float far = 1 - 2 / (detail::exp_normal(a + a) + 1);
  return copysign(a < 0.625f ? near : far, x);
}

FL_INLINE float erf(float x) {
  const float a = abs(x) > 4.0f ? 4.0f : abs(x);
  const float near = detail::polynomial(a * a, 0.12837915f, -0.37612507f, 0.11281961f,
                                        -0.026772091f, 0.0050014723f, -0.00060342613f);
  const float far = detail::polynomial(a, -0.12862708f, -0.6352388f, -0.106091365f, 0.023636142f,
                                       -0.003582685f, 0.00030805287f, -9.753269e-06f);
  const float complement = detail::exp_normal(multiply_add(far, a, -a));
  return copysign(a < 0.875f ? multiply_add(near, a, a) : 1 - complement, x);
}

template <class A, class B>
FL_INLINE auto quick_div(A a, B b) {
  return a / b;
}

template <class T>
FL_INLINE T normal_cdf(T x) {
  return T(0.5) * (1 + erf(x * T(0.7071067811865476)));
}

FL_INLINE float sin(float x) {
  const double t = detail::turns(x);
  const float y = detail::sin_turns(abs(t) > 0.25 ? copysign(0.5, t) - t : t);
  return x == 0 ? x : y;
}

FL_INLINE float cos(float x) { return detail::sin_turns(0.25 - abs(detail::turns(x))); }

// exp(y log|x|), the product in double because exp magnifies its error.
FL_INLINE float pow(float x, float y) {
  const float size = detail::exp2_of_double(y * detail::log2_as_double(abs(x)));
  const bool integer = rint(y) == y;
  const bool odd = integer & (rint(y * 0.5f) != y * 0.5f);
  const bool complex = !integer & (x < 0) & (x > -infinity<float>());
  const bool one = (y == 0) | (x == 1) | ((x == -1) & (abs(y) == infinity<float>()));
  return one ? 1.0f : (complex ? nan<float>() : copysign(size, odd ? x : 1.0f));
}

struct Sum {
  template <class T>
  FL_INLINE T operator()(T a, T b) const {
    return static_cast<T>(a + b);
  }
};

struct Product {
  template <class T>
  FL_INLINE T operator()(T a, T b) const {
    return static_cast<T>(a * b);
  }
};

struct Max {
  template <class T>
  FL_INLINE T operator()(T a, T b) const {
    return maximum(a, b);
  }
};

struct Min {
  template <class T>
  FL_INLINE T operator()(T a, T b) const {
    return minimum(a, b);
  }
};

// Reduces the lanes to one value, by folding the upper half onto the lower.
template <class T, int N, class Combine>
FL_INLINE T across(const Lanes<T, N>& x, Combine combine) {
  if constexpr (N == 1) {
    return x[0];
  } else {
    Lanes<T, N / 2> folded;
    for (int l = 0; l < N / 2; ++l) folded[l] = combine(x[l], x[l + N / 2]);
    return across(folded, combine);
  }
}

}  // namespace fl
