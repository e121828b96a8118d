// How teams of warps pass a tile's sums round, a stage at a time. Each warp has its own successor.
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

  template <int kSums>
  __device__ __forceinline__ void give(const float (&sums)[kSums]) {
#pragma unroll
    for (int i = 0; i < kSums; i += 4) own(i) = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
    given_[(threadIdx.x / kWarpSize + Shape::kTeamWarps) % Shape::kWarps].arrive();
  }

  template <int kSums>
  __device__ __forceinline__ void take(float (&sums)[kSums], uint32_t turn) {
    given_[threadIdx.x / kWarpSize].wait(turn % 2);
#pragma unroll
    for (int i = 0; i < kSums; i += 4) {
      const float4 given = own(i);
      sums[i] = given.x, sums[i + 1] = given.y, sums[i + 2] = given.z, sums[i + 3] = given.w;
    }
  }

 private:
  static constexpr int kThreads = Shape::kTeamWarps * kWarpSize;

  __device__ float4& own(int sum) { return sums_[sum / 4][threadIdx.x % kThreads]; }

  float4 sums_[Shape::kRows / kRowStep][kThreads];
  Barrier given_[Shape::kWarps];
};

}  // namespace prime_kernels::gemm::narrow
