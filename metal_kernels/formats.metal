// The formats of quantised weights, as compiler/ops/weight_formats.py defines them.
#pragma once

#include "prelude.metal"

namespace fl {

enum class Shift { none, offset, zero };

struct Affine {
  float scale, offset;
};

template <int Bits, bool IsFloat, int Group, Shift How, int Zero, bool Factors>
struct Format {
  FL_CONSTANT bool has_nibbles = Bits == 4 && !IsFloat;
  FL_CONSTANT bool has_offsets = How != Shift::none || Zero != 0;
  FL_CONSTANT int per_group = How == Shift::none ? 1 : 2;
  // The columns whose scales lie together, and the elements that those take.
  FL_CONSTANT int span = Factors ? 128 : Group;
  FL_CONSTANT int per_span = Factors ? 1 + ceil_div(span / Group * per_group, 4) : per_group;

  // Where in its row each part begins to have what weight k needs.
  static uint code_column(uint k) { return k / 8 * Bits; }
  static uint scale_column(uint k) { return k / span * per_span; }

  // Of N weights from k, which is a multiple of N. `bytes` has the first, or its whole run.
  template <int N>
  static Lanes<float, N> numbers(device const uint8_t* bytes, uint k) {
    const uint first = Bits == 6 ? k % 16 : 0;
    const auto low = load_lanes<Bits == 8 ? N : N / 2>(bytes + first / 2);
    Lanes<float, N> result;
    FL_UNROLL for (int l = 0; l < N; ++l) {
      int code = Bits == 8 ? low[l] : (low[l / 2] >> (l % 2 * 4)) & 15;
      if (Bits == 6) code |= ((bytes[8 + l % 8 / 2] >> ((first + l) / 8 * 4 + l % 2 * 2)) & 3) << 4;
      result[l] = number(code);
    }
    return result;
  }

  template <class S>
  static Affine affine(device const S* scales, uint k) {
    const float scale = stored(scales, k, 0);
    if (How == Shift::none) return {scale, float(-Zero) * scale};
    const float second = stored(scales, k, 1);
    return {scale, How == Shift::offset ? second : -second * scale};
  }

 private:
  // At the low end of a half's exponent, the bits of a small float are its value over a power of 2.
  static float number(int code) {
    if (!IsFloat) return Bits == 8 ? float(int8_t(code)) : float(code);
    if (Bits == 8) return half_of_bits((code & 128) << 8 | (code & 127) << 7) * 256.0f;
    return half_of_bits((code & 8) << 12 | (code & 7) << 9) * 16384.0f;
  }

  template <class S>
  static float stored(device const S* scales, uint, int which) {
    return load(scales + which);
  }

  static float stored(device const int32_t* words, uint k, int which) {
    const uint place = k % span / Group * per_group + which;
    const float small = float(int8_t(words[1 + place / 4] >> (place % 4 * 8)));
    return half_of_bits(words[0] >> (16 * which)) * small;
  }
};

}  // namespace fl
