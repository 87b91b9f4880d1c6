// GEMM of rounded activations and weights of integer codes. Each run is summed in integers, and
// then scaled and added to a float32 total, in order. So no tiling changes a bit of the result.
//
// A panel is words[depth * bits / 32][width], as dot.hpp has them. Tasks and Op are as in gemm.hpp,
// but for:
//   size                   of a run, which divides a group
//   a(batch, m)            a row that round_rows.hpp wrote
//   scales(batch, panel)   As in b(), a batch's panels follow each other.
#pragma once

#include "formats.hpp"
#include "gemm_tasks.hpp"
#include "round_rows.hpp"

namespace fl {
namespace detail {

// A position in a panel of NV vectors, at the start of a run.
template <class Dot, class F, int Size, int NV, class S>
struct PackedWords {
  using Run = RoundedRun<Size>;
  static constexpr int width = NV * float_lanes, steps = Size / 2;
  static constexpr int run_words = Size * F::bits / 32 * width;

  const int32_t* words;
  Scales<F, width, S> scales;
  uint64_t k = 0;

  FL_INLINE PackedWords after(int64_t runs) const {
    return {words + runs * run_words, scales, k + runs * Size};
  }

  FL_INLINE PackedWords of_panel(int64_t panel, int64_t runs) const {
    return {words + panel * runs * run_words, scales.of_panel(panel, runs * Size)};
  }

  FL_INLINE void fetch_ahead() const {
    const PackedWords later = after(ceil_div(lookahead, 4 * run_words));
    prefetch<run_words>(later.words);
    scales.prefetch(later.k);
  }

  FL_INLINE Integers part(int step, int v) const {
    const auto row = [&](int n) {
      return read_vector<int32_t, float_lanes>(words + n * width + v * float_lanes);
    };
    return Dot::template part<F::bits>(row, Dot::in_bytes ? step % (steps / 2) : step);
  }

  // Writes parts[runs][steps][NV].
  __attribute__((noinline)) void unpack(int64_t runs, Integers* parts) const {
    for (PackedWords b = *this; runs > 0; --runs, b = b.after(1)) {
      b.fetch_ahead();
      _Pragma("GCC unroll 32") for (int step = 0; step < steps; ++step) {
        FL_UNROLL for (int v = 0; v < NV; ++v) {
          write_vector<int32_t, float_lanes>(parts++, b.part(step, v));
        }
      }
    }
  }

  // Adds the product of this run and that of each a[m] to totals[Height][width].
  template <int Height, class Part>
  FL_INLINE void add(const Run* (&a)[Height], Part part_of, float* totals) const {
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
      const Floats scale = scales.scale(k, v * float_lanes);
      const Floats offset = scales.offset(k, v * float_lanes, scale);
      FL_UNROLL for (int m = 0; m < Height; ++m) {
        Floats x = to_floats(sums[m][v]) * scale;
        if constexpr (F::has_offsets) x = multiply_add(broadcast(a[m]->sum), offset, x);
        float* const total = totals + m * width + v * float_lanes;
        store_floats(total, multiply_add(x, broadcast(a[m]->step), load_floats(total)));
      }
    }
  }

  // Adds the product of `runs` from each a[m] and the panel, whose `parts` are unpacked.
  template <int Height>
  __attribute__((noinline)) void multiply(const Run* const* a, int64_t runs, const Integers* parts,
                                          float* totals) const {
    const Run* rows[Height];
    FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] = a[m];
    for (PackedWords b = *this; runs > 0; --runs, b = b.after(1), parts += steps * NV) {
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
  __attribute__((noinline)) void stream(const Run* const* a, int64_t runs, float* totals) const {
    const Run* rows[Height];
    FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] = a[m];
    for (PackedWords b = *this; runs > 0; --runs, b = b.after(1)) {
      b.fetch_ahead();
      b.add(rows, [&](int step, int v) { return b.part(step, v); }, totals);
      FL_UNROLL for (int m = 0; m < Height; ++m) rows[m] += 1;
    }
  }

