// E4M3, the "fn" kind: 0x7E is 448 and 0x7F is NaN. No conversion instruction is used, as Ampere has none.
#pragma once

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::e4m3 {

// `decode_pair` gives each value times 2^kDecodeExponent, the most that keeps 448 finite in BF16.
constexpr int kDecodeExponent = 119;

struct Rounded {
  uint32_t byte;
  float value;
};

// Rounds a value that is not negative to nearest even, keeping subnormals and saturating.
__device__ __forceinline__ Rounded round_magnitude(float magnitude) {
  const float a = fminf(magnitude, 448.f);
  const float binade = fmaxf(__uint_as_float(__float_as_uint(a) & 0x7F800000u), 0x1p-6f);
  const float value = __fmaf_rn(binade, -0x1p20f, __fmaf_rn(binade, 0x1p20f, a));
  const uint32_t byte = __float_as_uint(__fmul_rn(value, 0x1p-120f)) >> 20;
  return isnan(magnitude) ? Rounded{0x7F, magnitude} : Rounded{byte, value};
}

// The two low bytes of `bytes`, as a BF16 pair.
__device__ __forceinline__ uint32_t decode_pair(uint32_t bytes) {
  uint32_t sign_extended;
  asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(sign_extended) : "r"(bytes));
  // In BF16's lowest exponent bits a byte reads as its value times 2^-120, subnormals included.
  const uint32_t tiny = (sign_extended << 4) & 0x87F087F0u;
  const uint32_t values = bf16x2::multiply(bf16x2::multiply(tiny, bf16x2::power_of_two(127)),
                                           bf16x2::power_of_two(kDecodeExponent + 120 - 127));
  // The NaN byte has read as 480. It alone overflows when multiplied by 1.125, and Inf * 0 is NaN.
  constexpr uint32_t kNineEighths = 0x3F903F90u, kMinusZero = 0x80008000u;
  return bf16x2::multiply_add(bf16x2::magnitude(bf16x2::multiply(values, kNineEighths)), kMinusZero, values);
}

}  // namespace prime_kernels::e4m3
