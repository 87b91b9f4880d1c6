// The matrix instructions of sm_90, which four warps issue together on operands in shared memory.
#pragma once

#include "barriers.cuh"

namespace fl {

// A swizzle goes by the bits of an address, so its tiles start where its pattern does.
FL_INLINE void* swizzle_aligned_shared() {
  extern __shared__ __align__(1024) char aligned_bytes[];
  return __cvta_shared_to_generic(uniform(shared_address(aligned_bytes)));
}

// Where a matrix of 64 columns lies. Each 8 of its rows take 1024 bytes.
struct Descriptor {
  uint64_t bits;
  int step;  // to the next 16 columns, in units of 16 bytes

  // Rows of a Tile.
  static FL_INLINE Descriptor swizzled(const void* first) { return {of(first, 1) | 1ull << 62, 2}; }

  // Blocks of 8 x 8, each contiguous, in row-major order.
  static FL_INLINE Descriptor in_blocks(const void* first) { return {of(first, 8), 16}; }

  // A Tile whose rows are the depth. Each further 64 columns are a Tile `apart` bytes on.
  static FL_INLINE Descriptor transposed(const void* first, uint32_t apart) {
    return {of(first, apart / 16) | 1ull << 62, 128};
  }

  FL_INLINE uint64_t at(int row, int column) const { return bits + row * 8 + column / 16 * step; }

