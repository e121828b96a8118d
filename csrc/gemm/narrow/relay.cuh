// Passes the accumulators from one team of the deep tile (see tile.cuh) to the next, through shared memory,
// after each stage. Each warp gives its accumulators to the warp that has the same columns in the next team.
#pragma once

#include "gemm/barrier.cuh"
#include "gemm/narrow/tile.cuh"

namespace prime_kernels::gemm::narrow {

template <class Shape>
class Relay {
 public:
  __device__ void init() {
    if (threadIdx.x < Shape::kWarps) given_[threadIdx.x].init(kWarpSize);
  }

  template <int kAccs>
  __device__ __forceinline__ void give(const float (&acc)[kAccs]) {
#pragma unroll
    for (int i = 0; i < kAccs; i += 4) slot(i) = {acc[i], acc[i + 1], acc[i + 2], acc[i + 3]};
    given_[(threadIdx.x / kWarpSize + Shape::kTeamWarps) % Shape::kWarps].arrive();
  }

  // Waits for the accumulators from the previous team. `turn` counts this warp's calls from 0.
  template <int kAccs>
  __device__ __forceinline__ void take(float (&acc)[kAccs], uint32_t turn) {
    given_[threadIdx.x / kWarpSize].wait(turn % 2);
#pragma unroll
    for (int i = 0; i < kAccs; i += 4) {
      const float4 given = slot(i);
      acc[i] = given.x, acc[i + 1] = given.y, acc[i + 2] = given.z, acc[i + 3] = given.w;
    }
  }

 private:
  static constexpr int kThreads = Shape::kTeamWarps * kWarpSize;

  __device__ float4& slot(int index) { return acc_[index / 4][threadIdx.x % kThreads]; }

  float4 acc_[Shape::kRows / kRowMultiple][kThreads];
  Barrier given_[Shape::kWarps];
};

}  // namespace prime_kernels::gemm::narrow
