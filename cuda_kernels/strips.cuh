// Weights in the order of the matrix units' fragments, which every kernel unpacks in registers.
//
// A matrix is strips of 8 rows, and a strip is groups of 128 columns, one after another. Lane
// 4 r + c has 32 weights of a group's row r: those in word c of every 16 bytes of that row as T. A
// group has its lanes' codes, four words of each at a time, and then a header for each row.
// backends/cuda/strips.py packs them.
//
// Each format is one lane's part of a group. After `mend`, `fragment(part)` gives its four words of
// the 64 bytes of T that are that part of the row.
#pragma once

#include "tiles.cuh"

namespace fl {

constexpr int group_columns = 128;
template <class T>
constexpr uint32_t ones = same<T, half> ? 0x3c003c00 : 0x3f803f80;

template <int Codes, int Header>
struct GroupWords {
  static constexpr int words = 32 * Codes + 8 * Header;  // of the whole group

  Lanes<uint32_t, Codes> codes;
  Lanes<uint32_t, Header ? Header : 1> header;

  FL_INLINE GroupWords(const uint32_t* group, uint32_t lane) {
#pragma unroll
    for (int first = 0; first < Codes; first += 4) {
      const auto four = load_lanes<4>(group + 32 * first + 4 * lane);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[first + i] = four[i];
    }
    if constexpr (Header > 0) header = load_lanes<Header>(group + 32 * Codes + lane / 4 * Header);
  }

  FL_INLINE void mend(uint32_t, const uint32_t*) {}
};

template <class T>
struct PlainCodes : GroupWords<8 * sizeof(T), 0> {
  using PlainCodes::GroupWords::GroupWords;

  FL_INLINE Fragment fragment(int part) const {
    const uint32_t* x = &this->codes[4 * part];
    return {x[0], x[1], x[2], x[3]};
  }
};

// A bfloat in 12 bits: its low byte, its sign, and how far the rest of its high byte is above the
// header's base. The header mends one weight of its row that is outside that window. If there are
// more, it says which row of `overflow` has all their high bytes.
template <class T>
struct LosslessCodes : GroupWords<12, 1> {
  Lanes<uint32_t, 8> high;

  using GroupWords::GroupWords;

  FL_INLINE void mend(uint32_t lane, const uint32_t* overflow) {
    const uint32_t word = header[0], base = __byte_perm(word, 0, 0);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t nibbles = codes[8 + i / 2];
      high[i] = (__funnelshift_r(nibbles, nibbles, i % 2 * 4) & 0x87878787) + base;
    }
    if (word < 0x80) return;
    if (word & 0x80) {
      high = load_lanes<8>(overflow + (word >> 8) * 32 + lane % 4 * 8);
      return;
    }
    const uint32_t place = word >> 16, flips = (word >> 8 & 0xff) << place % 4 * 8;
#pragma unroll
    for (int i = 0; i < 8; ++i) high[i] ^= place / 4 - lane % 4 * 8 == i ? flips : 0;
  }

  FL_INLINE Fragment fragment(int part) const {
    Fragment pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int word = 2 * part + i / 2;
      pairs[i] = __byte_perm(codes[word], high[word], i % 2 ? 0x7362 : 0x5140);
    }
    return pairs;
  }
};

// A word has the codes of its even weights in its low half, and the odd ones in its high half. A
// header is `Scales` as T: one for every 64 of int8, one for every 32 of MXFP4, and one with its
// offset for every 32 of int4.
template <class T, int Bits, int Scales>
struct ScaledCodes : GroupWords<Bits, Scales * sizeof(T) / 4> {
  static constexpr int per_word = 32 / Bits;

  using ScaledCodes::GroupWords::GroupWords;

