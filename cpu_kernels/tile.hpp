// The register tile under GEMM and attention: MR rows by NV vectors of sums, to which each step
// adds the product of a column of A, broadcast, and a row of B.
#pragma once

#include "prelude.hpp"

namespace fl {

using Floats = Vector<float, float_lanes>;
using Integers = Vector<int32_t, float_lanes>;

inline constexpr int cache_line = 64;
inline constexpr int lookahead = 2048;  // bytes of weights on their way to L1

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
constexpr int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

FL_INLINE Floats broadcast(float x) { return x - Floats{}; }
FL_INLINE Floats to_floats(Integers x) { return __builtin_convertvector(x, Floats); }
FL_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

template <class S>
FL_INLINE Floats load_floats(const S* p) {
  return to_vector(load_lanes<float_lanes>(p));
}

// The vector at `offset` in a row of `Size` values, with zeros past its end.
template <int Size, class S>
FL_INLINE Floats load_padded(const S* row, int offset) {
  if (offset + float_lanes <= Size) return load_floats(row + offset);
  Floats x{};
  if (offset < Size) {
    FL_UNROLL for (int l = 0; l < Size % float_lanes; ++l) x[l] = load(row + offset + l);
  }
  return x;
}

FL_INLINE void store_floats(float* p, Floats x) { write_vector<float, float_lanes>(p, x); }

// a * b + c, fused where the machine can.
FL_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
#if defined(__clang__)
#pragma clang fp contract(on)
  return a * b + c;
#elif defined(__aarch64__) && FL_LANES == 4
  return __builtin_aarch64_fmav4sf(a, b, c);
#elif defined(__AVX512F__) && FL_LANES == 16
  return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, 4);
#elif defined(__AVX2__) && FL_LANES == 8
  return __builtin_ia32_vfmaddps256(a, b, c);
#else
  return a * b + c;
#endif
}

// Starts to bring N values into L1.
template <int N, class S>
FL_INLINE void prefetch(const S* p) {
  FL_UNROLL for (int i = 0; i < N; i += cache_line / sizeof(S)) __builtin_prefetch(p + i);
}

// Copies n values as floats.
template <class S>
FL_INLINE void widen(float* to, const S* from, int64_t n) {
  const int64_t whole = n / float_lanes * float_lanes;
  for (int64_t i = 0; i < whole; i += float_lanes) store_floats(to + i, load_floats(from + i));
  for (int64_t i = whole; i < n; ++i) to[i] = load(from + i);
}

// Lanes First, First + 2, First + 4 and so on, of a followed by b.
template <int First, int... Chosen>
FL_INLINE Floats alternate(Floats a, Floats b) {
  if constexpr (sizeof...(Chosen) == float_lanes) {
    return __builtin_shufflevector(a, b, Chosen...);
  } else {
    return alternate<First + 2, Chosen..., First>(a, b);
  }
}

FL_INLINE void transpose(Floats (&x)[float_lanes]) {
  FL_UNROLL for (int round = 0; round < __builtin_ctz(float_lanes); ++round) {
    Floats y[float_lanes];
    FL_UNROLL for (int i = 0; i < float_lanes / 2; ++i) {
      y[i] = alternate<0>(x[2 * i], x[2 * i + 1]);
      y[i + float_lanes / 2] = alternate<1>(x[2 * i], x[2 * i + 1]);
    }
    FL_UNROLL for (int i = 0; i < float_lanes; ++i) x[i] = y[i];
  }
}

// Lane i of the result is the sum of the lanes of x[i].
template <int Count = float_lanes>
FL_INLINE Floats sum_each(const Floats* x) {
  if constexpr (Count == 1) {
    return *x;
  } else {
    const Floats a = sum_each<Count / 2>(x), b = sum_each<Count / 2>(x + Count / 2);
    return alternate<0>(a, b) + alternate<1>(a, b);
  }
}

template <int MR, int NV>
struct Tile {
  Floats sums[MR][NV];

  FL_INLINE Tile() {
    each([](Floats& sum, int, int) { sum = Floats{}; });
  }

  // Calls visit(sum, row, column), unrolled so that the sums stay in registers.
  template <class Visit>
  FL_INLINE void each(Visit visit) {
    FL_UNROLL for (int m = 0; m < MR; ++m) {
      FL_UNROLL for (int v = 0; v < NV; ++v) visit(sums[m][v], m, v * float_lanes);
    }
  }

  // Adds column(m) * row[n] to the sum of each row m and column n.
  template <class Column>
  FL_INLINE void add(Column column, const Floats (&row)[NV]) {
    FL_UNROLL for (int m = 0; m < MR; ++m) {
      const Floats x = broadcast(column(m));
      FL_UNROLL for (int v = 0; v < NV; ++v) sums[m][v] = multiply_add(x, row[v], sums[m][v]);
    }
  }

  // The same for a[m][k] * b[n].
  template <class S>
  FL_INLINE void add(const float* const* a, int64_t k, const S* b) {
    Floats row[NV];
    FL_UNROLL for (int v = 0; v < NV; ++v) row[v] = load_floats(b + v * float_lanes);
    add([&](int m) { return a[m][k]; }, row);
  }
};

}  // namespace fl
