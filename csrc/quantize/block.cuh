// Sixteen BF16 values in registers, their largest magnitude, and where their quantized form goes.
#pragma once

#include "common/nvfp4.cuh"
#include "common/warp.cuh"

namespace prime_kernels::nvfp4 {

struct Block {
  uint32_t pairs[kBlock / 2];

  // `index` counts blocks from the start of a tensor.
  template <bool kLastUse = false>
  static __device__ __forceinline__ Block load(const void* tensor, int64_t index) {
    const uint4* source = static_cast<const uint4*>(tensor) + 2 * index;
    const uint4 a = kLastUse ? __ldcs(source) : __ldg(source);
    const uint4 b = kLastUse ? __ldcs(source + 1) : __ldg(source + 1);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  __device__ __forceinline__ float operator[](int i) const {
    return i % 2 == 0 ? bf16x2::low(pairs[i / 2]) : bf16x2::high(pairs[i / 2]);
  }

  template <uint32_t (*kMax)(uint32_t, uint32_t)>
  __device__ __forceinline__ float largest_by() const {
    uint32_t largest = bf16x2::magnitude(pairs[0]);
#pragma unroll
    for (int i = 1; i < kBlock / 2; ++i) largest = kMax(largest, bf16x2::magnitude(pairs[i]));
    return bf16x2::high(kMax(largest, largest << 16));
  }
};

// The largest magnitude of many blocks, skipping NaN, and whether there was a NaN. One BF16 pair holds
// both, so one shuffle and one maximum merge both.
class Maximum {
 public:
  // Returns the block's own largest magnitude, which is NaN only if all of it is.
  __device__ __forceinline__ float include(const Block& block) {
    float largest = block.largest_by<bf16x2::max_keeping_nan>();
    if (isnan(largest)) {
      bits_ |= 1;
      largest = block.largest_by<bf16x2::max_skipping_nan>();
    }
    merge({__float_as_uint(largest)});
    return largest;
  }

  __device__ __forceinline__ void merge(Maximum other) { bits_ = bf16x2::max_skipping_nan(bits_, other.bits_); }

  // Merges within each aligned run of `lanes` lanes, a power of two.
  __device__ __forceinline__ void merge_lanes(int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < lanes) merge({__shfl_xor_sync(kWholeWarp, bits_, distance)});
    }
  }

  __device__ float largest() const { return bf16x2::high(bits_); }
  __device__ bool has_nan() const { return bits_ & 1; }

  uint32_t bits_;
};

// The global scale of a row that holds NaN, with the same bits as on the CPU.
__device__ __forceinline__ float nan_scale() { return __uint_as_float(0x7FFFFFFFu); }

// Stores the scale of `block`, and after a row's last block the zeros that pad the row.
__device__ __forceinline__ void store_scale(uint8_t* row_scales, int block, int blocks, uint32_t scale) {
  uint8_t* target = row_scales + scale_layout::block_offset(block);
  *target = scale;
  // A row has an even number of blocks, so two are missing or none.
  if (block == blocks - 1 && blocks % scale_layout::kTileBlocks != 0) target[1] = target[2] = 0;
}

// Zeroes the scales of the rows from `first_row` to the end of its tile. The whole thread block calls this.
__device__ __forceinline__ void zero_padding_rows(uint8_t* scales, int first_row, int blocks) {
  const int rows = scale_layout::padded_rows(first_row) - first_row;
  for (int i = threadIdx.x; i < rows * ceil_div(blocks, scale_layout::kTileBlocks); i += blockDim.x) {
    const int64_t offset =
        scale_layout::row_offset(first_row + i % rows, blocks) + i / rows * scale_layout::kTileBytes;
    *reinterpret_cast<uint32_t*>(scales + offset) = 0;
  }
}

}  // namespace prime_kernels::nvfp4
