// Encodes and decodes E5M2, which is the high byte of an FP16 value. 0x7B is 57344, 0x7C is Inf, and 0x7D to
// 0x7F are NaN.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::e5m2 {

// Decodes the two low bytes of `bytes` to a BF16 pair.
__device__ __forceinline__ uint32_t to_bf16_pair(uint32_t bytes) {
  const uint32_t halves = __byte_perm(bytes, 0, 0x1404);
  const float2 values = __half22float2(reinterpret_cast<const __half2&>(halves));
  return bf16x2::pack(values.x, values.y);
}

// Encodes two values into the two low bytes. It rounds to nearest even, and saturates even an Inf.
__device__ __forceinline__ uint32_t encode_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, __NV_E5M2);
}

}  // namespace prime_kernels::e5m2
