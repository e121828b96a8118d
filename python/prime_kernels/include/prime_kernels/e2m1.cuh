// Encodes and decodes E2M1, the 4-bit float of NVFP4. A code is a sign bit above a 3-bit index into the
// magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A 32-bit word holds eight codes, starting at the lowest nibble.
#pragma once

#include <cuda_fp4.h>

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::e2m1 {

// To save a multiply, `decode` returns each value times 2^kDecodeExponent.
constexpr int kDecodeExponent = -126;

// `encode` is correct only for magnitudes below this limit. Pass larger values through `saturate` first.
constexpr float kRoundingLimit = 7.f;

// Clamps a value to [-6, 6]. A NaN whose sign bit is clear, as it is after any arithmetic, becomes 6.
__device__ __forceinline__ float saturate(float value) { return copysignf(fminf(fabsf(value), 6.f), value); }

// Does what `encode` does, with Blackwell's conversion instruction (run in an interpreter, not on the chip).
// On other GPUs and on the host, CUDA emulates the instruction.
__host__ __device__ __forceinline__ uint32_t encode_by_conversion(const float* values) {
  uint32_t word = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair{values[2 * i], values[2 * i + 1]};
    word |= uint32_t(__nv_cvt_float2_to_fp4x2(pair, __NV_E2M1, cudaRoundNearest)) << 8 * i;
  }
  return word;
}

// Rounds eight values to the nearest codes, with ties to the even index. Their magnitudes must be below
// kRoundingLimit.
__device__ __forceinline__ uint32_t encode(const float* values) {
#if __CUDA_ARCH_FAMILY_SPECIFIC__ >= 1000
  return encode_by_conversion(values);
#else
  // Before rounding, the index of a magnitude a is min(2a, a + 2, a / 2 + 4). Adding 2^23 rounds each of the
  // three terms to an integer, and leaves that integer in the float's low bits.
  constexpr float kRound = 0x1p23f;
  constexpr uint32_t kRoundBits = 0x4B000000u;
  uint32_t word = 0;
#pragma unroll
  for (int i = 7; i >= 0; --i) {
    const float a = fabsf(values[i]);
    // The terms are compared as integers, because Hopper has a three-way integer minimum.
    const uint32_t index =
        min(min(__float_as_uint(__fmaf_rn(a, 2.f, kRound)), __float_as_uint(__fadd_rn(a, kRound + 2.f))),
            __float_as_uint(__fmaf_rn(a, 0.5f, kRound + 4.f)));
    word = __funnelshift_l(__float_as_uint(values[i]), word, 1) * 8 + index;
  }
  // Each index still carried the bits of 2^23. One subtraction removes all eight copies.
  return word - kRoundBits * 0x11111111u;
#endif
}

// Returns the magnitude of the code that `encode` would pick for `value`.
__device__ __forceinline__ float nearest_magnitude(float value) {
  // One ulp of anchor * 2^22 equals the distance between the two codes around the value. So subtracting the
  // value from that product rounds it to a code, and a second subtraction recovers the code.
  const float anchor = fmaxf(fabsf(value), 1.5f);
  return __fmaf_rn(anchor, 0x1p22f, -__fmaf_rn(anchor, 0x1p22f, -fabsf(value)));
}

// Decodes two codes to a BF16 pair, times 2^kDecodeExponent. Each half of `nibbles` holds one code at bit
// `shift`, which is 0 or 4, and zeros elsewhere. One multiply moves a code's sign to BF16's sign, and its
// index to the two lowest exponent bits and the top mantissa bit. E2M1's one subnormal, 0.5, then lands on a
// subnormal of BF16, and needs no special case.
__device__ __forceinline__ uint32_t decode_pair(uint32_t nibbles, int shift = 0) {
  return (nibbles * (0x1040u >> shift)) & 0x81C081C0u;
}

// Decodes eight codes. Byte i of `word` becomes the BF16 pair pairs[i].
__device__ __forceinline__ void decode(uint32_t word, uint32_t (&pairs)[4]) {
  const uint32_t even = word & 0x0F0F0F0Fu;
  const uint32_t odd = (word >> 4) & 0x0F0F0F0Fu;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    // Puts the two codes of byte i in the two halves of `nibbles`. The selector 8 fills a byte with the top
    // bit of source byte 0. That bit is clear, so the byte becomes zero.
    uint32_t nibbles;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(nibbles) : "r"(even), "r"(odd), "r"(0x8480 + 0x0101 * i));
    pairs[i] = decode_pair(nibbles);
  }
}

}  // namespace prime_kernels::e2m1
