// Attention of one query per head over the filled part of a cache, for half, bfloat and float.
//
// The queries that share a KV head are the rows of one product, so the cache is read once. Each KV
// head has `Clusters` clusters of `Blocks` blocks, which take turns at steps of 16 keys a warp and
// hold `Stages` steps in shared memory. The length, read on the device, decides how many clusters
// work: a short one takes a single cluster, whose blocks merge through each other's shared memory.
// Several leave their results in the workspace, and the last to arrive merges them in order.
//
// Op provides:
//   T, head_size, value_size        sizes are multiples of 8, up to 256
//   kv_heads, group                 up to 16 query heads for each KV head
//   keys(), visible(b)              the cache's capacity, and how much of it is filled
//   first(b)                        `score` hides the keys before it
//   batches(), slot(b)              where the cache has a batch's keys and values
//   q(b, h), k(slot, kv, j), v(slot, kv, j)    the address of a contiguous row, aligned to 16 bytes
//   early                           whether the producer writes only q and the last batches()
//                                   visible rows
//   score(b, h, j, dot)             scales and masks; a query with only -inf gives zeros
//   safe, shrink, the sinks         as in attention.cuh
//   store(b, h, d, pair)            the epilogue, called once for every two columns
//   workspace()                     zero at first; kernels that do not overlap may share it
#pragma once

#include "attention.cuh"

namespace fl {

// Two columns of one query's result over some of the keys, not yet divided by the total.
struct alignas(16) Attended {
  Softmax softmax;
  Lanes<float, 2> sums;
};

// The counters have the same place for every shape, so that no kernel's results overwrite them.
struct Workspace {
  uint32_t arrivals[4096];

  FL_INLINE Attended* results() { return reinterpret_cast<Attended*>(this + 1); }
};

FL_INLINE Attended no_keys() { return {{-infinity<float>(), 0.0f}, {}}; }

template <int N, class Part>
FL_INLINE Attended merge_attended(Part part) {
  Attended parts[N], all = no_keys();
#pragma unroll
  for (int i = 0; i < N; ++i) {
    parts[i] = part(i);
    all.softmax.peak = maximum(all.softmax.peak, parts[i].softmax.peak);
  }
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const float weight = all.softmax.weight(parts[i].softmax.peak);
    all.softmax.total = fmaf(weight, parts[i].softmax.total, all.softmax.total);
    all.sums[0] = fmaf(weight, parts[i].sums[0], all.sums[0]);
    all.sums[1] = fmaf(weight, parts[i].sums[1], all.sums[1]);
  }
  return all;
}

// Publishes this block's stores. The last of `count` blocks sees them all, and leaves zero behind.
FL_INLINE bool arrives_last(uint32_t* counter, uint32_t count) {
  __syncthreads();
  uint32_t earlier = count;
  if (threadIdx.x == 0) {
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(earlier)
                 : "l"(counter), "r"(count - 1)
                 : "memory");
  }
  return __syncthreads_or(earlier == count - 1);
}

// Starts copying the rows of a tile that are `wanted`, with zeros from row `end` and column `Size`.
template <int Threads, int Size, class T, int Rows, int Columns, class Wanted, class Address>
FL_INLINE void request_rows(Tile<T, Rows, Columns>& tile, int end, Wanted wanted, Address address) {
  constexpr int chunk = 16 / sizeof(T), chunks = Columns / chunk;
#pragma unroll
  for (int first = 0; first < Rows * chunks; first += Threads) {
    const uint32_t index = first + threadIdx.x % Threads;
    const int row = index / chunks, column = index % chunks * chunk;
    if (row < Rows && wanted(row)) {
      copy_async(tile.at(row, column), address(min(row, end - 1)) + min(column, Size - chunk),
                 row >= end || column >= Size);
    }
  }
}

// The same for a few `rows`.
template <int Threads, int Size, class T, int Rows, int Columns, class Address>
FL_INLINE void request_span(Tile<T, Rows, Columns>& tile, Span rows, Address address) {
  constexpr int chunk = 16 / sizeof(T), chunks = Columns / chunk;
#pragma unroll 1
  for (int index = rows.begin * chunks + threadIdx.x; index < rows.end * chunks; index += Threads) {
    const int row = uint32_t(index) / chunks, column = uint32_t(index) % chunks * chunk;
    copy_async(tile.at(row, column), address(row) + min(column, Size - chunk), column >= Size);
  }
}

