// Sixteen BF16 values in registers.
#pragma once

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels {

struct Sixteen {
  static constexpr int kValues = 16;

  uint32_t pairs[kValues / 2];

  static __device__ __forceinline__ Sixteen of(uint4 a, uint4 b) {
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  template <bool kLastUse = false>
  static __device__ __forceinline__ Sixteen load(const Sixteen* block) {
    const uint4* source = reinterpret_cast<const uint4*>(block);
    const uint4 a = kLastUse ? __ldcs(source) : __ldg(source);
    const uint4 b = kLastUse ? __ldcs(source + 1) : __ldg(source + 1);
    return of(a, b);
  }

  // A copy that the compiler cannot see through. Rare branches take one, so that no work is hoisted out of
  // them to crowd the registers.
  __device__ __forceinline__ Sixteen opaque() const {
    Sixteen copy = *this;
#pragma unroll
    for (uint32_t& pair : copy.pairs) asm volatile("" : "+r"(pair));
    return copy;
  }

  __device__ __forceinline__ float operator[](int i) const {
    return i % 2 == 0 ? bf16x2::low(pairs[i / 2]) : bf16x2::high(pairs[i / 2]);
  }

  template <bf16x2::Nan kRule>
  __device__ __forceinline__ float largest() const {
    return bf16x2::largest_magnitude<kRule>(pairs);
  }
};

}  // namespace prime_kernels
