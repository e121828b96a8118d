// Writes an activation's output in BF16 or in NVFP4. An epilogue does not see a whole row and cannot find its
// amax, so for NVFP4 the caller gives a bound to use instead (see PkBounded in abi/epilogue.h).
#pragma once

#include "abi/epilogue.h"
#include "moe/vector.cuh"
#include "quantize/nvfp4_recipe.cuh"

namespace prime_kernels::moe {

class BoundedRow {
 public:
  static __device__ __forceinline__ uint32_t load_bound(const PkEpilogue& epilogue, int row) {
    return __ldg(static_cast<const uint16_t*>(epilogue.bounded.bounds) +
                 (epilogue.bounded.per_row ? row : 0));
  }

  __device__ BoundedRow(const PkEpilogue& epilogue, int row, uint32_t bound)
      : epilogue_(epilogue), row_(row), maximum_{bf16x2::magnitude(bound << 16)}, quantizer_(maximum_) {}

  // Quantizes and stores one or two blocks. `column` must be a multiple of 16 * kCount.
  template <int kCount>
  __device__ __forceinline__ void write(uint32_t column, const Sixteen (&blocks)[kCount]) const {
    struct alignas(sizeof(uint2) * kCount) {
      uint2 of_block[kCount];
    } codes;
    std::conditional_t<kCount == 1, uint8_t, uint16_t> scales = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float largest = blocks[i].template largest<bf16x2::Nan::kKeep>();
      // The global scale comes from the bound and not from the data. So a block that holds NaN or Inf gets a
      // NaN block scale, which keeps the error visible.
      const nvfp4::QuantizedBlock quantized = isfinite(largest) ? quantizer_.quantize(blocks[i], largest)
                                                                : nvfp4::QuantizedBlock{{0, 0}, e4m3::kNan};
      codes.of_block[i] = quantized.codes;
      scales |= quantized.scale << 8 * i;
    }
    const uint32_t row_blocks = uint32_t(epilogue_.width) / nvfp4::kBlock, block = column / nvfp4::kBlock;
    uint8_t* row_scales = epilogue_.bounded.block_scales + scale_layout::row_offset(row_, row_blocks);
    *reinterpret_cast<decltype(codes)*>(static_cast<uint2*>(epilogue_.out) + uint64_t(row_) * row_blocks +
                                        block) = codes;
    *reinterpret_cast<decltype(scales)*>(row_scales + scale_layout::block_offset(block)) = scales;
    if (column > 0) return;
    epilogue_.bounded.global_scales[row_] =
        isfinite(maximum_.largest()) ? quantizer_.global_scale() : nvfp4::nan_scale();
    nvfp4::zero_padding_blocks(row_scales, row_blocks);
  }

 private:
  const PkEpilogue& epilogue_;
  uint32_t row_;
  nvfp4::Maximum maximum_;
  nvfp4::PlainQuantizer<nvfp4::Role::kActivations, PK_FLASHINFER> quantizer_;
};

// Stores eight values of the output if `live` is set. The whole warp must call this. Each pair of lanes must
// hold 16 consecutive columns of one row, which make one NVFP4 block.
__device__ __forceinline__ void write_activated(const PkEpilogue& epilogue, int row, int column, bool live,
                                                const Vector& values) {
  if (!epilogue.bounded.bounds) {
    if (live) values.store(epilogue.out, int64_t(row) * epilogue.width + column);
    return;
  }
  Sixteen block[1];
#pragma unroll
  for (int i = 0; i < kVectorValues / 2; ++i) {
    block[0].pairs[i] = values.pairs[i];
    block[0].pairs[i + kVectorValues / 2] = __shfl_xor_sync(kWholeWarp, values.pairs[i], 1);
  }
  if (live && lane_index() % 2 == 0)
    BoundedRow(epilogue, row, BoundedRow::load_bound(epilogue, row)).write(column, block);
}

}  // namespace prime_kernels::moe
