// Sorting and selection among distinct 64-bit words, a row at a time.
//
// Op provides:
//   rows(), length(), count()    the least count() words of each row are wanted
//   word(row, j)                 along a row, the lower halves ascend
//   rank(row, 0)                 if it `Selects`: the place in the order of the one wanted word
//   store(row, j, word)
// `scratch` holds two rows.
#pragma once

#include "math.hpp"

namespace fl {
namespace sorting {

inline constexpr int64_t few = 40;  // words, for which counting digits does not pay

// Into `size` sorted words, and the place after them.
FL_INLINE void insert(int64_t* words, int64_t size, int64_t word) {
  for (; size > 0 && words[size - 1] > word; --size) words[size] = words[size - 1];
  words[size] = word;
}

// A radix sort from the lowest digit of the upper halves. Returns the array that has the result.
template <int Bits>
inline int64_t* by_digits(int64_t* words, int64_t* spare, int64_t size) {
  constexpr int passes = (32 + Bits - 1) / Bits;
  const auto digit = [](int64_t word, int pass) {
    return (uint32_t(word >> 32) ^ 0x80000000) >> pass * Bits & ((1 << Bits) - 1);
  };
  uint32_t counts[passes][1 << Bits] = {};
  for (int64_t j = 0; j < size; ++j) {
    FL_UNROLL for (int pass = 0; pass < passes; ++pass)++ counts[pass][digit(words[j], pass)];
  }
  for (int pass = 0; pass < passes; ++pass) {
    uint32_t* places = counts[pass];
    if (places[digit(words[0], pass)] == size) continue;
    for (uint32_t d = 0, total = 0; d < 1 << Bits; ++d) {
      const uint32_t count = places[d];
      places[d] = total;
      total += count;
    }
    for (int64_t j = 0; j < size; ++j) spare[places[digit(words[j], pass)]++] = words[j];
    int64_t* const sorted = spare;
    spare = words;
    words = sorted;
  }
  return words;
}

inline int64_t* sorted(int64_t* words, int64_t* spare, int64_t size) {
  if (size > few) return (size < 4096 ? by_digits<8> : by_digits<11>)(words, spare, size);
  for (int64_t j = 1; j < size; ++j) insert(words, j, words[j]);
  return words;
}

// Each round keeps the 256th part of the range that has the rank. `words` stay as they are.
inline int64_t with_rank(const int64_t* words, int64_t* spare, int64_t size, int64_t rank) {
  while (size > 1) {
    int64_t least = words[0], greatest = words[0];
    for (int64_t j = 0; j < size; ++j) {
      least = minimum(least, words[j]);
      greatest = maximum(greatest, words[j]);
    }
    const int shift = maximum(56 - __builtin_clzll(uint64_t(greatest - least)), 0);
    uint32_t counts[256] = {};
    for (int64_t j = 0; j < size; ++j) ++counts[uint64_t(words[j] - least) >> shift];
    uint64_t part = 0;
    for (; rank >= counts[part]; ++part) rank -= counts[part];
    int64_t kept = 0;
    for (int64_t j = 0; j < size; ++j) {
      const int64_t word = spare[kept] = words[j];
      kept += uint64_t(word - least) >> shift == part;
    }
    words = spare;
    size = kept;
  }
  return words[0];
}

// Keeps the least `count`, in the order that they have. Returns the greatest of them.
inline int64_t cut(int64_t* words, int64_t* spare, int64_t size, int64_t count) {
  const int64_t last = with_rank(words, spare, size, count - 1);
  for (int64_t j = 0, kept = 0; j < size; ++j) {
    const int64_t word = words[kept] = words[j];
    kept += word <= last;
  }
  return last;
}

// A word is looked at twice only if it is below the last of the least so far.
template <class Op>
FL_INLINE int64_t* least(const Op& op, int64_t row, int64_t* words, int64_t* spare) {
  const int64_t length = op.length(), count = op.count();
  if (count <= 16) {
    for (int64_t j = 0; j < count; ++j) insert(words, j, op.word(row, j));
    for (int64_t j = count; j < length; ++j) {
      const int64_t word = op.word(row, j);
      if (word < words[count - 1]) insert(words, count - 1, word);
    }
    return words;
  }
  const int64_t room = minimum(4 * count + 256, length);
  int64_t size = room, last = __INT64_MAX__;
  for (int64_t j = 0; j < room; ++j) words[j] = op.word(row, j);
  for (int64_t j = room; j < length; ++j) {
    const int64_t word = op.word(row, j);
    if (word > last) continue;
    if (size == room) {
      last = cut(words, spare, size, count);
      size = count;
    }
    words[size++] = word;
  }
  if (size > 2 * count) {
    cut(words, spare, size, count);
    size = count;
  }
  return sorted(words, spare, size);
}

}  // namespace sorting

template <class Op, int Rows, bool Selects>
FL_INLINE void sort(const Op& op, int64_t begin, int64_t end, void* scratch) {
  int64_t *words = static_cast<int64_t*>(scratch), *spare = words + op.length();
  if (op.count() == 0 || op.length() == 0) return;
  for (int64_t row = begin * Rows; row < minimum(end * Rows, op.rows()); ++row) {
    if constexpr (Selects) {
      for (int64_t j = 0; j < op.length(); ++j) words[j] = op.word(row, j);
      const int64_t rank = minimum<int64_t>(maximum(op.rank(row, 0), 0), op.length() - 1);
      op.store(row, 0, sorting::with_rank(words, spare, op.length(), rank));
    } else {
      const int64_t* least = sorting::least(op, row, words, spare);
      for (int64_t j = 0; j < op.count(); ++j) op.store(row, j, least[j]);
    }
  }
}

}  // namespace fl
