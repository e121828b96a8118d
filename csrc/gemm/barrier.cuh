// A wrapper for mbarriers, and a position in a ring of buffers that mbarriers guard. Each buffer has a full
// barrier, on which its consumers wait, and an empty barrier, on which its producer waits. The methods that
// reach across a cluster or count bytes need Hopper or later.
#pragma once

#include "common/warp.cuh"

namespace prime_kernels::gemm {

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives on the same barrier in the cluster's thread block `rank`.
  __device__ void arrive_at(int rank) {
    asm volatile(
        "{ .reg .b32 remote;\n"
        "mapa.shared::cluster.u32 remote, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  // Stores `word` in the copy of `target` that belongs to the cluster's thread block `rank`. The four bytes
  // count towards what that thread block's copy of this barrier expects.
  __device__ void send(int rank, int& target, int word) {
    asm volatile(
        "{ .reg .b32 barrier, target;\n"
        "mapa.shared::cluster.u32 barrier, %0, %2;\n"
        "mapa.shared::cluster.u32 target, %1, %2;\n"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [target], %3, [barrier]; }" ::"r"(
            address()),
        "r"(shared_address(&target)), "r"(rank), "r"(word)
        : "memory");
  }

  // Arrives, and makes the current phase also wait for `bytes` more bytes of asynchronous copies.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Makes this thread arrive once all the cp.async copies that it has started have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  // Waits until the phase with this parity has completed. 0x989680 lets one try sleep for up to 10 ms.
  __device__ void wait(uint32_t parity) {
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1, 0x989680;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
#else
    asm volatile(
        "{ .reg .pred done;\n"
        "retry: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done nanosleep.u32 20;\n"
        "@!done bra retry; }" ::"r"(address()),
        "r"(parity)
        : "memory");
#endif
  }

  __device__ uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// One thread's position in a ring of kSlots buffers. `lap` flips each time that the position wraps around,
// and is the parity of the full barrier's phase to wait for.
template <int kSlots>
struct RingPosition {
  int slot = 0;
  uint32_t lap = 0;

  __device__ void advance() { advance_within(kSlots); }

  // Advances in a ring that uses only its first `slots` buffers.
  __device__ void advance_within(int slots) {
    if (++slot == slots) {
      slot = 0;
      lap ^= 1;
    }
  }

  // `slots` is at most kSlots.
  __device__ void advance(int slots) {
    if ((slot += slots) >= kSlots) {
      slot -= kSlots;
      lap ^= 1;
    }
  }

  __device__ void wait_full(Barrier (&barriers)[kSlots]) const { barriers[slot].wait(lap); }

  // Returns at once on the first lap, when every buffer is empty.
  __device__ void wait_empty(Barrier (&barriers)[kSlots]) const { barriers[slot].wait(lap ^ 1); }
};

}  // namespace prime_kernels::gemm
