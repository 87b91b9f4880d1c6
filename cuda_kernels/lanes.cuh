// Storage types, and moving them between memory and registers up to 16 bytes at a time.
// No kernel includes a CUDA header: NVRTC then needs no include path, and compiles faster.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long long;
using uint64_t = unsigned long long;

// For storage only: arithmetic is in float.
struct half {
  uint16_t bits;
};
struct bfloat {
  uint16_t bits;
};

#define FL_INLINE __device__ __forceinline__

namespace fl {

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;

template <class T, int N>
struct Lanes {
  T lane[N];
  FL_INLINE T& operator[](int i) { return lane[i]; }
  FL_INLINE const T& operator[](int i) const { return lane[i]; }
};

template <int N, class T>
FL_INLINE Lanes<T, N> splat(T x) {
  Lanes<T, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = x;
  return result;
}

template <class T, int N>
FL_INLINE Lanes<T, N> swap_pairs(const Lanes<T, N>& x) {
  Lanes<T, N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = x[i ^ 1];
  return result;
}

template <class S>
FL_INLINE S widen(S x) {
  return x;
}
FL_INLINE float widen(bfloat x) { return __uint_as_float(uint32_t(x.bits) << 16); }
FL_INLINE float widen(half x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

// The type that an element stored as S has in registers.
template <class S>
using Value = decltype(widen(S{}));

template <class S>
FL_INLINE S narrow(Value<S> x) {
  S result;
  if constexpr (same<S, half>) {
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  } else if constexpr (same<S, bfloat>) {
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  } else {
    result = x;
  }
  return result;
}

template <class S>
FL_INLINE void widen_pair(uint32_t pair, float& low, float& high) {
  if constexpr (same<S, half>) {
    asm("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
        : "=f"(low), "=f"(high)
        : "r"(pair));
  } else {
    low = __uint_as_float(pair << 16);
    high = __uint_as_float(pair & 0xffff0000);
  }
}

// Narrows two floats into one word with one instruction.
template <class S>
FL_INLINE uint32_t narrow_pair(float low, float high) {
  uint32_t result;
  if constexpr (same<S, half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  }
  return result;
}

FL_INLINE float round_half(float x) { return widen(narrow<half>(x)); }
FL_INLINE float round_bfloat(float x) { return widen(narrow<bfloat>(x)); }

template <class S>
FL_INLINE Value<S> load(const S* p) {
  return widen(*p);
}

template <class S>
FL_INLINE void store(S* p, Value<S> value) {
  *p = narrow<S>(value);
}

// The widest type that moves `Bytes` aligned bytes. A struct of narrow members would be split.
template <int Bytes>
FL_INLINE auto access_type() {
  if constexpr (Bytes == 1) return uint8_t{};
  if constexpr (Bytes == 2) return uint16_t{};
  if constexpr (Bytes == 4) return uint32_t{};
  if constexpr (Bytes == 8) return uint2{};
  if constexpr (Bytes == 16) return uint4{};
  if constexpr (Bytes > 16) return Lanes<uint4, Bytes / 16>{};
}

// `p` is aligned to the smaller of 16 bytes and the whole access, here and in store_lanes.
template <int N, class S>
FL_INLINE Lanes<Value<S>, N> load_lanes(const S* p) {
  using Access = decltype(access_type<N * sizeof(S)>());
  const Access bits = *reinterpret_cast<const Access*>(p);
  Lanes<Value<S>, N> result;
  if constexpr (N > 1 && !same<S, Value<S>>) {
    uint32_t pairs[N / 2];
    memcpy(pairs, &bits, sizeof bits);
#pragma unroll
    for (int i = 0; i < N / 2; ++i) widen_pair<S>(pairs[i], result[2 * i], result[2 * i + 1]);
  } else {
    S stored[N];
    memcpy(stored, &bits, sizeof bits);
#pragma unroll
    for (int i = 0; i < N; ++i) result[i] = widen(stored[i]);
  }
  return result;
}

// Lanes as memory has them. They take fewer registers, and nothing waits for their load until one
// is used.
template <class S, int N>
struct Stored {
  decltype(access_type<N * sizeof(S)>()) bits;

  FL_INLINE Value<S> operator[](int i) const {
    return load_lanes<N>(reinterpret_cast<const S*>(&bits))[i];
  }
};

template <int N, class S>
FL_INLINE Stored<S, N> load_stored(const S* p) {
  return *reinterpret_cast<const Stored<S, N>*>(p);
}

// Zeros where it is not `wanted`. Only the load is conditional, so that it needs no branch.
template <int N, class S>
FL_INLINE Lanes<Value<S>, N> load_lanes_if(bool wanted, const S* p) {
  using Access = decltype(access_type<N * sizeof(S)>());
  Access bits{};
  if (wanted) bits = *reinterpret_cast<const Access*>(p);
  return load_lanes<N>(reinterpret_cast<const S*>(&bits));
}

template <int N, class S>
FL_INLINE void store_lanes(S* p, const Lanes<Value<S>, N>& values) {
  using Access = decltype(access_type<N * sizeof(S)>());
  Access bits;
  if constexpr (N > 1 && !same<S, Value<S>>) {
    uint32_t pairs[N / 2];
#pragma unroll
    for (int i = 0; i < N / 2; ++i) pairs[i] = narrow_pair<S>(values[2 * i], values[2 * i + 1]);
    memcpy(&bits, pairs, sizeof bits);
  } else {
    S stored[N];
#pragma unroll
    for (int i = 0; i < N; ++i) stored[i] = narrow<S>(values[i]);
    memcpy(&bits, stored, sizeof bits);
  }
  *reinterpret_cast<Access*>(p) = bits;
}

template <int N, class S>
FL_INLINE void store_evens(S* p, const Lanes<Value<S>, N>& values) {
  Lanes<Value<S>, N / 2> evens;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) evens[i] = values[2 * i];
  store_lanes<N / 2>(p, evens);
}

}  // namespace fl
