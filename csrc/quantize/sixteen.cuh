// Holds sixteen BF16 values in registers. They are one block of NVFP4, or half a block of MXFP8.
#pragma once

#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels {

struct Sixteen {
  static constexpr int kValues = 16;

  uint32_t pairs[kValues / 2];

  static __device__ __forceinline__ Sixteen of(uint4 a, uint4 b) {
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  // kLastUse tells the caches that the values will not be read again.
  template <bool kLastUse = false>
  static __device__ __forceinline__ Sixteen load(const Sixteen* block) {
    const uint4* source = reinterpret_cast<const uint4*>(block);
    const uint4 a = kLastUse ? __ldcs(source) : __ldg(source);
    const uint4 b = kLastUse ? __ldcs(source + 1) : __ldg(source + 1);
    return of(a, b);
  }

  // Returns a copy whose origin the compiler cannot see. A rare branch works on such a copy, so that the
  // compiler cannot hoist the branch's work into the common path, where it would take up registers.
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
