// Quantizes to MXFP8 where several lanes share each block. A lane holds 4 * kWords consecutive values, and
// all lanes of the warp must call each function. mxfp8_slabs.cuh is the faster code for large operands.
#pragma once

#include "abi/quantize.h"
#include "common/mxfp8.cuh"
#include "common/warp.cuh"
#include "quantize/sixteen.cuh"

namespace prime_kernels::mxfp8 {

// The number of lanes that share a block when each holds sixteen values.
constexpr int kBlockLanes = kBlock / Sixteen::kValues;

// Rebases the span to its largest scale (see common/mxfp8.cuh). A span is left as it is if it has a NaN
// scale, or if the mode is PK_REBASE_LOSSLESS and any of its codes would be rounded.
template <int kWords>
__device__ __forceinline__ void rebase(uint32_t (&codes)[kWords], uint32_t& scale, PkRebase mode) {
  constexpr int kLanes = kSpan / (4 * kWords);
  const uint32_t top = largest_among_lanes<kLanes>(scale);
  uint32_t lowered[kWords];
  bool refused = top == e8m0::kNan;
#pragma unroll
  for (int i = 0; i < kWords; ++i) lowered[i] = e4m3::halve(codes[i], top - scale);
  if (mode == PK_REBASE_LOSSLESS) {
    refused |= scale != 0 && top - scale > kMostExactHalvings;
#pragma unroll
    for (int i = 0; i < kWords; ++i) refused |= !e4m3::is_halved_exactly(codes[i], top - scale, lowered[i]);
    refused =
        __ballot_sync(kWholeWarp, refused) >> (lane_index() & -kLanes) & kWholeWarp >> (kWarpSize - kLanes);
  }
  if (refused) return;
#pragma unroll
  for (int i = 0; i < kWords; ++i) codes[i] = lowered[i];
  scale = top;
}

// Returns a block's scale byte, given the FP32 bits of its amax.
__device__ __forceinline__ uint32_t block_scale(uint32_t largest, bool inf_is_nan) {
  const uint32_t scale = e8m0::for_largest(largest);
  // No finite amax gets the largest finite scale, so that scale identifies an Inf.
  return inf_is_nan && scale == e8m0::kNan - 1 ? e8m0::kNan : scale;
}

// Quantizes the lane's BF16 pairs into `codes`, rebases them as the recipe says, and returns the block's
// scale.
template <int kWords>
__device__ __forceinline__ uint32_t quantize(uint32_t (&codes)[kWords], const uint32_t (&pairs)[2 * kWords],
                                             const PkMxfp8Recipe& recipe) {
  const float largest = bf16x2::largest_magnitude<bf16x2::Nan::kKeep>(pairs);
  uint32_t scale =
      block_scale(largest_among_lanes<kBlock / (4 * kWords)>(__float_as_uint(largest)), recipe.inf_is_nan);
  const float factor = e8m0::encode_factor(scale);
#pragma unroll
  for (int i = 0; i < kWords; ++i) {
    const float x[] = {bf16x2::low(pairs[2 * i]), bf16x2::high(pairs[2 * i]), bf16x2::low(pairs[2 * i + 1]),
                       bf16x2::high(pairs[2 * i + 1])};
    codes[i] = e4m3::encode_scaled(x, factor);
  }
  if (recipe.rebase != PK_REBASE_NEVER) rebase(codes, scale, recipe.rebase);
  return scale;
}

}  // namespace prime_kernels::mxfp8
