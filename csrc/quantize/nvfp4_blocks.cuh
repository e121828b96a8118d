// NVFP4 blocks in registers, their largest magnitude, and where their quantized form goes.
#pragma once

#include "common/nvfp4.cuh"
#include "common/uncovered.cuh"
#include "quantize/sixteen.cuh"

namespace prime_kernels::nvfp4 {

using Block = Sixteen;

constexpr int kHeld = PK_QUANTIZE_BLOCKS_PER_THREAD;

// The blocks that a thread holds, each with its largest magnitude, which is NaN only if all of it is.
struct HeldBlocks {
  Block blocks[kHeld];
  float largest[kHeld];

  // Returns whether there was a NaN.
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

  // Quantizes the first `count`, and calls `store(i, quantized)` for each.
  template <class Quantizer, class Store>
  __device__ __forceinline__ void quantize(const Quantizer& quantizer, int count, Store store) {
#pragma unroll(Quantizer::kUnroll)
    for (int i = 0; i < kHeld; ++i) {
      if (i < count) store(i, quantizer.quantize(blocks[0], largest[0]));
      // Registers cannot be indexed at run time.
#pragma unroll
      for (int j = 1; j < kHeld; ++j) blocks[j - 1] = blocks[j], largest[j - 1] = largest[j];
    }
  }
};

// The largest magnitude of many blocks, skipping NaN, and whether there was a NaN. One BF16 pair holds
// both, so one shuffle and one maximum merge both.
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

  // Merges within each aligned run of `lanes` lanes, a power of two.
  __device__ __forceinline__ void merge_lanes(int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < lanes) merge({__shfl_xor_sync(kWholeWarp, bits_, distance)});
    }
  }

  __device__ float largest() const { return bf16x2::high(bits_); }
  __device__ bool has_nan() const { return bits_ & 1; }
  // Whether the row's global scale is NaN.
  __device__ bool poisons(bool inf_is_nan) const { return has_nan() || (inf_is_nan && isinf(largest())); }

  uint32_t bits_;
};

// `exchange` must not be the array that the previous call used.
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

// The global scale of a row that holds NaN, with the same bits as on the CPU.
__device__ __forceinline__ float nan_scale() { return __uint_as_float(0x7FFFFFFFu); }

// A row has an even number of blocks, so two scales pad it or none.
__device__ __forceinline__ void zero_padding_blocks(uint8_t* row_scales, int blocks) {
  if (blocks % scale_layout::kTileBlocks == 0) return;
  *reinterpret_cast<uint16_t*>(row_scales + scale_layout::block_offset(blocks)) = 0;
}

// Zeroes the scales of the rows from `first_row` to the end of its tile. The whole thread block calls this.
__device__ __forceinline__ void zero_padding_rows(uint8_t* scales, int first_row, int blocks) {
  zero_scale_rows(scales, first_row, scale_layout::padded_rows(first_row), blocks, threadIdx.x, blockDim.x);
}

}  // namespace prime_kernels::nvfp4
