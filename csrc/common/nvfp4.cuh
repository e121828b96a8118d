// Facts of NVFP4 that the quantizers and the GEMMs share.
#pragma once

#include "abi.h"
#include "prime_kernels/e2m1.cuh"
#include "prime_kernels/e4m3.cuh"
#include "prime_kernels/scale_layout.cuh"

namespace prime_kernels::nvfp4 {

constexpr int kBlock = 16;

// The fast decoders leave their results scaled down by powers of two. So a decoded code times a decoded block
// scale is exact in BF16, but this many times too small. The GEMM's epilogue multiplies it back.
constexpr int kDecodeShortfall = 1 << -(e2m1::kDecodeExponent + e4m3::kDecodeExponent);

// A Codec decodes one format to BF16, leaving out its global scales. The GEMMs and the dequantizers are
// templates over it.
struct Codec {
  static constexpr int kBlock = nvfp4::kBlock;
  // Eight codes.
  using Word = uint32_t;

  // Takes the scale bytes of 32 values. Returns a BF16 pair: the scale of the first 16 values, and of the
  // rest.
  static __device__ __forceinline__ uint32_t decode_scales(uint32_t bytes) {
    return e4m3::decode_pair(bytes);
  }

  // Eight BF16 values. `scale` holds one decoded scale in both of its halves.
  static __device__ __forceinline__ uint4 decode_word(Word codes, uint32_t scale) {
    uint32_t pairs[4];
    e2m1::decode(codes, pairs);
#pragma unroll
    for (uint32_t& pair : pairs) pair = bf16x2::multiply(pair, scale);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// What a block's codes are multiplied by, to dequantize them.
__device__ __forceinline__ float combined_scale(uint32_t scale_byte, float global_scale) {
  return __fmul_rn(bf16x2::low(e4m3::to_bf16_pair(scale_byte)), global_scale);
}

// Takes a pair from e2m1::decode, and gives each value times its combined scale, rounded to BF16.
__device__ __forceinline__ uint32_t dequantize_pair(uint32_t pair, float2 scales) {
  const uint32_t values = bf16x2::multiply(pair, bf16x2::power_of_two(-e2m1::kDecodeExponent));
  return bf16x2::pack(__fmul_rn(bf16x2::low(values), scales.x), __fmul_rn(bf16x2::high(values), scales.y));
}

// Eight BF16 values: code * (block scale * global scale), rounded once.
__device__ __forceinline__ uint4 dequantize_word(uint32_t codes, uint32_t scale_byte, float global_scale) {
  const float scale = combined_scale(scale_byte, global_scale);
  uint32_t pairs[4];
  e2m1::decode(codes, pairs);
#pragma unroll
  for (uint32_t& pair : pairs) pair = dequantize_pair(pair, {scale, scale});
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// `rows` is the number of rows in an expert.
__device__ __forceinline__ float weight_global_scale(const PkOperand& weight, int expert, int row, int rows) {
  return __ldg(weight.global_scales + (weight.per_row_global_scales ? expert * rows + row : expert));
}

}  // namespace prime_kernels::nvfp4
