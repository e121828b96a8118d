// Helpers on a span's four scale bytes, which are held in one word.
#pragma once

#include "common/mxfp8.cuh"
#include "common/warp.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::sm90 {

// A mask of the scale bytes that lie within the `k` values that are left. The rest are padding, which may
// hold anything.
__device__ __forceinline__ uint32_t live_scales(int k) {
  return ~0u >> 8 * (uint32_t(max(mxfp8::kSpan - k, 0)) / mxfp8::kBlock);
}

// A byte is zero where that block's scale is the first block's.
__device__ __forceinline__ uint32_t differences(uint32_t scales) {
  return scales ^ __byte_perm(scales, 0, 0);
}

__device__ __forceinline__ uint32_t largest_scale(uint32_t scales) {
  return max(max(scales & 0xFF, scales >> 8 & 0xFF), max(scales >> 16 & 0xFF, scales >> 24));
}

// Rebases rows of codes in shared memory, one after another. Each lane gives the four scales of its own row,
// and `pending` has a bit for each lane whose row needs it. Returns the largest of this lane's scales.
__device__ __forceinline__ uint32_t rebase(uint4* smem_rows, uint32_t scales, uint32_t pending) {
  const int lane = lane_index();
  const uint32_t top = largest_scale(scales), shifts = top * 0x01010101u - scales;
  for (; pending != 0; pending &= pending - 1) {
    const int smem_row = __ffs(pending) - 1;
    uint32_t& codes = reinterpret_cast<uint32_t*>(smem_rows + swizzled(smem_row, lane / 4))[lane % 4];
    codes = e4m3::halve(codes, __shfl_sync(kWholeWarp, shifts, smem_row) >> (lane & 24) & 0xFF);
  }
  return top;
}

}  // namespace prime_kernels::gemm::sm90
