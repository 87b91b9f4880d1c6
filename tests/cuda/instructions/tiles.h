// The product that mma and wgmma are made of: 16 x 16 times 16 x 8, summed in float32.
#pragma once

#include "instructions/lanewise.h"

namespace emulator {

using Left = float[16][16];  // row, depth
using Right = float[16][8];  // depth, column

// Each of four registers has a lane's element of rows lane / 4 and 8 further, by columns
// lane % 4 * 2 and 1 further. `from` is null to start from zero.
inline void multiply(Warp& w, const Left& a, const Right& b, const Operand* from,
                     const Operand* to) {
  float sums[16][8];
  for (int row = 0; row < 16; ++row) {
    __m256 sum{};
    for (int k = 0; k < 16; ++k) {
      sum = _mm256_fmadd_ps(_mm256_set1_ps(a[row][k]), _mm256_loadu_ps(b[k]), sum);
    }
    _mm256_storeu_ps(sums[row], sum);
  }
  float results[4][32];
  for (int n = 0; n < 4; ++n) {
    const float* products = sums[n / 2 * 8] + n % 2;
    for (int lane = 0; lane < 32; ++lane) results[n][lane] = products[2 * lane];
    if (!from) continue;
    const float* old = w.lanes<float>(from[n]);
    for (int lane = 0; lane < 32; ++lane) results[n][lane] += old[lane];
  }
  for (int n = 0; n < 4; ++n) w.write(to[n], results[n], kAllLanes);
}

// A product in e4m3 has the same bytes in the same places, and is twice as deep. It runs as two: on
// the even bytes, and on the odd ones.
template <int Which>
struct E4m3Bytes {
  static constexpr int which = Which;
};

template <class H>
void widen_eight(const void* from, float* to) {
  if constexpr (requires { H::which; }) {
    const auto* bytes = static_cast<const uint8_t*>(from) + H::which;
    for (int i = 0; i < 8; ++i) to[i] = E4m3::widen(bytes[2 * i]);
    return;
  }
  const __m128i bits = _mm_loadu_si128(static_cast<const __m128i*>(from));
  _mm256_storeu_ps(to, std::is_same_v<H, Half> ? _mm256_cvtph_ps(bits)
                                               : _mm256_castsi256_ps(_mm256_slli_epi32(
                                                     _mm256_cvtepu16_epi32(bits), 16)));
}

// Four registers, each an 8 x 8 quarter, in column-major order.
template <class H>
void read_left(Warp& w, const Operand* quarters, Left& a) {
  for (int n = 0; n < 4; ++n) {
    const auto& quarter = *w.lanes<uint16_t[8][8]>(quarters[n]);
    for (int row = 0; row < 8; ++row) widen_eight<H>(quarter[row], &a[n % 2 * 8 + row][n / 2 * 8]);
  }
}

// The matrix instructions need all 32 lanes.
inline bool whole_warp(Warp& w, Mask mask) {
  if (w.live != kAllLanes)
    w.fail(*Lanes{mask}, "some lanes of the warp have exited, or never were");
  return w.gathers(mask);
}

}  // namespace emulator
