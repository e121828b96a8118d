// E8M0: byte e stands for 2^(e - 127), and 255 is NaN.
#pragma once

#include <cstdint>

namespace prime_kernels::e8m0 {

constexpr uint32_t kNan = 255;

// The low byte of `byte`. Also exact in BF16.
__device__ __forceinline__ float decode(uint32_t byte) {
  const float value = fmaxf(fabsf(__uint_as_float(byte << 23)), 0x1p-127f);
  // The NaN byte has read as Inf.
  return __fmaf_rn(value, 0.f, value);
}

// RCEIL: the least scale that brings a magnitude, given as FP32 bits, within E4M3's 448.
__device__ __forceinline__ uint32_t for_largest(uint32_t bits) {
  constexpr uint32_t kInfinity = 0x7F800000u;
  if (bits >= kInfinity) return bits == kInfinity ? kNan - 1 : kNan;
  // The carry is set if the significand exceeds 1.75.
  return max((bits + 0x1FFFFFu) >> 23, 8u) - 8;
}

// What takes a value to its code. The least scale takes 1, which turns its whole block into zeros.
__device__ __forceinline__ float encode_factor(uint32_t byte) {
  return byte == 0 ? 1.f : decode(byte == kNan ? kNan : kNan - 1 - byte);
}

}  // namespace prime_kernels::e8m0
