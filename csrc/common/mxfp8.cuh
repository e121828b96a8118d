// The parts of MXFP8 that the quantizers and the GEMMs share.
#pragma once

#include "prime_kernels/e4m3.cuh"
#include "prime_kernels/e8m0.cuh"
#include "prime_kernels/scale_layout.cuh"

namespace prime_kernels::mxfp8 {

constexpr int kBlock = 32;

// A span is the four consecutive blocks of a row whose scales lie in one scale tile. Hopper's FP8 tensor
// cores cannot apply block scales, so they can sum a span only if its blocks share one scale. To rebase a
// span is to give all four blocks the largest of their scales, and to halve their codes as often as that
// requires.
constexpr int kSpanBlocks = scale_layout::kTileBlocks;
constexpr int kSpan = kSpanBlocks * kBlock;

// A slab is the spans at the same K in 32 consecutive rows of a GEMM's B. The GEMM is faster where a whole
// slab has one scale. So a span joins its slab, which means that it is rebased to the slab's largest scale,
// on two conditions. The span's own largest scale must be at least the slab's divided by 2^kSlabReach, and at
// least one of its blocks must be rebased without rounding.
constexpr int kSlabRows = 32;
constexpr int kSlabReach = 6;
// A block whose codes must be halved more often than this to rebase it counts as rounded, unless it is all
// zeros. The check for rounding computes in FP16, which is exact only up to this many halvings.
constexpr int kMostExactHalvings = 15;

// Decodes MXFP8 to BF16. nvfp4::Codec describes the interface.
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
