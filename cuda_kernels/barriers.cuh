// sm_90's barriers in shared memory, and the copy engine, which reports to them.
#pragma once

#include "instructions.cuh"

namespace fl {

// Weights that are read `Once` would otherwise push the code, the activations and the KV cache out
// of L2.
template <bool Once>
FL_INLINE uint64_t cache_policy() {
  uint64_t made;
  if constexpr (Once) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(made));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(made));
  }
  return made;
}

// Brings a multiple of 16 aligned bytes as far as L2, to be read once.
FL_INLINE void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               :
               : "l"(from), "r"(bytes), "l"(cache_policy<true>())
               : "memory");
}

// A kernel's parameter that describes matrices to the copy engine. docs/format.md has its fields.
struct alignas(64) TensorMap {
  uint64_t opaque[16];

  FL_INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// A phase is over when all the arrivals have come, and all the bytes that it expects.
struct Barrier {
  uint64_t state;

  FL_INLINE void open(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  FL_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives once this thread's copy_async calls have landed, and does not wait for that.
  FL_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  FL_INLINE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared.b64 [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  FL_INLINE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Writes 2 or 4 floats to another block of the cluster, whose own barrier expects them.
  template <int N>
  FL_INLINE void send(uint32_t rank, float* to, const float* x) {
    uint32_t target = shared_address(to), barrier = address();
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(target) : "r"(rank));
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(barrier) : "r"(rank));
#define FL_SEND "st.async.shared::cluster.mbarrier::complete_tx::bytes"
    if constexpr (N == 2) {
      asm volatile(FL_SEND ".v2.f32 [%0], {%2, %3}, [%1];"
                   :
                   : "r"(target), "r"(barrier), "f"(x[0]), "f"(x[1])
                   : "memory");
    } else {
      asm volatile(FL_SEND ".v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                   :
                   : "r"(target), "r"(barrier), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3])
                   : "memory");
    }
#undef FL_SEND
  }

  // Of a multiple of 16 aligned bytes, which the barrier expects. On sm_120, a copy to the
  // cluster's memory calls the driver, which reserves gigabytes of stack. The other form needs
  // CUDA 12.8.
  template <bool Once>
  FL_INLINE void copy_bulk(void* to, const void* from, int bytes) {
    asm volatile(
#if __CUDA_ARCH__ >= 1000
        "cp.async.bulk.shared::cta"
#else
        "cp.async.bulk.shared::cluster"
#endif
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
        :
        : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(address()), "l"(cache_policy<Once>())
        : "memory");
  }

  // A box of the matrix that begins at `start`, swizzled, with zeros outside the matrix.
  FL_INLINE void copy_box(void* to, const TensorMap& map, int start, int row, int column) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
        "[%0], [%1, {%2, %3, %4}], [%5];"
        :
        : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(start), "r"(address())
        : "memory");
  }

  // For the end of the current phase, or of the one before it. They are counted from 0.
  FL_INLINE void wait(uint32_t phase) {
    int done;
    do {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
          : "=r"(done)
          : "r"(address()), "r"(phase % 2)
          : "memory");
    } while (!done);
  }

 private:
  FL_INLINE uint32_t address() { return shared_address(this); }
};

// By one thread, before a barrier for the others. The fence is for the copy engine.
template <int N>
FL_INLINE void open_all(Barrier (&barriers)[N], int arrivals) {
#pragma unroll
  for (int i = 0; i < N; ++i) barriers[i].open(arrivals);
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace fl
