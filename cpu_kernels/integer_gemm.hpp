// GEMM of rounded activations and int8 or int4 weights. Each group is summed in integers, and then
// scaled and added to a float32 total, in order. So no tiling changes a bit of the result.
//
// A panel is words[depth * bits / 32][width], as dot.hpp has them. It has a row of scales for each
// group, which in int4 a row of offsets follows. Tasks and Op are as in gemm.hpp, but for:
//   bits                   8 or 4
//   a(batch, m)            a row that round_rows.hpp wrote
//   scales(batch, panel)   of any float type. As in b(), a batch's panels follow each other.
#pragma once

#include "gemm_tasks.hpp"
#include "round_rows.hpp"

namespace fl {
namespace detail {

// A position in a panel of NV vectors, at the start of a group.
template <class Dot, int Bits, int NV, class S>
struct PackedWords {
  static constexpr int width = NV * float_lanes, steps = RoundedGroup<Bits>::steps;
  static constexpr int group_words = group_size<Bits> * Bits / 32 * width;
  static constexpr int group_scales = (Bits == 4 ? 2 : 1) * width;

  const int32_t* words;
  const S* scales;

  FL_INLINE PackedWords after(int64_t groups) const {
    return {words + groups * group_words, scales + groups * group_scales};
  }

  FL_INLINE void fetch_ahead() const {
    const PackedWords later = after(ceil_div(lookahead, 4 * group_words));
    prefetch<group_words>(later.words);
    prefetch<group_scales>(later.scales);
  }

  FL_INLINE Integers part(int step, int v) const {
    const int32_t* at = words + Dot::template row<Bits>(step) * width + v * float_lanes;
    return Dot::template part<Bits>(read_vector<int32_t, float_lanes>(at), step);
  }

  // Writes parts[groups][steps][NV].
  __attribute__((noinline)) void unpack(int64_t groups, Integers* parts) const {
    for (PackedWords b = *this; groups > 0; --groups, b = b.after(1)) {
      b.fetch_ahead();
      _Pragma("GCC unroll 32") for (int step = 0; step < steps; ++step) {
        FL_UNROLL for (int v = 0; v < NV; ++v) {
          write_vector<int32_t, float_lanes>(parts++, b.part(step, v));
        }
      }
    }
  }

  // Adds the product of this group and that of each a[m] to totals[Height][width].
  template <int Height, class Part>
  FL_INLINE void add(const RoundedGroup<Bits>* (&a)[Height], Part part_of, float* totals) const {
    Integers sums[Height][NV] = {};
    _Pragma("GCC unroll 32") for (int step = 0; step < steps; ++step) {
      Integers row[NV];
      FL_UNROLL for (int v = 0; v < NV; ++v) row[v] = part_of(step, v);
      FL_UNROLL for (int m = 0; m < Height; ++m) {
        FL_UNROLL for (int v = 0; v < NV; ++v) {
          Integers& sum = sums[m][v];
          if (Dot::in_bytes && step == steps / 2) sum <<= 8;
          sum = step == 0 ? Dot::first(row[v], a[m]->words)
                          : Dot::add(sum, row[v], a[m]->words + step);
        }
      }
    }
    FL_UNROLL for (int v = 0; v < NV; ++v) {
      const Floats scale = load_floats(scales + v * float_lanes);
      const Floats offset = Bits == 4 ? load_floats(scales + width + v * float_lanes) : Floats{};
      FL_UNROLL for (int m = 0; m < Height; ++m) {
        Floats x = to_floats(sums[m][v]) * scale;
        if constexpr (Bits == 4) x = multiply_add(broadcast(a[m]->sum), offset, x);
        float* const total = totals + m * width + v * float_lanes;
        store_floats(total, multiply_add(x, broadcast(a[m]->step), load_floats(total)));
      }
    }
  }

  // Adds the product of `groups` from each a[m] and the panel, whose `parts` are unpacked.
  template <int Height>
  __attribute__((noinline)) void multiply(const RoundedGroup<Bits>* const* a, int64_t groups,
                                          const Integers* parts, float* totals) const {
    const RoundedGroup<Bits>* rows[Height];
    FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] = a[m];
    for (PackedWords b = *this; groups > 0; --groups, b = b.after(1), parts += steps * NV) {
      const auto part_of = [&](int step, int v) {
        return read_vector<int32_t, float_lanes>(parts + step * NV + v);
      };
      b.add(rows, part_of, totals);
      FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] += 1;
      asm("" ::: "memory");  // or GCC keeps a second copy of the totals on the stack
    }
  }

  // The same from the words themselves.
  template <int Height>
  __attribute__((noinline)) void stream(const RoundedGroup<Bits>* const* a, int64_t groups,
                                        float* totals) const {
    const RoundedGroup<Bits>* rows[Height];
    FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] = a[m];
    for (PackedWords b = *this; groups > 0; --groups, b = b.after(1)) {
      b.fetch_ahead();
      b.add(rows, [&](int step, int v) { return b.part(step, v); }, totals);
      FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] += 1;
    }
  }
};

