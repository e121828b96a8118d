// Helpers for MXFP8 spans on the FP8 tensor cores. A span is four consecutive blocks of a row, or 128 values,
// and one word holds its four scale bytes. To rebase a span is to give all four blocks the largest of their
// scales, and to halve their codes to match.
#pragma once

#include "common/mxfp8.cuh"
#include "common/warp.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::sm90 {

// Returns a mask of the span's scale bytes whose blocks lie within the `k` values that are left of the row.
// The other bytes are padding, which may hold anything.
__device__ __forceinline__ uint32_t live_scales(int k) {
  return ~0u >> 8 * (uint32_t(max(mxfp8::kSpan - k, 0)) / mxfp8::kBlock);
}

// Byte i of the result is zero if block i has the same scale as block 0.
__device__ __forceinline__ uint32_t differences(uint32_t scales) {
  return scales ^ __byte_perm(scales, 0, 0);
}

__device__ __forceinline__ uint32_t largest_scale(uint32_t scales) {
  return max(max(scales & 0xFF, scales >> 8 & 0xFF), max(scales >> 16 & 0xFF, scales >> 24));
}

// Rebases up to 32 rows of codes in shared memory. The whole warp works on one row at a time. Lane i passes
// the four scales of row i, and bit i of `pending` says whether that row needs rebasing. Returns the largest
// of this lane's scales, which is its row's scale from then on.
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
