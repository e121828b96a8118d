// Encodes and decodes E8M0, the block scale of MXFP8. Byte e stands for 2^(e - 127), and 255 is NaN.
#pragma once

#include <cstdint>

namespace prime_kernels::e8m0 {

constexpr uint32_t kNan = 255;

// Decodes the low byte of `byte`. The result is exact in BF16 too.
__device__ __forceinline__ float decode(uint32_t byte) {
  const float value = fmaxf(fabsf(__uint_as_float(byte << 23)), 0x1p-127f);
  // So far, the NaN byte has been read as Inf. Inf * 0 turns it into NaN.
  return __fmaf_rn(value, 0.f, value);
}

// Returns the smallest scale that brings an amax, given as FP32 bits, within E4M3's largest value of 448.
// torchao calls this rounding RCEIL.
__device__ __forceinline__ uint32_t for_largest(uint32_t bits) {
  constexpr uint32_t kInfinity = 0x7F800000u;
  if (bits >= kInfinity) return bits == kInfinity ? kNan - 1 : kNan;
  // 448 is 1.75 * 2^8. The addition carries into the exponent if the significand is above 1.75.
  return max((bits + 0x1FFFFFu) >> 23, 8u) - 8;
}

// Returns the factor that turns a block's values into codes, which is the reciprocal of its scale. Scale byte
// 0 gets the factor 1 instead, so that the tiny values of its block all round to zero.
__device__ __forceinline__ float encode_factor(uint32_t byte) {
  return byte == 0 ? 1.f : decode(byte == kNan ? kNan : kNan - 1 - byte);
}

}  // namespace prime_kernels::e8m0
