// The parts of block FP8 that the quantizers and the GEMMs share.
//
// Each span (128 values of a row) has one FP32 scale. That scale lies where MXFP8 keeps the span's four scale
// bytes, so every kernel that moves scales serves both formats. Weights are quantized in squares of 128 x
// 128, and each row of a square holds a copy of the square's scale.
#pragma once

#include "common/mxfp8.cuh"

namespace prime_kernels::fp8_block {

constexpr uint32_t kNanScale = 0x7FFFFFFFu;

enum class Role { kActivations, kWeights };

// Quantizes one block with vLLM's arithmetic, which differs between activations and weights. A block that
// holds NaN or Inf gets a NaN scale, and codes of zero.
template <Role kRole>
class Quantizer {
 public:
  // `amax` holds the FP32 bits of the block's largest magnitude.
  __device__ __forceinline__ explicit Quantizer(uint32_t amax) : is_finite_(amax < 0x7F800000u) {
    scale_ = kRole == Role::kWeights ? __fdiv_rn(fmaxf(__uint_as_float(amax), 1e-4f), 448.f)
                                     : __fmul_rn(fmaxf(__uint_as_float(amax), 1e-10f), 1.f / 448.f);
    inverse_ = __frcp_rn(scale_);
  }

  __device__ uint32_t scale() const { return is_finite_ ? __float_as_uint(scale_) : kNanScale; }

  // Encodes BF16 pairs, four codes to a word.
  template <int kWords>
  __device__ __forceinline__ void encode(uint32_t (&codes)[kWords],
                                         const uint32_t (&pairs)[2 * kWords]) const {
    const auto encode_pair = [&](uint32_t pair) {
      return e4m3::encode_pair(scaled(bf16x2::low(pair)), scaled(bf16x2::high(pair)));
    };
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      codes[i] =
          is_finite_ ? __byte_perm(encode_pair(pairs[2 * i]), encode_pair(pairs[2 * i + 1]), 0x5410) : 0;
  }

 private:
  // vLLM multiplies weights by the scale's reciprocal, but divides activations by the scale. Division is
  // slow, so this corrects the product once by its remainder, which gives the same quotient. The negations
  // are placed so that a negative zero keeps its sign.
  __device__ __forceinline__ float scaled(float value) const {
    const float product = __fmul_rn(value, inverse_);
    return kRole == Role::kWeights ? product
                                   : __fmaf_rn(-__fmaf_rn(product, scale_, -value), inverse_, product);
  }

  bool is_finite_;
  float scale_, inverse_;
};

// Returns the FP32 bits of the largest magnitude among BF16 pairs. NaN counts as the largest.
template <int kCount>
__device__ __forceinline__ uint32_t amax_of(const uint32_t (&pairs)[kCount]) {
  return __float_as_uint(bf16x2::largest_magnitude<bf16x2::Nan::kKeep>(pairs));
}

// Returns eight BF16 values. Each is code * factor, computed in FP32 and then rounded.
__device__ __forceinline__ uint4 dequantize_word(uint2 codes, float factor) {
  const auto pair = [&](uint32_t bytes) {
    const uint32_t values = e4m3::to_bf16_pair(bytes);
    return bf16x2::pack(__fmul_rn(bf16x2::low(values), factor), __fmul_rn(bf16x2::high(values), factor));
  };
  return {pair(codes.x), pair(codes.x >> 16), pair(codes.y), pair(codes.y >> 16)};
}

}  // namespace prime_kernels::fp8_block