  // For a row whose totals are NaN. Each of its infinities is multiplied by itself, as a run.
  __attribute__((noinline, cold)) void mend(const Run* row, int64_t runs, float* totals) const {
    constexpr int unit = Dot::in_bytes ? 1 : 2;  // bytes of the low part of an integer
    bool is_begun = false;
    for (int64_t r = 0; r < runs; ++r) {
      if (row[r].step == row[r].step) continue;
      for (int n = 0; n < width; ++n) totals[n] = row[r].sum + (is_begun ? totals[n] : 0);
      is_begun = true;
      const auto* bytes = reinterpret_cast<const int8_t*>(row[r].words);
      for (int i = 0; i < 2 * Size; i += unit) {
        if (bytes[i] == 0) continue;
        Run lone{{}, __builtin_inff(), static_cast<float>(bytes[i])};
        __builtin_memcpy(reinterpret_cast<char*>(lone.words) + i, bytes + i, unit);
        const Run* const rows[] = {&lone};
        after(r).template stream<1>(rows, 1, totals);
      }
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
template <class Dot, class F, int Size, int MR, int NV, int Panels, int Chunk, bool FewRows,
          class S>
__attribute__((noinline)) void multiply_block(const RoundedRun<Size>* const (*rows)[MR],
                                              const int64_t* heights, int64_t tiles,
                                              const int32_t* words, const S* scales, int64_t panels,
                                              int64_t runs, float* totals, Integers* parts) {
  const PackedWords<Dot, F, Size, NV, S> b{words, {scales}};
  constexpr int size = MR * b.width, chunk = Chunk / Size;
  constexpr int shortest = FewRows ? 1 : MR - 1;
  for (int64_t i = 0; i < tiles * Panels * size; i += float_lanes) {
    store_floats(totals + i, Floats{});
  }
  for (int64_t p = 0; p < panels; ++p) {
    const auto panel = b.of_panel(p, runs);
    if constexpr (chunk == 0) {
      for (int64_t t = 0; t < tiles; ++t) {
        with_height<MR, shortest>(heights[t], [&]<int Height>() {
          panel.template stream<Height>(rows[t], runs, totals + (t * Panels + p) * size);
        });
      }
    } else if (tiles == 1 && heights[0] == 1) {
      panel.template stream<1>(rows[0], runs, totals + p * size);
    } else {
      for (int64_t g = 0; g < runs; g += chunk) {
        const int64_t count = least(chunk, runs - g);
        const auto own = panel.after(g);
        own.unpack(count, parts);
        for (int64_t t = 0; t < tiles; ++t) {
          const RoundedRun<Size>* a[MR];
          for (int m = 0; m < MR; ++m) a[m] = rows[t][m] + g;
          with_height<MR, shortest>(heights[t], [&]<int Height>() {
            own.template multiply<Height>(a, count, parts, totals + (t * Panels + p) * size);
          });
        }
      }
    }
    for (int64_t t = 0; t < tiles; ++t) {
      for (int64_t m = 0; m < heights[t]; ++m) {
        float* const own = totals + (t * Panels + p) * size + m * b.width;
        if (own[0] != own[0]) panel.mend(rows[t][m], runs, own);
      }
    }
  }
}

}  // namespace detail

// `Chunk` is the depth that is unpacked at a time, or 0 if the tiles are too few to repay that.
// `scratch` holds NV * float_lanes * (Tiles * Panels * MR + Chunk / 2) floats.
template <class Op, int MR, int NV, int Tiles, int Panels, int Chunk>
FL_INLINE void integer_gemm(const Op& op, int64_t begin, int64_t end, void* scratch) {
  using Run = RoundedRun<Op::size>;
  constexpr int width = NV * float_lanes, tile_size = Panels * MR * width;
  float* const totals = static_cast<float*>(scratch);
  auto* const parts = reinterpret_cast<Integers*>(totals + Tiles * tile_size);
  if (begin >= end) return;

  const detail::RowTiles<MR> all(op.rows());
  for (int64_t task = begin; task < end; ++task) {
    const auto block = detail::block_of<MR, width, Tiles, Panels>(op, task);
    int64_t filled = op.rows(), tiles = 0, heights[Tiles];
    if constexpr (requires { op.filled(0); }) filled = op.filled(block.batch);

    const Run* rows[Tiles][MR];  // Those past a tile's height repeat its last.
    for (int64_t t = block.first_tile; t < block.last_tile && all.row(t) < filled; ++t, ++tiles) {
      heights[tiles] = all.height(t);
      for (int m = 0; m < MR; ++m) {
        const int64_t row = all.row(t) + least(m, all.height(t) - 1);
        rows[tiles][m] = reinterpret_cast<const Run*>(op.a(block.batch, row));
      }
    }
    if (tiles == 0) continue;

    const auto multiply = [&]<class Dot>(Dot) {
      detail::multiply_block<Dot, typename Op::Format, Op::size, MR, NV, Panels, Chunk,
                             Op::few_rows>(
          rows, heights, tiles, reinterpret_cast<const int32_t*>(op.b(block.batch, block.panel)),
          op.scales(block.batch, block.panel), block.panels, op.depth() / Op::size, totals, parts);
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