template <class Op>
__device__ __noinline__ Lanes<float, 2> redo_decoded_pair(Op op, int b, int h, int d, int length) {
  const int kv = h / Op::group, slot = op.slot(b);
  return attend_directly<Op, 2>(
      op.q(b, h), [&](int j) { return op.k(slot, kv, j); },
      [&](int j) { return op.v(slot, kv, j) + d; },
      [&](int j, float dot) { return op.score(b, h, j, dot); }, op.sink(h), length, length);
}

// The grid is one-dimensional: batches x KV heads x Clusters x Blocks, the last the fastest.
template <class Op, int Clusters, int Blocks, int Warps, int Stages>
FL_INLINE void decode_attention(const Op& op) {
  using T = typename Op::T;
  constexpr int threads = 32 * Warps, BK = 16 * Warps, group = Op::group,
                halves = ceil_div(group, 8);
  constexpr int head = ceil_div(Op::head_size, 16) * 16, value = ceil_div(Op::value_size, 16) * 16;
  constexpr int row_pairs = Op::value_size / 2, pairs = group * row_pairs;
  static_assert(group <= 16 && Op::head_size % 8 == 0 && Op::value_size % 8 == 0);

  // backends/cuda/decode_tiling.py adds up the same sizes.
  union Shared {
    struct {
      Tile<T, BK, head> k[Stages];
      Tile<T, BK, value> v[Stages];
      Tile<T, 16, head> q;
    } tiles;
    struct {
      Attended block[pairs];
      float sums[Warps][group][value | 8];
      Softmax softmaxes[Warps][group];
    } results;
  };
  auto& tiles = reinterpret_cast<Shared*>(dynamic_shared())->tiles;
  auto& results = reinterpret_cast<Shared*>(dynamic_shared())->results;

  launch_dependents();
  const uint32_t rank = blockIdx.x % Blocks, cluster = blockIdx.x / Blocks % Clusters;
  const uint32_t problem = blockIdx.x / Blocks / Clusters, warp = threadIdx.x / 32;
  const int b = problem / Op::kv_heads, kv = problem % Op::kv_heads, query = threadIdx.x % 32 / 4;
  if constexpr (!Op::early) wait_for_producer();
  const int length = min(int(op.visible(b)), int(op.keys())), slot = op.slot(b);
  const int begin = op.first(b) / BK * BK;
  const int clusters = min(ceil_div(length - begin, Blocks * Stages * BK), Clusters);
  if (cluster > 0 && cluster >= clusters) return;
  const int first_key = begin + (cluster * Blocks + rank) * BK,
            stride = (clusters > 1 ? clusters : 1) * Blocks * BK;

  // Copies a step's keys and values, but for those that are `fresh`.
  const auto request = [&](int stage, int key, int fresh) {
    if (key < length) {
      const auto wanted = [&](int row) {
        return key + row < length - fresh || key + row >= length;
      };
      request_rows<threads, Op::head_size>(tiles.k[stage], length - key, wanted,
                                           [&](int row) { return op.k(slot, kv, key + row); });
      request_rows<threads, Op::value_size>(tiles.v[stage], length - key, wanted,
                                            [&](int row) { return op.v(slot, kv, key + row); });
    }
    commit_copies();
  };
  const int fresh = Op::early ? op.batches() : 0;
  int late_stage = -1;  // the last that holds some of them
#pragma unroll 1
  for (int stage = 0, key = first_key; stage < Stages; ++stage, key += stride) {
    request(stage, key, fresh);
    if (key < length && length - fresh < key + BK) late_stage = stage;
  }
  if constexpr (Op::early) wait_for_producer();

  request_rows<threads, Op::head_size>(
      tiles.q, group, [](int) { return true; }, [&](int row) { return op.q(b, kv * group + row); });
#pragma unroll 1
  for (int stage = late_stage; Op::early && stage >= 0; --stage) {
    const int key = first_key + stage * stride;
    if (key + BK <= length - fresh) break;
    const Span late{max(length - fresh - key, 0), min(length - key, BK)};
    request_span<threads, Op::head_size>(tiles.k[stage], late,
                                         [&](int row) { return op.k(slot, kv, key + row); });
    request_span<threads, Op::value_size>(tiles.v[stage], late,
                                          [&](int row) { return op.v(slot, kv, key + row); });
  }
  commit_copies();

  const auto start = [&](int row) {
    return first_softmax(op, kv * group + min(row, group - 1), warp == 0 && first_key == begin);
  };
  Softmax softmax[2] = {start(query), start(query + 8)};
  Accumulator sums[value / 8] = {};
#pragma unroll 1
  for (int key = first_key, stage = 0; key < length; key += stride, stage = (stage + 1) % Stages) {
    key == first_key ? wait_for_copies<0>() : wait_for_copies<Stages - 1>();
    __syncthreads();
    if (key == first_key) shrink_queries<threads, Op::shrink>(tiles.q);
    Accumulator scores[2] = {};
    add_dots(scores, tiles.q, 0, tiles.k[stage], 16 * warp);
#pragma unroll
    for (int index = 0; index < 4 * halves; ++index) {
      const int n = index / 2 % 2, e = index / 4 * 2 + index % 2;
      const int h = kv * group + min(query + e / 2 * 8, group - 1);
      const int j = key + 16 * warp + threadIdx.x % 4 * 2 + 8 * n + e % 2;
      const float score = op.score(b, h, min(j, length - 1), scores[n][e]);
      scores[n][e] = j < length ? score : -infinity<float>();
    }
#pragma unroll
    for (int r = 0; r < halves; ++r) advance_softmax(softmax[r], r, scores, sums);
    add_values(sums, scores, tiles.v[stage], 16 * warp);
    __syncthreads();
    request(stage, key + Stages * stride, 0);
  }
  if (first_key >= length) {  // The results must not overwrite the tiles while q is on its way.
    wait_for_copies<0>();
    __syncthreads();
  }

#pragma unroll
  for (int r = 0; r < halves; ++r) {
    softmax[r].total = team_reduce<4>(softmax[r].total, Sum{});
    if (query + 8 * r >= group) continue;
    if (threadIdx.x % 4 == 0) results.softmaxes[warp][query + 8 * r] = softmax[r];
#pragma unroll
    for (int d = 0; d < Op::value_size / 8; ++d) {
      store_lanes<2>(&results.sums[warp][query + 8 * r][8 * d + threadIdx.x % 4 * 2],
                     {sums[d][2 * r], sums[d][2 * r + 1]});
    }
  }
  __syncthreads();
#pragma unroll
  for (int first = 0; first < pairs; first += threads) {
    const uint32_t pair = first + threadIdx.x % threads, h = pair / row_pairs;
    if (pair >= pairs) break;
    results.block[pair] = merge_attended<Warps>([&](int w) {
      return Attended{results.softmaxes[w][h],
                      load_lanes<2>(&results.sums[w][h][pair % row_pairs * 2])};
    });
  }

  // From here on, each block of a cluster has its own share of the columns.
  constexpr int share = ceil_div(pairs, Blocks);
  const int first_pair = rank * share + threadIdx.x, end_pair = min(int(rank + 1) * share, pairs);
  const auto finish = [&](uint32_t pair, const Attended& all) {
    // The peak alone weighs 1, so the floor only matters when every score is -inf.
    const float scale = __fdividef(1.0f, maximum(all.softmax.total, 1.0f));
    const int h = kv * group + pair / row_pairs, d = pair % row_pairs * 2;
    Lanes<float, 2> result{all.sums[0] * scale, all.sums[1] * scale};
    if (!is_finite(result) && all.softmax.total > 0)
      result = redo_decoded_pair(op, b, h, d, length);
    op.store(b, h, d, result);
  };
  Workspace* workspace = reinterpret_cast<Workspace*>(op.workspace());
  const auto result = [&](int c, int pair) -> Attended& {
    return workspace->results()[(problem * Clusters + c) * pairs + pair];
  };
  const bool alone = clusters <= 1;
  if constexpr (Blocks > 1) sync_cluster();
#pragma unroll 1
  for (int pair = first_pair; pair < end_pair; pair += threads) {
    const Attended all = merge_attended<Blocks>([&](int other) {
      if constexpr (Blocks > 1) return *in_block(&results.block[pair], other);
      return results.block[pair];
    });
    alone ? finish(pair, all) : void(result(cluster, pair) = all);
  }
  if constexpr (Blocks > 1) leave_cluster();
  if (alone || !arrives_last(&workspace->arrivals[problem * Blocks + rank], clusters)) return;

#pragma unroll 1
  for (int pair = first_pair; pair < end_pair; pair += threads) {
    Attended all = no_keys();
#pragma unroll 1
    for (int first = 0; first < clusters; first += 8) {
      all = merge_attended<9>([&](int i) {
        return i == 8 ? all : first + i < clusters ? result(first + i, pair) : no_keys();
      });
    }
    finish(pair, all);
  }
}

}  // namespace fl
