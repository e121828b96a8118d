// Interleaved FP8: the layout in which Hopper's FP8 tensor cores get the activations that multiply four-bit
// weights. It holds the values of MXFP8 whose spans have been rebased (see mxfp8.cuh).
//
// In a tensor-core instruction, lane c of a quad supplies the weights at positions 4 c to 4 c + 3 of a K
// step, and the four that lie 16 further on. It is much cheaper for the lane to expand eight consecutive
// weights, which are one word of codes under one scale. The activations' codes are reordered to match: each
// block of 32 holds its four even words first, and then its four odd ones.
//
// As in block FP8, a span's scale is one FP32 value, which lies where MXFP8's four scale bytes would.
#pragma once

#include "common/mxfp8.cuh"
#include "common/warp.cuh"

namespace prime_kernels::interleaved {

// Returns the FP32 bits of a span's scale, given the scale of any of its blocks in the low byte of `byte`. A
// span with a NaN scale was not rebased, but the codes of its NaN block are NaN, so any scale serves.
__device__ __forceinline__ uint32_t span_scale(uint32_t byte) { return __float_as_uint(e8m0::decode(byte)); }

// Reorders a block that one lane holds.
__device__ __forceinline__ void reorder(uint32_t (&words)[mxfp8::kBlock / 4]) {
  const uint32_t moved[] = {words[0], words[2], words[4], words[6], words[1], words[3], words[5], words[7]};
#pragma unroll
  for (int i = 0; i < mxfp8::kBlock / 4; ++i) words[i] = moved[i];
}

// Reorders a block of which two neighbouring lanes hold one half each. The whole warp must call this.
__device__ __forceinline__ uint4 reordered_half(uint4 half) {
  const bool is_second = lane_index() % 2;
  const uint32_t first = __shfl_xor_sync(kWholeWarp, is_second ? half.x : half.y, 1),
                 second = __shfl_xor_sync(kWholeWarp, is_second ? half.z : half.w, 1);
  return is_second ? uint4{first, second, half.y, half.w} : uint4{half.x, half.z, first, second};
}

}  // namespace prime_kernels::interleaved
