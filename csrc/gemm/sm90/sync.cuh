// Hopper's barriers, and the position in a ring of buffers that they guard.
#pragma once

#include "common/warp.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupSize = kWarpgroupWarps * kWarpSize;

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // One arrival that stands for what every lane of the warp has done.
  __device__ void arrive_as_warp() {
    __syncwarp();
    if (lane_index() == 0) arrive();
  }

  // Arrives on this barrier's twin in the cluster's thread block `rank`.
  __device__ void arrive_at(int rank) {
    asm volatile(
        "{ .reg .b32 twin;\n"
        "mapa.shared::cluster.u32 twin, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // This thread arrives once its cp.async copies so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void wait(uint32_t parity) {
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 0x989680;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

template <int kSlots>
struct RingPosition {
  int slot = 0;
  uint32_t lap = 0;

  __device__ void advance() {
    if (++slot == kSlots) {
      slot = 0;
      lap ^= 1;
    }
  }

  __device__ void wait_filled(Barrier (&barriers)[kSlots]) const { barriers[slot].wait(lap); }

  // Passes at once on the first lap.
  __device__ void wait_freed(Barrier (&barriers)[kSlots]) const { barriers[slot].wait(lap ^ 1); }
};

// True in one lane of the warp, the same one every time.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected;
  asm volatile("{ .reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// Makes this thread's shared-memory writes visible to TMA and wgmma.
__device__ __forceinline__ void fence_for_async_readers() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Waits for kCount warpgroups, which all give the same `team`. Barrier 0 belongs to __syncthreads.
template <int kCount>
__device__ __forceinline__ void sync_warpgroups(int team) {
  asm volatile("bar.sync %0, %1;" ::"r"(team + 1), "n"(kCount * kWarpgroupSize) : "memory");
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

template <int kRegisters>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace prime_kernels::gemm::sm90
