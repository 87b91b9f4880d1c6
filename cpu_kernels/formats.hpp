// The formats of quantised weights, as compiler/ops/weight_formats.py defines them.
#pragma once

#include "tile.hpp"

namespace fl {

enum class Shift { none, offset, zero };

template <int Bits, bool IsFloat, int Group, Shift How, int Zero, bool Factors>
struct Format {
  static constexpr int bits = Bits, group = Group, zero = Zero;
  static constexpr bool is_float = IsFloat, has_factors = Factors;
  static constexpr Shift shift = How;
  static constexpr bool has_offsets = How != Shift::none || Zero != 0;
  static constexpr int per_group = How == Shift::none ? 1 : 2;
  // The columns whose scales lie together, and the elements that those take.
  static constexpr int span = Factors ? 128 : Group;
  static constexpr int per_span = Factors ? 1 + ceil_div(span / Group * per_group, 4) : per_group;
};

// In the high half of each word. A subnormal first gains a leading bit, and then loses it.
FL_INLINE Floats finite_halves(Integers words) {
  const auto normal = reinterpret_cast<Floats>((words >> 3 & 0x0fffe000) + (112 << 23));
  const Floats subnormal = normal + normal - 0x1p-14f;
  const auto size = reinterpret_cast<Integers>(subnormal < normal ? subnormal : normal);
  return reinterpret_cast<Floats>(size | (words & ~0x7fffffff));
}

// Those of a panel: a row of `Width` for each element of a column's.
template <class F, int Width, class S>
struct Scales {
  const S* first;

  FL_INLINE Scales of_panel(int64_t panel, int64_t depth) const {
    return {first + panel * ceil_div(depth, F::span) * F::per_span * Width};
  }

  FL_INLINE void prefetch(uint64_t k) const { fl::prefetch<F::per_span * Width>(at(k)); }

  // Of weight k, in a vector of columns from n.
  FL_INLINE Floats scale(uint64_t k, int n) const { return stored(k, n, 0); }

  FL_INLINE Floats offset(uint64_t k, int n, Floats scale) const {
    if constexpr (F::shift == Shift::offset) return stored(k, n, 1);
    if constexpr (F::shift == Shift::zero) return -stored(k, n, 1) * scale;
    return scale * float{-F::zero};
  }

 private:
  FL_INLINE const S* at(uint64_t k) const { return first + k / F::span * F::per_span * Width; }

  FL_INLINE Floats stored(uint64_t k, int n, int which) const {
    if constexpr (F::has_factors) {
      const auto words = [&](int row) {
        return read_vector<int32_t, float_lanes>(at(k) + row * Width + n);
      };
      const int place = k % F::span / F::group * F::per_group + which;
      const Integers small = words(1 + place / 4) << (24 - place % 4 * 8) >> 24;
      return finite_halves(words(0) << 16 * (1 - which)) * to_floats(small);
    } else {
      return load_floats(at(k) + which * Width + n);
    }
  }
};

}  // namespace fl
