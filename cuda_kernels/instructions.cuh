// The PTX that the matrix templates use. Everything else in them is plain CUDA C++.
#pragma once

#include "lanes.cuh"

namespace fl {

// A lane's part of a 16 x 8 product: rows lane / 4 and 8 further, by columns lane % 4 * 2 and 1
// further, in row-major order.
using Accumulator = Lanes<float, 4>;

// A lane's part of four 8 x 8 matrices of 16-bit elements, each laid out like half an Accumulator.
using Fragment = Lanes<uint32_t, 4>;

FL_INLINE char* dynamic_shared() {
  extern __shared__ __align__(128) char bytes[];
  return bytes;
}

// The shuffle tells the compiler that `x` is the same in a warp, and keeps it from computing it
// again.
FL_INLINE uint32_t uniform(uint32_t x) { return __shfl_sync(0xffffffff, x, 0, 32); }

FL_INLINE uint32_t shared_address(const void* p) { return uint32_t(__cvta_generic_to_shared(p)); }

// Starts a copy of 16 bytes to shared memory. With `zeros`, `from` is not read. It is faster to
// bypass L1, unless a warp's copies are `Scattered` over parts of sectors.
template <bool Scattered = false>
FL_INLINE void copy_async(void* to, const void* from, bool zeros) {
#define FL_COPY(cache)                                                 \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async." cache \
               ".shared.global [%0], [%1], 16, p; }"                   \
               :                                                       \
               : "r"(shared_address(to)), "l"(from), "r"(int(zeros))   \
               : "memory")
  if constexpr (Scattered) {
    FL_COPY("ca");
  } else {
    FL_COPY("cg");
  }
#undef FL_COPY
}

FL_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's committed groups of copies but the last `Pending`.
template <int Pending>
FL_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Lanes 8i to 8i + 7 give the rows of matrix i.
FL_INLINE Fragment load_fragment(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

FL_INLINE Fragment load_fragment_transposed(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

// c += a b', for a of 16 x 16 (its quarters in column-major order) and b of 8 x 16.
template <class T>
FL_INLINE void mma(Accumulator& c, const Fragment& a, uint32_t b_left, uint32_t b_right) {
#define FL_MMA(type)                                                             \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right))
  if constexpr (same<T, half>) {
    FL_MMA("f16");
  } else {
    static_assert(same<T, bfloat>, "the matrix units are used for half and bfloat only");
    FL_MMA("bf16");
  }
#undef FL_MMA
}

// The same for a of 16 x 8 and b of 8 x 8, in floats whose last 13 bits are ignored.
FL_INLINE void mma_tf32(Accumulator& c, const Fragment& a, uint32_t b_left, uint32_t b_right) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
}

// The same for a of 16 x 32 and b of 8 x 32, in e4m3. An older card takes each as two of halves.
FL_INLINE void mma_e4m3(Accumulator& c, const Fragment& a, uint32_t b_left, uint32_t b_right) {
#if __CUDA_ARCH__ >= 890
  asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
#else
  Accumulator small = {};
#pragma unroll
  for (int shift = 0; shift < 16; shift += 8) {
    const auto wide = [&](uint32_t x) {
      return x << shift & 0x80008000 | x << shift >> 1 & 0x3f803f80;
    };
    mma<half>(small, {wide(a[0]), wide(a[1]), wide(a[2]), wide(a[3])}, wide(b_left), wide(b_right));
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) c[i] = fmaf(small[i], 0x1p16f, c[i]);
#endif
}

// a b + c on two values of T in each word, rounded once.
template <class T>
FL_INLINE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (same<T, half>) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  } else {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  }
  return a;
}

// x & mask | rest. Given two constants, the compiler would take two instructions.
FL_INLINE uint32_t mask_into(uint32_t x, uint32_t mask, uint32_t rest) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(x) : "r"(mask), "r"(rest));
  return x;
}

// The rest needs sm_90. This is where `p`, in shared memory, lies in another block of the cluster.
template <class T>
FL_INLINE T* in_block(T* p, int rank) {
  asm("mapa.u64 %0, %0, %1;" : "+l"(p) : "r"(rank));
  return p;
}

// Fences of shared memory alone came with CUDA 12.8. The older ones also wait for global memory.
#define FL_HAS_SHARED_FENCES (100 * __CUDACC_VER_MAJOR__ + __CUDACC_VER_MINOR__ >= 1208)

// A barrier for the cluster that publishes shared memory.
FL_INLINE void sync_cluster() {
#if FL_HAS_SHARED_FENCES
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
  asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

template <int Blocks>
FL_INLINE void sync_blocks() {
  if constexpr (Blocks > 1) {
    sync_cluster();
  } else {
    __syncthreads();
  }
}

// Keeps this block's shared memory alive for the others, without waiting for its stores to land.
FL_INLINE void leave_cluster() {
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

}  // namespace fl
