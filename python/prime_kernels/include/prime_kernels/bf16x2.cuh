// Arithmetic on two BF16 values that share a 32-bit word, with the first value in the low half. Every
// operation here keeps subnormals.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>

namespace prime_kernels::bf16x2 {

constexpr uint32_t kNan = 0x7FFF7FFFu;

__device__ __forceinline__ __nv_bfloat162 from_bits(uint32_t bits) {
  return reinterpret_cast<const __nv_bfloat162&>(bits);
}

__device__ __forceinline__ uint32_t to_bits(__nv_bfloat162 pair) {
  return reinterpret_cast<const uint32_t&>(pair);
}

// Returns 2^exponent in both halves.
__host__ __device__ constexpr uint32_t power_of_two(int exponent) {
  return (uint32_t(exponent + 127) << 7) * 0x10001u;
}

__device__ __forceinline__ float low(uint32_t pair) { return __uint_as_float(pair << 16); }

__device__ __forceinline__ float high(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000u); }

// Rounds to nearest even. NaN becomes 0x7FFF.
__device__ __forceinline__ uint32_t pack(float first, float second) {
  return to_bits(__floats2bfloat162_rn(first, second));
}

// Copies the low half (0) or the high half (1) of `pair` into both halves.
__device__ __forceinline__ uint32_t broadcast(uint32_t pair, int half) {
  return to_bits(half == 0 ? __low2bfloat162(from_bits(pair)) : __high2bfloat162(from_bits(pair)));
}

__device__ __forceinline__ uint32_t add(uint32_t a, uint32_t b) {
  return to_bits(__hadd2_rn(from_bits(a), from_bits(b)));
}

__device__ __forceinline__ uint32_t multiply(uint32_t a, uint32_t b) {
  return to_bits(__hmul2_rn(from_bits(a), from_bits(b)));
}

__device__ __forceinline__ uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  return to_bits(__hfma2(from_bits(a), from_bits(b), from_bits(c)));
}

__device__ __forceinline__ uint32_t magnitude(uint32_t pair) { return pair & 0x7FFF7FFFu; }

// Says whether a maximum skips NaN, or is NaN if any input is.
enum class Nan { kSkip, kKeep };

template <Nan kRule>
__device__ __forceinline__ uint32_t maximum(uint32_t a, uint32_t b) {
  return to_bits(kRule == Nan::kKeep ? __hmax2_nan(from_bits(a), from_bits(b))
                                     : __hmax2(from_bits(a), from_bits(b)));
}

// Returns the amax of all the values. Tracking their maximum and minimum takes fewer instructions than taking
// the magnitude of every pair.
template <Nan kRule, int kCount>
__device__ __forceinline__ float largest_magnitude(const uint32_t (&pairs)[kCount]) {
  uint32_t most = pairs[0], least = pairs[0];
#pragma unroll
  for (int i = 1; i < kCount; ++i) {
    most = maximum<kRule>(most, pairs[i]);
    least = to_bits(kRule == Nan::kKeep ? __hmin2_nan(from_bits(least), from_bits(pairs[i]))
                                        : __hmin2(from_bits(least), from_bits(pairs[i])));
  }
  const uint32_t halves = maximum<kRule>(magnitude(most), magnitude(least));
  return high(maximum<kRule>(halves, halves << 16));
}

}  // namespace prime_kernels::bf16x2
