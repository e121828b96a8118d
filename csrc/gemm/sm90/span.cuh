// A span's four scales, in one word, on their way to the FP8 tensor cores.
#pragma once

#include "common/mxfp8.cuh"
#include "common/warp.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::sm90 {

// Masks those within the `depth` that is left. The rest are padding, which may hold anything.
__device__ __forceinline__ uint32_t live_scales(int depth) {
  return ~0u >> 8 * (uint32_t(max(mxfp8::kSpan - depth, 0)) / mxfp8::kBlock);
}

// A byte is zero where that block's scale is the first block's.
__device__ __forceinline__ uint32_t differences(uint32_t scales) {
  return scales ^ __byte_perm(scales, 0, 0);
}

__device__ __forceinline__ uint32_t largest_scale(uint32_t scales) {
  return max(max(scales & 0xFF, scales >> 8 & 0xFF), max(scales >> 16 & 0xFF, scales >> 24));
}

// Rebases the lines of the lanes in `pending`, one after another. Takes the four scales of this lane's line,
// and returns the largest.
__device__ __forceinline__ uint32_t rebase(uint4* lines, uint32_t scales, uint32_t pending) {
  const int lane = lane_index();
  const uint32_t top = largest_scale(scales), shifts = top * 0x01010101u - scales;
  for (; pending != 0; pending &= pending - 1) {
    const int line = __ffs(pending) - 1;
    uint32_t& codes = reinterpret_cast<uint32_t*>(lines + swizzled(line, lane / 4))[lane % 4];
    codes = e4m3::halve(codes, __shfl_sync(kWholeWarp, shifts, line) >> (lane & 24) & 0xFF);
  }
  return top;
}

}  // namespace prime_kernels::gemm::sm90
