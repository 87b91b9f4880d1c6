// One slice of the GEMM's second operand in shared memory: plain values, or int8 or int4 codes and
// their scales. Codes stay raw until a warp needs them, so that a ring holds as much of the depth
// as it can, and become fragments in registers, two weights to an instruction.
#pragma once

#include "tiles.cuh"

namespace fl {

template <class Op, int BN, int BK>
struct PlainWeights {
  Tile<typename Op::T, BN, BK> values;

  template <int Threads>
  FL_INLINE void fill(const Op& op, int batch, Span columns, Span depth) {
    values.template fill<Threads>(columns, depth, [&](int n, int k) { return op.b(batch, n, k); });
  }

  // Gives a warp the fragments of its N groups of 8 columns, from `column` of the block's.
  template <int N>
  struct Reader {
    int column;

    FL_INLINE Reader(const Op&, int, Span, int column) : column(column) {}

    // Over 64 bytes of the depth from `k`, in a slice that starts at `start`.
    FL_INLINE Fragment operator()(PlainWeights& slice, int, int n, int k) const {
      const uint32_t lane = threadIdx.x % 32;
      auto& b = slice.values;
      return load_fragment(b.at(column + lane % 8, k + lane / 8 * b.chunk) + 8 * n * b.pitch);
    }
  };
};

// A lane needs elements 2 (lane % 4) and the next, of every 8. These turn those two into weights.
template <class T>
struct CodePair {
  // At 1024 in half and 128 in bfloat, the mantissa counts in ones: a code can be masked into it.
  static constexpr uint32_t base = same<T, half> ? 0x64006400 : 0x43004300;
  static constexpr uint32_t one = same<T, half> ? 0x3c003c00 : 0x3f803f80, sign = 0x80008000;

  // A bfloat's mantissa has only seven bits, so the top one, worth -128, is converted apart.
  static FL_INLINE uint32_t from_bytes(uint32_t first, uint32_t second, uint32_t scale) {
    const uint32_t bytes = __byte_perm(first, second, 0x1100 + threadIdx.x % 4 * 0x2222);
    const uint32_t low = mask_into(bytes, 0x007f007f, base);
    const uint32_t top = mask_into(bytes, 0x00800080, base | sign);
    return fma_pair<T>(fma_pair<T>(low, one, top), scale, sign);
  }

  static FL_INLINE uint32_t from_nibbles(uint32_t word, uint32_t scale, uint32_t offset) {
    const uint32_t byte = __byte_perm(word, 0, 0x4440 + threadIdx.x % 4);
    const uint32_t codes = mask_into(byte * 0x1001, 0x000f000f, base);
    return fma_pair<T>(fma_pair<T>(codes, one, base | sign), scale, offset);
  }
};

template <class Op, int BN, int BK>
struct QuantizedWeights {
  using T = typename Op::T;
  static_assert(Op::bits == 8 || Op::bits == 4);
  static constexpr int per_byte = 8 / Op::bits, group = 64 / per_byte, groups = BK / group;

  Tile<uint8_t, BN, BK / per_byte> codes;
  // A copy moves at least 4 aligned bytes: a scale and its offset, or for int8 the word in which
  // the scale lies. An odd pitch keeps eight rows in distinct banks.
  uint32_t scales[BN][groups | 1];

  static FL_INLINE bool is_high(const T* scale) { return reinterpret_cast<uint64_t>(scale) & 2; }

  template <int Threads>
  FL_INLINE void fill(const Op& op, int batch, Span columns, Span depth) {
    const Span bytes{depth.begin / per_byte, depth.end / per_byte};
    codes.template fill<Threads>(columns, bytes, [&](int n, uint32_t byte) {
      const uint32_t k = byte * per_byte;
      return reinterpret_cast<const uint8_t*>(op.b(batch, n, k / 32 * 32)) + k % 32 / per_byte;
    });
    static_assert(Threads % groups == 0);
    const int index = threadIdx.x % groups, k = depth.begin + index * group;
#pragma unroll
    for (int first = 0; first < BN; first += Threads / groups) {
      const int row = first + threadIdx.x / groups, n = columns.begin + row;
      const T* from = op.scales(batch, min(n, columns.end - 1), min(k, depth.end - group));
      const bool high = Op::bits == 8 && is_high(from);
      const int size = n >= columns.end || k >= depth.end ? 0 : Op::bits == 4 || high ? 4 : 2;
      if (first + Threads / groups <= BN || row < BN) {
        copy_word_async(&scales[row][index], from - high, size);
      }
    }
  }

  template <int N>
  struct Reader {
    int row;
    uint32_t starts_high = 0;  // bit n: the first scale of that column is the high half of a word

    FL_INLINE Reader(const Op& op, int batch, Span columns, int column)
        : row(column + threadIdx.x % 32 / 4) {
#pragma unroll
      for (int n = 0; n < N && Op::bits == 8; ++n) {
        const int clamped = min(columns.begin + row + 8 * n, columns.end - 1);
        starts_high |= is_high(op.scales(batch, clamped, 0)) << n;
      }
    }

    FL_INLINE Fragment operator()(QuantizedWeights& slice, int start, int n, uint32_t k) const {
      const auto* chunks =
          reinterpret_cast<const uint4*>(slice.codes.at(row + 8 * n, k / per_byte));
      const uint32_t word = slice.scales[row + 8 * n][k / group];
      const uint4 x = chunks[0];
      if constexpr (Op::bits == 8) {
        const bool high = ((starts_high >> n) + (start + k) / group) % 2;
        const uint32_t scale = __byte_perm(word, 0, high ? 0x3232 : 0x1010);
        const uint4 y = chunks[1];
        const auto pair = [&](uint32_t a, uint32_t b) {
          return CodePair<T>::from_bytes(a, b, scale);
        };
        return {pair(x.x, x.y), pair(x.z, x.w), pair(y.x, y.y), pair(y.z, y.w)};
      } else {
        const uint32_t scale = __byte_perm(word, 0, 0x1010), offset = __byte_perm(word, 0, 0x3232);
        const auto pair = [&](uint32_t a) { return CodePair<T>::from_nibbles(a, scale, offset); };
        return {pair(x.x), pair(x.y), pair(x.z), pair(x.w)};
      }
    }
  };
};

template <class Op, int BN, int BK>
struct WeightSlice : PlainWeights<Op, BN, BK> {};

template <class Op, int BN, int BK>
  requires requires { Op::bits; }
struct WeightSlice<Op, BN, BK> : QuantizedWeights<Op, BN, BK> {};

}  // namespace fl
