// Encodes and decodes E4M3 as torch's float8_e4m3fn defines it: there is no Inf, 0x7E is 448, and 0x7F is
// NaN. Ampere has no conversion instruction, so it converts by arithmetic.
#pragma once

#include <cuda_fp16.h>

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::e4m3 {

constexpr uint32_t kNan = 0x7F;
constexpr float kLeastNormal = 0x1p-6f;

// `decode_pair` returns each value times 2^kDecodeExponent, the largest power that keeps 448 finite in BF16.
constexpr int kDecodeExponent = 119;

// An E4M3 byte, and the value that it stands for.
struct Rounded {
  uint32_t byte;
  float value;
};

// Rounds a non-negative value to the nearest E4M3, with ties to even. It keeps subnormals, and saturates.
__device__ __forceinline__ Rounded round_magnitude(float magnitude) {
  const float a = fminf(magnitude, 448.f);
  const float binade = fmaxf(__uint_as_float(__float_as_uint(a) & 0x7F800000u), kLeastNormal);
  const float value = __fmaf_rn(binade, -0x1p20f, __fmaf_rn(binade, 0x1p20f, a));
  const uint32_t byte = __float_as_uint(__fmul_rn(value, 0x1p-120f)) >> 20;
  return isnan(magnitude) ? Rounded{kNan, magnitude} : Rounded{byte, value};
}

// A shorter `round_magnitude`, for a value of at least kLeastNormal.
__device__ __forceinline__ Rounded round_normal(float magnitude) {
  const float a = fminf(magnitude, 448.f);
  const float value = __fmaf_rn(a, 0x1p20f, -__fmaf_rn(a, 0x1p20f, -a));
  return {(__float_as_uint(value) >> 20) - (120 << 3), value};
}

// Decodes the two low bytes of `bytes` to a BF16 pair, times 2^kDecodeExponent.
__device__ __forceinline__ uint32_t decode_pair(uint32_t bytes) {
  uint32_t sign_extended;
  asm("prmt.b32 %0, %1, 0, 0x9180;" : "=r"(sign_extended) : "r"(bytes));
  // Shifted so that its exponent lies in BF16's lowest exponent bits, a byte reads as its value times 2^-120.
  // This holds for subnormals too.
  const uint32_t tiny = (sign_extended << 4) & 0x87F087F0u;
  const uint32_t values = bf16x2::multiply(bf16x2::multiply(tiny, bf16x2::power_of_two(127)),
                                           bf16x2::power_of_two(kDecodeExponent + 120 - 127));
  // So far, the NaN byte has been read as 480 * 2^kDecodeExponent. That is the only value that overflows when
  // multiplied by 1.125, and Inf * 0 then turns it into NaN. Every other value has -0 added, which changes
  // nothing.
  constexpr uint32_t kNineEighths = 0x3F903F90u, kMinusZero = 0x80008000u;
  return bf16x2::multiply_add(bf16x2::magnitude(bf16x2::multiply(values, kNineEighths)), kMinusZero, values);
}

// Decodes the two low bytes of `bytes` to a BF16 pair, with no extra factor.
__device__ __forceinline__ uint32_t to_bf16_pair(uint32_t bytes);
// Encodes two values into the two low bytes, rounding as `round_magnitude` does. A NaN input must have a
// clear sign bit.
__device__ __forceinline__ uint32_t encode_pair(float first, float second);
// Divides the codes in the two low bytes by 2^times, and rounds them to E4M3. `times` is at most 24.
__device__ __forceinline__ uint32_t halve_pair(uint32_t bytes, uint32_t times);

#if __CUDA_ARCH__ >= 890 || !defined(__CUDA_ARCH__)

__device__ __forceinline__ __half2 to_half_pair(uint32_t bytes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(uint16_t(bytes)));
  return reinterpret_cast<const __half2&>(pair);
}

__device__ __forceinline__ uint32_t encode_half_pair(__half2 pair) {
  uint16_t bytes;
  asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(bytes) : "r"(reinterpret_cast<const uint32_t&>(pair)));
  return bytes;
}

__device__ __forceinline__ uint32_t to_bf16_pair(uint32_t bytes) {
  const float2 values = __half22float2(to_half_pair(bytes));
  return bf16x2::pack(values.x, values.y);
}

__device__ __forceinline__ uint32_t encode_pair(float first, float second) {
  uint16_t bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(second), "f"(first));
  return bytes;
}

__device__ __forceinline__ uint32_t halve_pair(uint32_t bytes, uint32_t times) {
  // The FP16 product is exact unless it is far below the smallest code, so there is no double rounding.
  return encode_half_pair(
      __hmul2_rn(to_half_pair(bytes), __float2half2_rn(__uint_as_float((127 - times) << 23))));
}

#else

__device__ __forceinline__ uint32_t to_bf16_pair(uint32_t bytes) {
  return bf16x2::multiply(decode_pair(bytes), bf16x2::power_of_two(-kDecodeExponent));
}

__device__ __forceinline__ uint32_t encode_pair(float first, float second) {
  const auto encode = [](float value) {
    return round_magnitude(fabsf(value)).byte | (__float_as_uint(value) >> 24 & 0x80);
  };
  return encode(first) | encode(second) << 8;
}

__device__ __forceinline__ uint32_t halve_pair(uint32_t bytes, uint32_t times) {
  const uint32_t pair = bf16x2::multiply(to_bf16_pair(bytes), bf16x2::power_of_two(-int(times)));
  return encode_pair(bf16x2::low(pair), bf16x2::high(pair));
}

#endif

// Multiplies four values by `factor`, and encodes them into one word.
__device__ __forceinline__ uint32_t encode_scaled(const float* x, float factor) {
  return __byte_perm(encode_pair(__fmul_rn(x[0], factor), __fmul_rn(x[1], factor)),
                     encode_pair(__fmul_rn(x[2], factor), __fmul_rn(x[3], factor)), 0x5410);
}

// Any code becomes zero when it is halved this many times.
constexpr uint32_t kMostHalvings = 19;

// Divides four codes by 2^times, and rounds them to E4M3.
__device__ __forceinline__ uint32_t halve(uint32_t codes, uint32_t times) {
  times = min(times, kMostHalvings);
  return __byte_perm(halve_pair(codes, times), halve_pair(codes >> 16, times), 0x5410);
}

// Returns whether halving rounded none of the four codes. `halved` must be halve(codes, times).
__device__ __forceinline__ bool is_halved_exactly(uint32_t codes, uint32_t times, uint32_t halved) {
  const uint32_t factor = bf16x2::power_of_two(min(times, kMostHalvings));
  return bf16x2::multiply(to_bf16_pair(halved), factor) == to_bf16_pair(codes) &
         bf16x2::multiply(to_bf16_pair(halved >> 16), factor) == to_bf16_pair(codes >> 16);
}

}  // namespace prime_kernels::e4m3
