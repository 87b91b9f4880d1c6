// The types of generated code, and how they move between memory and registers.
//
// No system header is included, here or in any kernel: parsing one would take longer than
// compiling a typical module. Sixteen-bit floats are storage only, and load as float.
#pragma once

#define FL_INLINE inline __attribute__((always_inline))
#define FL_UNROLL _Pragma("GCC unroll 16")

using int8_t = __INT8_TYPE__;
using uint8_t = __UINT8_TYPE__;
using int16_t = __INT16_TYPE__;
using uint16_t = __UINT16_TYPE__;
using int32_t = __INT32_TYPE__;
using uint32_t = __UINT32_TYPE__;
using int64_t = __INT64_TYPE__;
using uint64_t = __UINT64_TYPE__;

struct half {
  uint16_t bits;
};

struct bfloat {
  uint16_t bits;
};

namespace fl {

#if defined(__AVX512F__)
#define FL_REGISTER_LANES 16
#elif defined(__AVX2__)
#define FL_REGISTER_LANES 8
#else
#define FL_REGISTER_LANES 4
#endif

// The width that weights were packed for, which the runtime gives. It is not the registers' where
// a program is built again for another processor.
#ifndef FL_LANES
#define FL_LANES FL_REGISTER_LANES
#endif
inline constexpr int float_lanes = FL_LANES;

template <class A, class B>
inline constexpr bool same = __is_same(A, B);

FL_INLINE uint32_t to_bits(float x) { return __builtin_bit_cast(uint32_t, x); }
FL_INLINE float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }

// Rounds to the nearest half, ties to even.
FL_INLINE float round_half(float x) {
  const float size = __builtin_fabsf(x);
  // Adding 2^13 times the leading bit pushes the 13 bits that a half lacks out of the sum.
  const uint32_t leading = to_bits(size) & 0x7f800000;
  const uint32_t smallest = to_bits(0x1p-14f);
  const float shift = from_bits(leading < smallest ? smallest : leading) * 0x1p13f;
  return __builtin_copysignf(size >= 65520.0f ? __builtin_inff() : (size + shift) - shift, x);
}

