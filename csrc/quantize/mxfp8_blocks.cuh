// Quantizing a GEMM's operand to MXFP8, with sixteen values to a lane.
#pragma once

#include "common/mxfp8.cuh"
#include "common/warp.cuh"
#include "quantize/sixteen.cuh"

namespace prime_kernels::mxfp8 {

constexpr int kSpanLanes = kSpan / Sixteen::kValues;
constexpr int kBlockLanes = kBlock / Sixteen::kValues;

// Gives the span its largest scale, if the mode allows. All lanes of the warp call this.
__device__ __forceinline__ void rebase(uint32_t (&codes)[4], uint32_t& scale, PkRebase mode) {
  const uint32_t top = largest_among_lanes<kSpanLanes>(scale);
  uint32_t lowered[4];
  bool refused = top == e8m0::kNan;
#pragma unroll
  for (int i = 0; i < 4; ++i) lowered[i] = e4m3::halve(codes[i], top - scale);
  if (mode == PK_REBASE_LOSSLESS) {
#pragma unroll
    for (int i = 0; i < 4; ++i) refused |= !e4m3::is_halved_exactly(codes[i], top - scale, lowered[i]);
    refused = __ballot_sync(kWholeWarp, refused) >> (lane_index() & -kSpanLanes) & ((1 << kSpanLanes) - 1);
  }
  if (refused) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) codes[i] = lowered[i];
  scale = top;
}

// Returns the block's scale. All lanes of the warp call this.
__device__ __forceinline__ uint32_t quantize(uint32_t (&codes)[4], const Sixteen& values,
                                             const PkMxfp8Recipe& recipe) {
  const float largest = values.largest<bf16x2::Nan::kKeep>();
  uint32_t scale = e8m0::for_largest(largest_among_lanes<kBlockLanes>(__float_as_uint(largest)));
  // Only Inf gives the largest finite scale.
  if (recipe.inf_is_nan && scale == e8m0::kNan - 1) scale = e8m0::kNan;
  const float factor = e8m0::encode_factor(scale);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float x[] = {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]};
    codes[i] = e4m3::encode_scaled(x, factor);
  }
  if (recipe.rebase != PK_REBASE_NEVER) rebase(codes, scale, recipe.rebase);
  return scale;
}

}  // namespace prime_kernels::mxfp8