  FL_INLINE Fragment fragment(int part) const {
    Fragment words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      words[i] = same<T, float> ? __float_as_uint(single(4 * part + i)) : pair(8 * part + 2 * i);
    }
    return words;
  }

  // For int4 in 16 bits, where the scale can wait until a part has been summed. Each code is on top
  // of `bias`, at which the mantissa counts in ones, so that it is only masked in.
  static constexpr float bias = same<T, half> ? 1024 : 128;
  static constexpr uint32_t biases = same<T, half> ? 0x64006400 : 0x43004300;

  FL_INLINE Fragment biased(int part) const
    requires(Scales == 8)
  {
    Fragment words;
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = mask_into(from(8 * part + 2 * i), 0x000f000f, biases);
    return words;
  }

  // What `total` times the biased codes and `sum` times ones come to, added to `rest`.
  FL_INLINE float scaled(int part, float total, float sum, float rest) const {
    const uint32_t word = this->header[part];
    const float scale = widen(T{uint16_t(word)}), offset = widen(T{uint16_t(word >> 16)});
    return fmaf(fmaf(-bias, scale, offset), sum, fmaf(scale, total, rest));
  }

 private:
  // The bits of an e2m1, at the low end of a wider exponent, are its value over a power of two.
  static constexpr bool is_float = Scales == 4;

  FL_INLINE uint32_t from(int weight) const {
    return this->codes[weight / per_word] >> (weight % per_word / 2 * Bits + weight % 2 * 16);
  }

  FL_INLINE float single(int weight) const {
    const auto scale = [&](int i) { return __uint_as_float(this->header[i]); };
    if constexpr (Bits == 8) return int8_t(from(weight)) * scale(weight / 16);
    if constexpr (is_float) {
      const uint32_t x = from(weight);
      return __uint_as_float((x & 8) << 28 | (x & 7) << 22) * 0x1p126f * scale(weight / 8);
    }
    return fmaf(from(weight) & 15, scale(weight / 8 * 2), scale(weight / 8 * 2 + 1));
  }

  FL_INLINE uint32_t pair(int weight) const {
    if constexpr (same<T, float>) {
      return 0;
    } else {
      constexpr uint32_t sign = 0x80008000;
      const auto scale = [&](int i) {
        return __byte_perm(this->header[i / 2], 0, i % 2 ? 0x3232 : 0x1010);
      };
      const uint32_t x = from(weight);
      if constexpr (Bits == 8) {  // A bfloat has room for seven bits. The eighth is worth -128.
        const uint32_t top = mask_into(x, 0x00800080, biases | sign);
        const uint32_t code = fma_pair<T>(mask_into(x, 0x007f007f, biases), ones<T>, top);
        return fma_pair<T>(code, scale(weight / 16), sign);
      }
      if constexpr (is_float) {
        constexpr int place = same<T, half> ? 9 : 6;
        constexpr uint32_t power = same<T, half> ? 0x74007400 : 0x7e807e80;
        const uint32_t small = mask_into(x << place, 0x00070007 << place, x << 12 & sign);
        return fma_pair<T>(fma_pair<T>(small, power, sign), scale(weight / 8), sign);
      }
      const uint32_t code = fma_pair<T>(mask_into(x, 0x000f000f, biases), ones<T>, biases | sign);
      return fma_pair<T>(code, scale(weight / 8 * 2), scale(weight / 8 * 2 + 1));
    }
  }
};

template <class T>
using Int8Codes = ScaledCodes<T, 8, 2>;
template <class T>
using Int4Codes = ScaledCodes<T, 4, 8>;
template <class T>
using Mxfp4Codes = ScaledCodes<T, 4, 4>;

// A gathered product has its matrices one below the other, and a batch chooses among them.
template <class Op>
constexpr bool is_gathered = requires(const Op& op) { op.first_strip(0); };

template <class Op>
FL_INLINE int first_strip(const Op& op, int batch) {
  if constexpr (is_gathered<Op>) return op.first_strip(batch);
  return 0;
}

// Op provides Codes, strips, groups, and weights(), which gives the first word.
template <class Op>
struct Strips {
  using Codes = typename Op::Codes;

  const uint32_t* first;

  FL_INLINE explicit Strips(const Op& op)
      : first(reinterpret_cast<const uint32_t*>(op.weights())) {}

  // Strips past the end repeat the last.
  FL_INLINE const uint32_t* at(int strip, uint32_t group) const {
    return first + uint64_t(min(strip, Op::strips - 1) * Op::groups + group) * Codes::words;
  }

  // From a group or a copy of it.
  FL_INLINE Codes read(const uint32_t* group, uint32_t lane = threadIdx.x % 32) const {
    Codes codes(group, lane);
    codes.mend(lane, overflow());
    return codes;
  }

  // Both are on their way before either branches.
  FL_INLINE Lanes<Codes, 2> read_pair(const uint32_t* upper, const uint32_t* lower) const {
    const uint32_t lane = threadIdx.x % 32;
    Lanes<Codes, 2> pair{Codes(upper, lane), Codes(lower, lane)};
    pair[0].mend(lane, overflow());
    pair[1].mend(lane, overflow());
    return pair;
  }

 private:
  FL_INLINE const uint32_t* overflow() const {
    return first + uint64_t(Op::strips) * Op::groups * Codes::words;
  }
};

// The left operand of a product over the first or the second half of two strips' fragments.
FL_INLINE Fragment stacked(const Fragment& upper, const Fragment& lower, int half) {
  return {upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]};
}

}  // namespace fl
