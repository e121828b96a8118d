// The Codec of plain FP8, which has no block scales.
#pragma once

#include "abi/tensors.h"
#include "prime_kernels/e4m3.cuh"
#include "prime_kernels/e5m2.cuh"

namespace prime_kernels::fp8 {

// Decodes plain FP8 to BF16. nvfp4::Codec describes the interface. Plain FP8 has no block scales, so
// `decode_scales` returns a mask of all ones in place of a scale, and the values pass through unchanged.
template <PkFormat kFormat>
struct Codec {
  static constexpr int kBlock = 0;
  static constexpr uint32_t kUnscaled = ~0u;
  using Word = uint2;

  static __device__ __forceinline__ uint32_t decode_scales(uint32_t) { return kUnscaled; }

  static __device__ __forceinline__ uint32_t decode_pair(uint32_t codes, uint32_t mask) {
    return (kFormat == PK_E4M3 ? e4m3::to_bf16_pair(codes) : e5m2::to_bf16_pair(codes)) & mask;
  }

  static __device__ __forceinline__ uint4 decode_word(Word codes, uint32_t mask) {
    return {decode_pair(codes.x, mask), decode_pair(codes.x >> 16, mask), decode_pair(codes.y, mask),
            decode_pair(codes.y >> 16, mask)};
  }
};

}  // namespace prime_kernels::fp8