 private:
  static FL_INLINE uint64_t of(const void* first, uint32_t across) {
    return 64ull << 32 | across << 16 | (shared_address(first) >> 4 & 0x3fff);
  }
};

// A warpgroup's threads keep `Count` registers each, and another's may then take the rest.
template <int Count>
FL_INLINE void release_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
FL_INLINE void acquire_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

// After a barrier. Operands that copy_async has brought need a proxy fence. It only acquires: a
// full one would wait for all of this thread's loads and stores.
template <bool ByCopyEngine = false>
FL_INLINE void begin_products() {
  if constexpr (!ByCopyEngine) {
#if FL_HAS_SHARED_FENCES
    asm volatile("fence.proxy.async::generic.acquire.sync_restrict::shared::cluster.cluster;" ::
                     : "memory");
#else
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
  }
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

FL_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all of this warp's committed groups of products but the last `Pending`.
template <int Pending>
FL_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The compiler takes a product for finished once it is issued. This keeps uses of `c` in place.
template <int N>
FL_INLINE void pin(Accumulator (&c)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+f"(c[i / 4][i % 4])::"memory");
}

template <int N>
FL_INLINE void pin(Fragment (&a)[N]) {
#pragma unroll
  for (int i = 0; i < 4 * N; ++i) asm volatile("" : "+r"(a[i / 4][i % 4])::"memory");
}

template <int M, int N>
FL_INLINE void pin(Accumulator (&c)[M][N]) {
#pragma unroll
  for (int m = 0; m < M; ++m) pin(c[m]);
}

// The instruction names each register, so these list all but the first, for each width.
// clang-format off
#define FL_16(X) X(1) X(2) X(3) X(4) X(5) X(6) X(7)
#define FL_24(X) FL_16(X) X(8) X(9) X(10) X(11)
#define FL_32(X) FL_24(X) X(12) X(13) X(14) X(15)
#define FL_40(X) FL_32(X) X(16) X(17) X(18) X(19)
#define FL_48(X) FL_40(X) X(20) X(21) X(22) X(23)
#define FL_64(X) FL_48(X) X(24) X(25) X(26) X(27) X(28) X(29) X(30) X(31)
#define FL_80(X) FL_64(X) X(32) X(33) X(34) X(35) X(36) X(37) X(38) X(39)
#define FL_96(X) FL_80(X) X(40) X(41) X(42) X(43) X(44) X(45) X(46) X(47)
#define FL_128(X) FL_96(X) X(48) X(49) X(50) X(51) X(52) X(53) X(54) X(55)                         \
  X(56) X(57) X(58) X(59) X(60) X(61) X(62) X(63)
#define FL_192(X) FL_128(X) X(64) X(65) X(66) X(67) X(68) X(69) X(70) X(71)                        \
  X(72) X(73) X(74) X(75) X(76) X(77) X(78) X(79) X(80) X(81) X(82) X(83) X(84) X(85) X(86) X(87)  \
  X(88) X(89) X(90) X(91) X(92) X(93) X(94) X(95)
#define FL_256(X) FL_192(X) X(96) X(97) X(98) X(99) X(100) X(101) X(102) X(103)                    \
  X(104) X(105) X(106) X(107) X(108) X(109) X(110) X(111) X(112) X(113) X(114) X(115)              \
  X(116) X(117) X(118) X(119) X(120) X(121) X(122) X(123) X(124) X(125) X(126) X(127)

#define FL_NAME(i) ", %" #i
#define FL_REGISTER(i) , "+f"(c[i / 4][i % 4])
#define FL_ISSUE(n, k, type, operands, adds, rest, ...)                                            \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, " adds ", 0; "                                      \
               "wgmma.mma_async.sync.aligned.m64n" #n "k" #k ".f32." type "." type                 \
               " {%0" FL_##n(FL_NAME) "}, " operands ", p, 1, 1" rest "; }"                        \
               : "+f"(c[0][0]) FL_##n(FL_REGISTER) : __VA_ARGS__)
#define FL_TYPED(n, ...)                                                                           \
  if constexpr (same<T, half>) FL_ISSUE(n, 16, "f16", __VA_ARGS__);                                \
  else FL_ISSUE(n, 16, "bf16", __VA_ARGS__)
#define FL_WIDTH(n, p0, p1, p2)                                                                    \
  template <class T>                                                                               \
  FL_INLINE void start_product(Accumulator (&c)[n / 8], uint64_t a, uint64_t b, int adds = 1) {    \
    FL_TYPED(n, "%" #p0 ", %" #p1, "%" #p2, ", 0, 0", "l"(a), "l"(b), "r"(adds));                  \
  }
#define FL_HELD_WIDTH(n, p0, p1, p2, p3, p4, p5)                                                   \
  FL_WIDTH(n, p0, p1, p2)                                                                          \
  template <class T, bool Transposed = true>                                                       \
  FL_INLINE void start_product(Accumulator (&c)[n / 8], const Fragment& a, uint64_t b) {           \
    FL_TYPED(n, "{%" #p0 ", %" #p1 ", %" #p2 ", %" #p3 "}, %" #p4, "1", ", %" #p5, "r"(a[0]),      \
             "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(Transposed)));                       \
  }                                                                                                \
  FL_INLINE void start_e4m3_product(Accumulator (&c)[n / 8], const Fragment& a, uint64_t b,        \
                                    int adds) {                                                    \
    FL_ISSUE(n, 32, "e4m3", "{%" #p0 ", %" #p1 ", %" #p2 ", %" #p3 "}, %" #p4, "%" #p5, "",        \
             "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds));                       \
  }

// start_product: c = a b', plus c if it `adds`, for a of 64 x 16 and b of n x 16. Each warp has 16
// of the rows. At some widths, a warp may hold its rows of `a`, and b may then be `Transposed`.
// Such a fragment serves once: one that a loop kept from turn to turn has given wrong sums.
// In e4m3 the same bytes are 32 deep.
FL_WIDTH(16, 8, 9, 10)
FL_WIDTH(24, 12, 13, 14)
FL_HELD_WIDTH(32, 16, 17, 18, 19, 20, 21)
FL_WIDTH(40, 20, 21, 22)
FL_WIDTH(48, 24, 25, 26)
FL_HELD_WIDTH(64, 32, 33, 34, 35, 36, 37)
FL_HELD_WIDTH(80, 40, 41, 42, 43, 44, 45)
FL_HELD_WIDTH(96, 48, 49, 50, 51, 52, 53)
FL_HELD_WIDTH(128, 64, 65, 66, 67, 68, 69)
FL_HELD_WIDTH(192, 96, 97, 98, 99, 100, 101)
FL_HELD_WIDTH(256, 128, 129, 130, 131, 132, 133)
// clang-format on

}  // namespace fl
