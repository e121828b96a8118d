// Synchronization among Hopper's warpgroups and clusters, and the moving of registers between warpgroups.
#pragma once

#include "gemm/barrier.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

// Returns true in one lane of the warp, and in the same lane every time.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Makes the writes to shared memory that this thread has made, or waited for, visible to TMA and wgmma.
__device__ __forceinline__ void fence_for_async_readers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A barrier among kCount warpgroups, which must all pass the same `team`. It uses hardware barrier
// `team + 1`, because barrier 0 belongs to __syncthreads.
template <int kCount>
__device__ __forceinline__ void sync_warpgroups(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(kCount * kWarpgroupSize) : "memory");
}

template <int kBlocks>
__device__ __forceinline__ void sync_cluster() {
  if constexpr (kBlocks == 1)
    __syncthreads();
  else
    asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// Changes the registers of each thread in the warpgroup from kFrom to kTo. The whole warpgroup calls this.
template <int kFrom, int kTo>
__device__ __forceinline__ void set_registers() {
  if constexpr (kTo < kFrom) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kTo));
  if constexpr (kTo > kFrom) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kTo));
}

}  // namespace prime_kernels::gemm::sm90
