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

// True in one lane of a whole warp. A copy that another test guards is issued in a loop over lanes.
FL_INLINE bool is_elected() {
  int found;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(found));
  return found;
}

// A kernel's parameter that describes matrices to the copy engine. docs/format.md has its fields.
struct alignas(64) TensorMap {
  uint64_t opaque[16];

  FL_INLINE void prefetch() const { asm volatile("prefetch.tensormap [%0];" ::"l"(this)); }
};

// The same place in the shared memory of that block of the cluster.
FL_INLINE uint32_t address_in(uint32_t rank, const void* place) {
  uint32_t address = shared_address(place);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// A phase is over when all the arrivals have come, and all the bytes that it expects. A copy for
// several `Blocks` of a cluster goes to the same place in each, and reports to each one's barrier.
struct Barrier {
  uint64_t state;

  FL_INLINE void open(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  FL_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // At the same barrier in that block of the cluster.
  FL_INLINE void arrive_in(uint32_t rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in(rank, this))
                 : "memory");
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
    const uint32_t target = address_in(rank, to), barrier = address_in(rank, this);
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
  template <bool Once, int Blocks = 1>
  FL_INLINE void copy_bulk(void* to, const void* from, int bytes) {
#if __CUDA_ARCH__ >= 1000
#define FL_TO "cp.async.bulk.shared::cta"
#else
#define FL_TO "cp.async.bulk.shared::cluster"
#endif
#define FL_COPY(how, mask)                                                       \
  asm volatile(FL_TO ".global.mbarrier::complete_tx::bytes" how                  \
                     ".L2::cache_hint [%0], [%1], %2, [%3], " mask "%4;"         \
               :                                                                 \
               : "r"(shared_address(to)), "l"(from), "r"(bytes), "r"(address()), \
                 "l"(cache_policy<Once>()), "h"(uint16_t((1 << Blocks) - 1))     \
               : "memory")
    if constexpr (Blocks == 1) FL_COPY("", "");
    if constexpr (Blocks > 1) FL_COPY(".multicast::cluster", "%5, ");
#undef FL_COPY
#undef FL_TO
  }

  // A box of the matrix that begins at `start`, swizzled, with zeros outside the matrix.
  template <int Blocks = 1>
  FL_INLINE void copy_box(void* to, const TensorMap& map, int start, int row, int column) {
#define FL_COPY(how, mask)                                                                       \
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes" how \
               " [%0], [%1, {%2, %3, %4}], [%5]" mask ";"                                        \
               :                                                                                 \
               : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(start),          \
                 "r"(address()), "h"(uint16_t((1 << Blocks) - 1))                                \
               : "memory")
    if constexpr (Blocks == 1) FL_COPY("", "");
    if constexpr (Blocks > 1) FL_COPY(".multicast::cluster", ", %6");
#undef FL_COPY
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
