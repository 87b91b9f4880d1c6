// Streaming constants from memory: the copy engine where there is one, cp.async before sm_90.
#pragma once

#include "barriers.cuh"

namespace fl {

// One warp's copies into a ring of `Stages` slots. It lies in shared memory, and the whole warp
// makes every call, with the same arguments. Addresses and sizes are multiples of 16 bytes.
//
// Turn t fills slot t % Stages with any number of copies and one commit. The warp commits `Stages`
// turns before its first wait, and one more after each, even if they are empty. What it reads
// leaves L2 first. If a turn has `Others`, it also waits for the warp's own calls of copy_async.
template <int Stages>
struct Stream {
  Barrier barriers[Stages];

#if __CUDA_ARCH__ >= 900
  FL_INLINE void open() {
    if (leads()) open_all(barriers, 1);
    __syncwarp();
  }

  FL_INLINE void copy(uint32_t turn, char* to, const char* from, int bytes) {
    if (!leads()) return;
    barriers[turn % Stages].expect(bytes);
    barriers[turn % Stages].template copy_bulk<true>(to, from, bytes);
  }

  // Brings bytes for which the ring has no room yet as far as L2.
  FL_INLINE void prefetch(const char* from, int bytes) {
    if (leads()) prefetch_bulk(from, bytes);
  }

  template <bool Others = false>
  FL_INLINE void commit(uint32_t turn) {
    if (leads()) barriers[turn % Stages].arrive();
    if constexpr (Others) commit_copies();
  }

  template <bool Others = false>
  FL_INLINE void wait(uint32_t turn) {
    barriers[turn % Stages].wait(turn / Stages);
    if constexpr (Others) wait_for_copies<Stages - 1>(), __syncwarp();
  }

 private:
  static FL_INLINE bool leads() { return threadIdx.x % 32 == 0; }
#else
  FL_INLINE void open() {}

  FL_INLINE void copy(uint32_t, char* to, const char* from, int bytes) {
    for (int i = threadIdx.x % 32 * 16; i < bytes; i += 512) copy_async(to + i, from + i, false);
  }

  FL_INLINE void prefetch(const char*, int) {}

  template <bool Others = false>
  FL_INLINE void commit(uint32_t) {
    commit_copies();
  }

  template <bool Others = false>
  FL_INLINE void wait(uint32_t) {
    wait_for_copies<Stages - 1>();
    __syncwarp();
  }
#endif
};

}  // namespace fl