// Rounds to the nearest bfloat, ties to even.
FL_INLINE float round_bfloat(float x) {
  const uint32_t bits = to_bits(x);
  return from_bits(x != x ? 0x7fc00000 : (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

template <class S>
FL_INLINE S load(const S* p) {
  return *p;
}

FL_INLINE float load(const bfloat* p) { return from_bits(uint32_t{p->bits} << 16); }

FL_INLINE float load(const half* p) {
  const int32_t size = p->bits & 0x7fff;
  const uint32_t normal = (size << 13) + (size >= 0x7c00 ? 224 << 23 : 112 << 23);
  const uint32_t denormal = to_bits(static_cast<float>(size) * 0x1p-24f);
  return from_bits((size < 0x400 ? denormal : normal) | (p->bits & 0x8000u) << 16);
}

// The type that arithmetic on a stored S is done in.
template <class S>
using Value = decltype(load(static_cast<const S*>(nullptr)));

template <class S>
FL_INLINE void store(S* p, Value<S> x) {
  if constexpr (same<S, bfloat>) {
    p->bits = static_cast<uint16_t>(to_bits(round_bfloat(x)) >> 16);
  } else if constexpr (same<S, half>) {
    const float size = __builtin_fabsf(round_half(x));
    const uint32_t normal = (to_bits(size) >> 13) - (112 << 10);
    const uint32_t denormal = to_bits(size + 0.5f) & 0x3ff;
    const uint32_t finite = size < 0x1p-14f ? denormal : normal;
    const uint32_t bits = size < 65536.0f ? finite : (x != x ? 0x7e00 : 0x7c00);
    p->bits = static_cast<uint16_t>(bits | (to_bits(x) >> 16 & 0x8000));
  } else {
    *p = x;
  }
}

template <class T, int N>
struct VectorOf {
  using Type __attribute__((vector_size(N * sizeof(T)))) = T;
  using Unaligned __attribute__((vector_size(N * sizeof(T)), aligned(1))) = T;
};

template <class T, int N>
using Vector = typename VectorOf<T, N>::Type;

// GCC sizes a loop's vectors by its narrowest type, so one bool would quarter the width of all
// the float arithmetic around it. Narrow integers therefore take 32 bits in a lane.
template <class T>
struct LaneOf {
  using Type = decltype(+T{});
};

// N values that a loop over `l` works on at once, and that the compiler keeps in registers.
template <class T, int N>
struct Lanes {
  using Lane = typename LaneOf<T>::Type;
  Lane lanes[N];

  FL_INLINE Lane& operator[](int64_t l) { return lanes[l]; }
  FL_INLINE T operator[](int64_t l) const { return static_cast<T>(lanes[l]); }
};

// The unaligned vector at `p`.
template <class T, int N>
FL_INLINE Vector<T, N> read_vector(const void* p) {
  return *static_cast<const typename VectorOf<T, N>::Unaligned*>(p);
}

template <class T, int N>
FL_INLINE void write_vector(void* p, Vector<T, N> x) {
  *static_cast<typename VectorOf<T, N>::Unaligned*>(p) = x;
}

template <class T, int N>
FL_INLINE auto to_vector(const Lanes<T, N>& x) {
  return read_vector<typename Lanes<T, N>::Lane, N>(x.lanes);
}

template <class T, int N>
FL_INLINE Lanes<T, N> to_lanes(Vector<typename LaneOf<T>::Type, N> x) {
  Lanes<T, N> result;
  write_vector<typename LaneOf<T>::Type, N>(result.lanes, x);
  return result;
}

template <int N, class T>
FL_INLINE Lanes<T, N> splat(T x) {
  using Lane = typename LaneOf<T>::Type;
  return to_lanes<T, N>(Lane{x} - Vector<Lane, N>{});  // unlike a sum, this keeps -0
}

template <class T, int N>
FL_INLINE Lanes<T, N> swap_pairs(const Lanes<T, N>& x) {
  const auto given = to_vector(x);
  auto result = given;
#pragma GCC unroll 16
  for (int l = 0; l < N; ++l) result[l] = given[l ^ 1];
  return to_lanes<T, N>(result);
}

// The conversions below are assembly because GCC and Clang share no builtin for them.
template <int N, class S>
FL_INLINE Lanes<Value<S>, N> load_lanes(const S* p) {
  using Lane = typename LaneOf<Value<S>>::Type;
  if constexpr (same<S, Lane>) {
    return to_lanes<S, N>(read_vector<S, N>(p));
  }
#if defined(__AVX2__)
  else if constexpr (N >= 4 && N <= FL_REGISTER_LANES) {
    const auto& memory = *reinterpret_cast<const char (*)[N * sizeof(S)]>(p);
    Vector<Lane, N> x;
    if constexpr (same<S, half>) {
      asm("vcvtph2ps %1, %0" : "=v"(x) : "m"(memory));
    } else if constexpr (same<S, bfloat>) {
      asm("vpmovzxwd %1, %0\n\tvpslld $16, %0, %0" : "=v"(x) : "m"(memory));
    } else if constexpr (same<S, int16_t>) {
      asm("vpmovsxwd %1, %0" : "=v"(x) : "m"(memory));
    } else if constexpr (same<S, int8_t>) {
      asm("vpmovsxbd %1, %0" : "=v"(x) : "m"(memory));
    } else {
      asm("vpmovzxbd %1, %0" : "=v"(x) : "m"(memory));
    }
    return to_lanes<Value<S>, N>(x);
  }
#elif defined(__aarch64__)
  else if constexpr (same<S, half> && N == 4) {
    Vector<float, N> x;
    asm("fcvtl %0.4s, %1.4h" : "=w"(x) : "w"(read_vector<uint16_t, N>(p)));
    return to_lanes<float, N>(x);
  }
#endif
  else if constexpr (same<S, bfloat>) {
    const auto wide = __builtin_convertvector(read_vector<uint16_t, N>(p), Vector<uint32_t, N>);
    return to_lanes<float, N>(reinterpret_cast<Vector<float, N>>(wide << 16));
  } else if constexpr (!same<S, half>) {
    Vector<Lane, N> x;
    FL_UNROLL for (int l = 0; l < N; ++l) x[l] = p[l];
    return to_lanes<S, N>(x);
  } else {
    Lanes<Value<S>, N> result;
    for (int l = 0; l < N; ++l) result[l] = load(p + l);
    return result;
  }
}

// Zeros where it is not `wanted`. A choice between vectors would go through the stack.
template <int N, class S>
FL_INLINE Lanes<Value<S>, N> load_lanes_if(bool wanted, const S* p) {
  static constexpr S nothing[N] = {};
  return load_lanes<N>(wanted ? p : nothing);
}

template <int N, class S>
FL_INLINE void store_lanes(S* p, const Lanes<Value<S>, N>& x) {
  if constexpr (same<S, typename LaneOf<Value<S>>::Type>) {
    write_vector<S, N>(p, to_vector(x));
  } else if constexpr (same<S, bool>) {
    write_vector<int8_t, N>(p, __builtin_convertvector(-(to_vector(x) != 0), Vector<int8_t, N>));
  } else if constexpr (same<S, bfloat>) {
    Lanes<uint32_t, N> bits;
    for (int l = 0; l < N; ++l) bits[l] = to_bits(round_bfloat(x[l])) >> 16;
    write_vector<uint16_t, N>(p, __builtin_convertvector(to_vector(bits), Vector<uint16_t, N>));
  }
#if defined(__AVX2__)
  else if constexpr (same<S, half> && N >= 4 && N <= FL_REGISTER_LANES) {
    asm("vcvtps2ph $0, %1, %0" : "=m"(*reinterpret_cast<char (*)[2 * N]>(p)) : "v"(to_vector(x)));
  }
#elif defined(__aarch64__)
  else if constexpr (same<S, half> && N == 4) {
    Vector<uint16_t, N> bits;
    asm("fcvtn %0.4h, %1.4s" : "=w"(bits) : "w"(to_vector(x)));
    write_vector<uint16_t, N>(p, bits);
  }
#endif
  else {
    for (int l = 0; l < N; ++l) store(p + l, x[l]);
  }
}

}  // namespace fl
