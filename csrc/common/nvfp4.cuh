// The parts of NVFP4 that the quantizers and the GEMMs share.
#pragma once

#include "abi/tensors.h"
#include "prime_kernels/e2m1.cuh"
#include "prime_kernels/e4m3.cuh"
#include "prime_kernels/scale_layout.cuh"

namespace prime_kernels::nvfp4 {

constexpr int kBlock = 16;

// e2m1::decode and e4m3::decode_pair return codes and block scales times fixed powers of two, which do not
// quite cancel. So the product of a decoded code and a decoded block scale is exact in BF16, but too small by
// this factor. The GEMM's epilogue multiplies the result by the factor, once for each operand that was
// decoded this way.
constexpr int kDecodeShortfall = 1 << -(e2m1::kDecodeExponent + e4m3::kDecodeExponent);

// A Codec decodes one format to BF16, leaving out its global scales. The GEMMs and the dequantizers are
// templates over it.
struct Codec {
  static constexpr int kBlock = nvfp4::kBlock;
  // Holds eight codes.
  using Word = uint32_t;

  // Decodes the block scales of 32 consecutive values. Returns a BF16 pair, which holds the scale of the
  // first 16 values and the scale of the last 16. For NVFP4, both are times 2^e4m3::kDecodeExponent.
  static __device__ __forceinline__ uint32_t decode_scales(uint32_t bytes) {
    return e4m3::decode_pair(bytes);
  }

  // Returns eight BF16 values, each a code times its block scale, and for NVFP4 divided by kDecodeShortfall.
  // `scale` holds one decoded scale in both halves.
  static __device__ __forceinline__ uint4 decode_word(Word codes, uint32_t scale) {
    uint32_t pairs[4];
    e2m1::decode(codes, pairs);
#pragma unroll
    for (uint32_t& pair : pairs) pair = bf16x2::multiply(pair, scale);
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

// Weights that multiply FP8 activations stand for e4m3(code * block scale / 8) * 8 * global scale. Dividing
// by 8 brings the largest product, 6 * 448, within E4M3.
constexpr int kRoundingDivisor = 8;

// Takes a pair of decoded values, each code * block scale / kDecodeShortfall, and rounds them in that way.
__device__ __forceinline__ uint32_t rounded(uint32_t pair) {
  constexpr uint32_t kExponents = 0x7F807F80u, kTwentyFour = 0x41C041C0u, kMinusTwentyFour = 0xC1C0C1C0u;
  static_assert(e4m3::kLeastNormal * kRoundingDivisor / kDecodeShortfall == 0x1p-10f);
  // One ulp of 24 * binade in BF16 is the distance between two E4M3 values in that binade. So adding that
  // product rounds the value, whatever its sign, and subtracting it again is exact.
  const uint32_t binade = bf16x2::maximum<bf16x2::Nan::kSkip>(pair & kExponents, bf16x2::power_of_two(-10));
  const uint32_t sum = bf16x2::multiply_add(binade, kTwentyFour, pair);
  // A value that rounds to zero keeps its sign.
  return bf16x2::multiply_add(binade, kMinusTwentyFour, sum) | (pair & 0x80008000u);
}

// Returns block scale * global scale, the factor that dequantizes a block's codes.
__device__ __forceinline__ float combined_scale(uint32_t scale_byte, float global_scale) {
  return __fmul_rn(bf16x2::low(e4m3::to_bf16_pair(scale_byte)), global_scale);
}

// Takes a pair from e2m1::decode, and returns each value times its combined scale, rounded to BF16.
__device__ __forceinline__ uint32_t dequantize_pair(uint32_t pair, float2 scales) {
  const uint32_t values = bf16x2::multiply(pair, bf16x2::power_of_two(-e2m1::kDecodeExponent));
  return bf16x2::pack(__fmul_rn(bf16x2::low(values), scales.x), __fmul_rn(bf16x2::high(values), scales.y));
}

// Returns eight BF16 values. Each is code * (block scale * global scale), computed in FP32 and then rounded.
__device__ __forceinline__ uint4 dequantize_word(uint32_t codes, uint32_t scale_byte, float global_scale) {
  const float scale = combined_scale(scale_byte, global_scale);
  uint32_t pairs[4];
  e2m1::decode(codes, pairs);
#pragma unroll
  for (uint32_t& pair : pairs) pair = dequantize_pair(pair, {scale, scale});
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

// The counterpart of `dequantize_word` for rounded NVFP4.
__device__ __forceinline__ uint4 dequantize_rounded_word(uint32_t codes, uint32_t scale_byte,
                                                         float global_scale) {
  const float factor = __fmul_rn(global_scale, kDecodeShortfall);
  const auto dequantized = [&](uint32_t decoded) {
    const uint32_t pair = rounded(decoded);
    return bf16x2::pack(__fmul_rn(bf16x2::low(pair), factor), __fmul_rn(bf16x2::high(pair), factor));
  };
  const uint4 pairs = Codec::decode_word(codes, bf16x2::broadcast(Codec::decode_scales(scale_byte), 0));
  return {dequantized(pairs.x), dequantized(pairs.y), dequantized(pairs.z), dequantized(pairs.w)};
}

// Returns the global scale of one row of an expert's weights. Each expert has `rows` rows.
__device__ __forceinline__ float weight_global_scale(const PkOperand& weight, int expert, int row, int rows) {
  return __ldg(weight.global_scales + (weight.per_row_global_scales ? expert * rows + row : expert));
}

}  // namespace prime_kernels::nvfp4
