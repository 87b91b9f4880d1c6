// What is too old to run programs. Each of these throws an Error that says what to do about it.
#pragma once

namespace fuseline::cuda {

// A driver that is absent passes.
void check_driver();

// A driver for CUDA 12 refuses what NVRTC 13 builds, so it needs NVRTC 12.
void check_compiler();

void check_card(int ordinal);

}  // namespace fuseline::cuda
