// Facts of MXFP8 that the quantizers and the GEMMs share.
#pragma once

#include "abi.h"
#include "prime_kernels/e4m3.cuh"
#include "prime_kernels/e8m0.cuh"
#include "prime_kernels/scale_layout.cuh"

namespace prime_kernels::mxfp8 {

constexpr int kBlock = 32;

// A span is the four blocks of one row in one tile of scales. Rebasing gives all four the largest of their
// scales, so that the FP8 tensor cores can sum the span in one go.
constexpr int kSpanBlocks = scale_layout::kTileBlocks;
constexpr int kSpan = kSpanBlocks * kBlock;

// A slab is the same span of 32 rows of a GEMM's B. A span joins its slab, and is rebased to the slab's
// largest scale, if its own is at most kSlabReach below that, and one of its blocks loses nothing by it.
constexpr int kSlabRows = 32;
constexpr int kSlabReach = 6;
// A block that is halved more often counts as losing something, unless it is all zeros. Up to here, FP16 is
// exact.
constexpr int kMostExactHalvings = 15;

// See nvfp4::Codec.
struct Codec {
  static constexpr int kBlock = mxfp8::kBlock;
  using Word = uint2;

  static __device__ __forceinline__ uint32_t decode_scales(uint32_t bytes) {
    return __byte_perm(__float_as_uint(e8m0::decode(bytes)), 0, 0x3232);
  }

  static __device__ __forceinline__ uint32_t decode_pair(uint32_t codes, uint32_t scale) {
    return bf16x2::multiply(e4m3::to_bf16_pair(codes), scale);
  }

  static __device__ __forceinline__ uint4 decode_word(Word codes, uint32_t scale) {
    return {decode_pair(codes.x, scale), decode_pair(codes.x >> 16, scale), decode_pair(codes.y, scale),
            decode_pair(codes.y >> 16, scale)};
  }
};

}  // namespace prime_kernels::mxfp8
