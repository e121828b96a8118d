// E5M2: the high byte of an FP16 value. 0x7B is 57344, 0x7C is Inf, and what lies above that is NaN.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::e5m2 {

// The two low bytes of `bytes`, at their true values.
__device__ __forceinline__ uint32_t to_bf16_pair(uint32_t bytes) {
  const uint32_t halves = __byte_perm(bytes, 0, 0x1404);
  const float2 values = __half22float2(reinterpret_cast<const __half2&>(halves));
  return bf16x2::pack(values.x, values.y);
}

// Two values, in the two low bytes. Rounds to nearest even and saturates, Inf included.
__device__ __forceinline__ uint32_t encode_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E5M2);
}

}  // namespace prime_kernels::e5m2
