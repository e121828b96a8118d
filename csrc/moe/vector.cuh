// Holds eight BF16 values, the 16 bytes that a thread loads or stores with one instruction.
#pragma once

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::moe {

constexpr int kVectorValues = 8;

struct alignas(16) Vector {
  uint32_t pairs[kVectorValues / 2];

  static __device__ __forceinline__ Vector of(uint4 bits) { return {{bits.x, bits.y, bits.z, bits.w}}; }

  // Loads the values that start at element `index` of a BF16 tensor. `index` must be a multiple of 8.
  static __device__ __forceinline__ Vector load(const void* tensor, int64_t index) {
    return of(__ldg(reinterpret_cast<const uint4*>(static_cast<const uint16_t*>(tensor) + index)));
  }

  static __device__ __forceinline__ Vector round(const float (&x)[kVectorValues]) {
    return {{bf16x2::pack(x[0], x[1]), bf16x2::pack(x[2], x[3]), bf16x2::pack(x[4], x[5]),
             bf16x2::pack(x[6], x[7])}};
  }

  __device__ __forceinline__ uint4 bits() const { return {pairs[0], pairs[1], pairs[2], pairs[3]}; }

  __device__ __forceinline__ void store(void* tensor, int64_t index) const {
    *reinterpret_cast<uint4*>(static_cast<uint16_t*>(tensor) + index) = bits();
  }

  __device__ __forceinline__ float operator[](int i) const {
    return i % 2 == 0 ? bf16x2::low(pairs[i / 2]) : bf16x2::high(pairs[i / 2]);
  }
};

}  // namespace prime_kernels::moe
