// E2M1: a sign bit over an index into 0, 0.5, 1, 1.5, 2, 3, 4, 6. A word holds eight, lowest nibble first.
#pragma once

#include <cuda_fp4.h>

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::e2m1 {

// `decode` gives each value times 2^kDecodeExponent.
constexpr int kDecodeExponent = -126;

// Magnitudes below this round to a code with no need to saturate.
constexpr float kRoundingLimit = 7.f;

// Brings any value under the limit. NaN with a clear sign bit, as all arithmetic returns it, gives 6.
__device__ __forceinline__ float saturate(float value) { return copysignf(fminf(fabsf(value), 6.f), value); }

// `encode` by Blackwell's conversion instruction (not run on the chip), which CUDA emulates anywhere else.
__host__ __device__ __forceinline__ uint32_t encode_by_conversion(const float* values) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair{values[2 * i], values[2 * i + 1]};
    word |= uint32_t(__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)) << 8 * i;
  }
  return word;
}

// Rounds eight values under the limit to the nearest code, ties to the even index.
__device__ __forceinline__ uint32_t encode(const float* values) {
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
  return encode_by_conversion(values);
#else
  // The index is a concave, piecewise linear function of the magnitude: the least of its three pieces.
  // Adding 2^23 rounds each piece to an integer, and leaves that in the low bits.
  constexpr float kRound = 0x1p23f;
  constexpr uint32_t kRoundBits = 0x4B000000u;
  uint32_t word = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float a = fabsf(values[i]);
    // As integers, Hopper takes the least of three in one instruction.
    const uint32_t index =
        min(min(__float_as_uint(__fmaf_rn(a, 2.f, kRound)), __float_as_uint(__fadd_rn(a, kRound + 2.f))),
            __float_as_uint(__fmaf_rn(a, 0.5f, kRound + 4.f)));
    word = __funnelshift_l(__float_as_uint(values[i]), word, 1) * 8 + index;
  }
  return word - kRoundBits * 0x11111111u;
#endif
}

// The magnitude of the code that `encode` picks.
__device__ __forceinline__ float nearest_magnitude(float value) {
  // One ulp of anchor * 2^22 is the step between the codes around the value.
  const float anchor = fmaxf(fabsf(value), 1.5f);
  return __fmaf_rn(anchor, 0x1p22f, -__fmaf_rn(anchor, 0x1p22f, -fabsf(value)));
}

// Two codes, each alone in its half, from bit `shift` on, which is 0 or 4. One multiply copies each to BF16's
// sign and to its lowest exponent bits, where 0.5 lands as the matching subnormal.
__device__ __forceinline__ uint32_t decode_pair(uint32_t nibbles, int shift = 0) {
  return (nibbles * (0x1040u >> shift)) & 0x81C081C0u;
}

// Byte i of `word` becomes the BF16 pair pairs[i].
__device__ __forceinline__ void decode(uint32_t word, uint32_t (&pairs)[4]) {
  const uint32_t even = word & 0x0F0F0F0Fu;
  const uint32_t odd = (word >> 4) & 0x0F0F0F0Fu;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Selector 8 spreads a byte's top bit, which is clear here: a source of zero bytes.
    uint32_t nibbles;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(nibbles) : "r"(even), "r"(odd), "r"(0x8480 + 0x0101 * i));
    pairs[i] = decode_pair(nibbles);
  }
}

}  // namespace prime_kernels::e2m1
