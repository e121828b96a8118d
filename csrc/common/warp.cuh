// Small helpers that every kernel uses.
#pragma once

#include <cstdint>

namespace prime_kernels {

constexpr int kWarpSize = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFFu;

__host__ __device__ constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// Tells the compiler that `value` is the same across the warp.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarpSize); }

__device__ __forceinline__ int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

}  // namespace prime_kernels