// Calls visit<Height>() with the least height that has code and is at least `height`.
template <int Height, int Least, class Visit>
FL_INLINE void with_height(int64_t height, Visit visit) {
  if constexpr (Height > Least && Height > 1) {
    if (height < Height) return with_height<Height - 1, Least>(height, visit);
  }
  visit.template operator()<Height>();
}

// Sets totals[tile][Panels][MR][width] to the product of a block's `rows` and its panels.
template <class Dot, int Bits, int MR, int NV, int Panels, int Chunk, bool FewRows, class S>
__attribute__((noinline)) void multiply_block(const RoundedGroup<Bits>* const (*rows)[MR],
                                              const int64_t* heights, int64_t tiles,
                                              const int32_t* words, const S* scales, int64_t panels,
                                              int64_t groups, float* totals, Integers* parts) {
  const PackedWords<Dot, Bits, NV, S> b{words, scales};
  constexpr int size = MR * b.width, chunk = Chunk / group_size<Bits>;
  constexpr int shortest = FewRows ? 1 : MR - 1;
  for (int64_t i = 0; i < tiles * Panels * size; i += float_lanes) {
    store_floats(totals + i, Floats{});
  }
  for (int64_t p = 0; p < panels; ++p) {
    const auto panel = b.after(p * groups);
    if constexpr (chunk == 0) {
      for (int64_t t = 0; t < tiles; ++t) {
        with_height<MR, shortest>(heights[t], [&]<int Height>() {
          panel.template stream<Height>(rows[t], groups, totals + (t * Panels + p) * size);
        });
      }
    } else if (tiles == 1 && heights[0] == 1) {
      panel.template stream<1>(rows[0], groups, totals + p * size);
    } else {
      for (int64_t g = 0; g < groups; g += chunk) {
        const int64_t count = least(chunk, groups - g);
        const auto own = panel.after(g);
        own.unpack(count, parts);
        for (int64_t t = 0; t < tiles; ++t) {
          const RoundedGroup<Bits>* a[MR];
          for (int m = 0; m < MR; ++m) a[m] = rows[t][m] + g;
          with_height<MR, shortest>(heights[t], [&]<int Height>() {
            own.template multiply<Height>(a, count, parts, totals + (t * Panels + p) * size);
          });
        }
      }
    }
  }
}

}  // namespace detail

// `Chunk` is the depth that is unpacked at a time, or 0 if the tiles are too few to repay that.
// `scratch` holds NV * float_lanes * (Tiles * Panels * MR + Chunk / 2) floats.
template <class Op, int MR, int NV, int Tiles, int Panels, int Chunk>
FL_INLINE void integer_gemm(const Op& op, int64_t begin, int64_t end, void* scratch) {
  using Group = RoundedGroup<Op::bits>;
  constexpr int width = NV * float_lanes, tile_size = Panels * MR * width;
  float* const totals = static_cast<float*>(scratch);
  auto* const parts = reinterpret_cast<Integers*>(totals + Tiles * tile_size);
  if (begin >= end) return;

  const detail::RowTiles<MR> all(op.rows());
  for (int64_t task = begin; task < end; ++task) {
    const auto block = detail::block_of<MR, width, Tiles, Panels>(op, task);
    int64_t filled = op.rows(), tiles = 0, heights[Tiles];
    if constexpr (requires { op.filled(0); }) filled = op.filled(block.batch);

    const Group* rows[Tiles][MR];  // Those past a tile's height repeat its last.
    for (int64_t t = block.first_tile; t < block.last_tile && all.row(t) < filled; ++t, ++tiles) {
      heights[tiles] = all.height(t);
      for (int m = 0; m < MR; ++m) {
        const int64_t row = all.row(t) + least(m, all.height(t) - 1);
        rows[tiles][m] = reinterpret_cast<const Group*>(op.a(block.batch, row));
      }
    }
    if (tiles == 0) continue;

    const auto multiply = [&]<class Dot>(Dot) {
      detail::multiply_block<Dot, Op::bits, MR, NV, Panels, Chunk, Op::few_rows>(
          rows, heights, tiles, reinterpret_cast<const int32_t*>(op.b(block.batch, block.panel)),
          op.scales(block.batch, block.panel), block.panels, op.depth() / Group::size, totals,
          parts);
    };
    if (uses_fast_dot) {
      multiply(FastDot{});
    } else {
      multiply(PairDot{});
    }

    const int64_t column = block.panel * width,
                  count = least(Panels * width, op.columns() - column);
    for (int64_t t = 0; t < tiles; ++t) {
      detail::finish<MR, width>(op, block.batch, all.row(block.first_tile + t), heights[t], column,
                                count, totals + t * tile_size);
    }
  }
}

}  // namespace fl
