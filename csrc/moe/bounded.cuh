// Writing an activation: in BF16, or in NVFP4 under a bound that stands for each row's largest magnitude.
#pragma once

#include "common/uncovered.cuh"
#include "moe/vector.cuh"
#include "quantize/nvfp4_recipe.cuh"

namespace prime_kernels::moe {

__device__ __forceinline__ void quantize_bounded(const PkActivationStep& step, int row, int column, bool live,
                                                 const Vector& values) {
  const PkBounded& out = step.bounded;
  const uint32_t bound = __ldg(static_cast<const uint16_t*>(out.bounds) + (out.per_row && live ? row : 0));
  const nvfp4::Maximum maximum{bf16x2::magnitude(bound << 16)};
  const nvfp4::Quantizer<nvfp4::Role::kActivations, PK_FLASHINFER, false> quantizer(maximum);
  const float largest = __uint_as_float(
      largest_among_lanes<2>(__float_as_uint(bf16x2::largest_magnitude<bf16x2::Nan::kKeep>(values.pairs))));
  uint2 quantized = quantizer.quantize_half(values.pairs, largest);
  // The row's own scale cannot tell of NaN or Inf.
  if (!isfinite(largest)) quantized = {0, e4m3::kNan};
  if (!live) return;
  const uint32_t blocks = uint32_t(step.width) / nvfp4::kBlock, half = uint32_t(column) / kVectorValues;
  static_cast<uint32_t*>(step.out)[uint64_t(row) * (2 * blocks) + half] = quantized.x;
  uint8_t* scales = out.block_scales + scale_layout::row_offset(row, blocks);
  // Both halves have the same.
  scales[scale_layout::block_offset(half / 2)] = quantized.y;
  if (column > 0) return;
  out.global_scales[row] = isfinite(maximum.largest()) ? quantizer.global_scale() : nvfp4::nan_scale();
  nvfp4::zero_padding_blocks(scales, blocks);
}

// Whole warps call this, each two lanes on consecutive columns of a row. Only those that are `live` write.
__device__ __forceinline__ void write_activated(const PkActivationStep& step, int row, int column, bool live,
                                                const Vector& values) {
  if (step.bounded.bounds) return quantize_bounded(step, row, column, live, values);
  if (live) values.store(step.out, int64_t(row) * step.width + column);
}

}  // namespace prime_kernels::moe
