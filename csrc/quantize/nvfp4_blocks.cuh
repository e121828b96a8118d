// Helpers that the NVFP4 quantizers share. They hold blocks in registers, find amaxes, and zero the padding
// of the block scales.
#pragma once

#include "abi/quantize.h"
#include "common/nvfp4.cuh"
#include "common/uncovered.cuh"
#include "quantize/sixteen.cuh"

namespace prime_kernels::nvfp4 {

using Block = Sixteen;

constexpr int kHeld = PK_QUANTIZE_BLOCKS_PER_THREAD;

// The blocks that one thread holds, and the amax of each. An amax skips NaN, so it is NaN only if the whole
// block is NaN.
struct HeldBlocks {
  Block blocks[kHeld];
  float largest[kHeld];

  // Fills in `largest`, and returns whether any value is NaN.
  __device__ __forceinline__ bool find_largest() {
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) sum += largest[i] = blocks[i].largest<bf16x2::Nan::kKeep>();
    if (__builtin_expect(!isnan(sum), 1)) return false;
    find_largest_skipping_nan();
    return true;
  }

  __device__ __forceinline__ void find_largest_skipping_nan() {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) largest[i] = blocks[i].largest<bf16x2::Nan::kSkip>();
  }

  // Quantizes the first `count` blocks, and calls `store(i, quantized)` for each. It overwrites `blocks`.
  template <class Quantizer, class Store>
  __device__ __forceinline__ void quantize(const Quantizer& quantizer, int count, Store store) {
#pragma unroll(Quantizer::kUnroll)
    for (int i = 0; i < kHeld; ++i) {
      if (i < count) store(i, quantizer.quantize(blocks[0], largest[0]));
      // The loop may not be fully unrolled, and registers cannot be indexed at run time. So the blocks move
      // down by one, and the next block is always blocks[0].
#pragma unroll
      for (int j = 1; j < kHeld; ++j) blocks[j - 1] = blocks[j], largest[j - 1] = largest[j];
    }
  }
};

// The amax of many blocks, skipping NaN, and whether any value was NaN. The amax is the high half of a BF16
// pair and the flag is the low half, so one shuffle and one maximum merge both.
class Maximum {
 public:
  __device__ __forceinline__ void include(HeldBlocks& held) {
    bits_ |= held.find_largest();
#pragma unroll
    for (float largest : held.largest) merge({__float_as_uint(largest)});
  }

  __device__ __forceinline__ void include(const Block& block) {
    bits_ |= isnan(block.largest<bf16x2::Nan::kKeep>());
    merge({__float_as_uint(block.largest<bf16x2::Nan::kSkip>())});
  }

  __device__ __forceinline__ void merge(Maximum other) {
    bits_ = bf16x2::maximum<bf16x2::Nan::kSkip>(bits_, other.bits_);
  }

  // Merges the maxima within each aligned group of `lanes` lanes. `lanes` must be a power of two.
  __device__ __forceinline__ void merge_lanes(int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < lanes) merge({__shfl_xor_sync(kWholeWarp, bits_, distance)});
    }
  }

  __device__ float largest() const { return bf16x2::high(bits_); }
  __device__ bool has_nan() const { return bits_ & 1; }
  // Returns whether the row must get a NaN global scale.
  __device__ bool poisons(bool inf_is_nan) const { return has_nan() || (inf_is_nan && isinf(largest())); }

  uint32_t bits_;
};

// Merges the maxima of the threads that share a row. The whole thread block must call this. `exchange` is in
// shared memory. Consecutive calls must use different arrays, since a slower warp may still read the last
// one.
__device__ __forceinline__ void merge_row(Maximum& maximum, int threads_per_row,
                                          Maximum (&exchange)[PK_QUANTIZE_THREADS / kWarpSize]) {
  maximum.merge_lanes(threads_per_row);
  if (threads_per_row <= kWarpSize) return;
  const int warp = threadIdx.x / kWarpSize, warps_per_row = threads_per_row / kWarpSize;
  if (lane_index() == 0) exchange[warp] = maximum;
  __syncthreads();
  maximum = exchange[warp ^ (lane_index() & (warps_per_row - 1))];
  maximum.merge_lanes(warps_per_row);
}

// Returns the global scale of a row that holds NaN. The CPU writes the same bits.
__device__ __forceinline__ float nan_scale() { return __uint_as_float(0x7FFFFFFFu); }

// Zeroes the scales that pad a row to a multiple of four blocks. A row has an even number of blocks, so there
// are either two such scales or none.
__device__ __forceinline__ void zero_padding_blocks(uint8_t* row_scales, int blocks) {
  if (blocks % scale_layout::kTileBlocks == 0) return;
  *reinterpret_cast<uint16_t*>(row_scales + scale_layout::block_offset(blocks)) = 0;
}

// Zeroes the scales from `first_row` to the end of its row of tiles. The whole thread block must call this.
__device__ __forceinline__ void zero_padding_rows(uint8_t* scales, int first_row, int blocks) {
  zero_scale_rows(scales, first_row, scale_layout::padded_rows(first_row), blocks, threadIdx.x, blockDim.x);
}

}  // namespace prime_kernels::nvfp4
