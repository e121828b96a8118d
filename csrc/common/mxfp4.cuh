// The parts of MXFP4 that the quantizer and the GEMMs share. MXFP4 has NVFP4's codes, and MXFP8's blocks and
// scales.
#pragma once

#include "common/mxfp8.cuh"
#include "prime_kernels/e2m1.cuh"

namespace prime_kernels::mxfp4 {

// Decodes MXFP4 to BF16. nvfp4::Codec describes the interface.
struct Codec {
  static constexpr int kBlock = mxfp8::kBlock;
  using Word = uint32_t;

  static __device__ __forceinline__ uint32_t decode_scales(uint32_t bytes) {
    return mxfp8::Codec::decode_scales(bytes);
  }

  static __device__ __forceinline__ uint4 decode_word(Word codes, uint32_t scale) {
    uint32_t pairs[4];
    e2m1::decode(codes, pairs);
#pragma unroll
    for (uint32_t& pair : pairs)
      pair = bf16x2::multiply(bf16x2::multiply(pair, bf16x2::power_of_two(-e2m1::kDecodeExponent)), scale);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

}  // namespace prime_kernels::mxfp4
