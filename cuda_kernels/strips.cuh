// Weights in the order of the matrix units' fragments, which every kernel unpacks in registers.
//
// A matrix is strips of 8 rows, and a strip is groups of 128 columns, one after another. Lane
// 4 r + c has 32 weights of a group's row r: those in word c of every 16 bytes of that row as T. A
// group has its lanes' codes, four words of each at a time or else the last two, and then a header
// for each row.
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
    for (int first = 0; first + 4 <= Codes; first += 4) {
      const auto four = load_lanes<4>(group + 32 * first + 4 * lane);
#pragma unroll
      for (int i = 0; i < 4; ++i) codes[first + i] = four[i];
    }
    if constexpr (Codes % 4 == 2) {
      const auto two = load_lanes<2>(group + 32 * (Codes - 2) + 2 * lane);
      codes[Codes - 2] = two[0], codes[Codes - 1] = two[1];
    }
    const uint32_t* own = group + 32 * Codes + lane / 4 * Header;
    if constexpr (Header & (Header - 1)) {
#pragma unroll
      for (int i = 0; i < Header; ++i) header[i] = own[i];
    } else if constexpr (Header > 0) {
      header = load_lanes<Header>(own);
    }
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
