// Small helpers for warps and for asynchronous copies, which most kernels use.
#pragma once

#include <cstdint>

namespace prime_kernels {

constexpr int kWarpSize = 32;
constexpr uint32_t kWholeWarp = 0xFFFFFFFFu;

__host__ __device__ constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }

__device__ __forceinline__ int lane_index() { return threadIdx.x % kWarpSize; }

// Returns threadIdx.x in a way that the compiler cannot move, for use in an epilogue. With plain threadIdx.x,
// the compiler computes the epilogue's addresses before the mainloop, and they take up registers throughout.
__device__ __forceinline__ uint32_t fresh_thread_index() {
  uint32_t index = threadIdx.x;
  asm volatile("" : "+r"(index));
  return index;
}

// Returns lane 0's `value`, which lets the compiler know that the result is the same across the warp.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Applies `uniform` to each 32-bit word of a struct.
template <class T>
__device__ __forceinline__ T uniform_words(const T& value) {
  T copy;
#pragma unroll
  for (int i = 0; i < int(sizeof(T) / sizeof(int)); ++i)
    reinterpret_cast<int*>(&copy)[i] = uniform(reinterpret_cast<const int*>(&value)[i]);
  return copy;
}

// Returns the warp's index in its thread block. The whole warp must call this, or its shuffle may hang.
__device__ __forceinline__ int warp_index() { return uniform(threadIdx.x / kWarpSize); }

__device__ __forceinline__ int warp_inclusive_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int earlier = __shfl_up_sync(kWholeWarp, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// Returns the largest `value` in this lane's aligned group of kLanes lanes. The whole warp must call this.
template <int kLanes>
__device__ __forceinline__ uint32_t largest_among_lanes(uint32_t value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = max(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

template <int kLanes>
__device__ __forceinline__ float sum_among_lanes(float value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2)
    value = __fadd_rn(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts an asynchronous copy of 16 bytes into shared memory. If `real` is false, the copy reads nothing and
// writes zeros.
__device__ __forceinline__ void copy_or_zero(uint32_t target, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(real ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void copy_or_zero(uint4* target, const void* source, bool real) {
  copy_or_zero(shared_address(target), source, real);
}

// Hides from the compiler how a copy's two addresses were computed, so that it reaches nearby addresses by
// adding offsets. Otherwise it would keep a register for each nearby address, or compute each from scratch.
__device__ __forceinline__ void hide_origin(const char*& source, uint32_t& target) {
  asm volatile("" : "+l"(source), "+r"(target));
}

// Starts an asynchronous copy of 4 bytes into shared memory.
__device__ __forceinline__ void copy_word(uint32_t* target, const void* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(target)), "l"(source)
               : "memory");
}

// Prefetches a range of bytes into L2. Both arguments must be multiples of 16. It does nothing before Hopper.
__device__ __forceinline__ void prefetch_bytes(const void* source, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes));
#endif
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups of copies are still in flight.
template <int kPending>
__device__ __forceinline__ void wait_for_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

__device__ __forceinline__ void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

}  // namespace prime_kernels
