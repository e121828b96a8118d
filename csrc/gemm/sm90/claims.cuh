// Hands out tiles in the order that clusters ask for them. A cluster that has to wait for a multiprocessor,
// because another stream's kernel holds one, then owes no work when it starts.
#pragma once

#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

// In shared memory. The cluster's first thread block claims each tile, and tells the second.
class Claims {
 public:
  __device__ void init() { sent_.init(1), read_.init(1); }

  // The index of the cluster's tile for `turn`, which counts from 0. Both scheduler warps call this.
  __device__ __forceinline__ int next(int* counter, int turn) {
    static_assert(kCluster == 2);
    const bool is_first_lane = lane_index() == 0;
    if (cluster_rank() == 0) {
      const int index = uniform(is_first_lane ? atomicAdd(counter, 1) : 0);
      read_.wait(~turn & 1);
      __syncwarp();
      if (is_first_lane) sent_.send(1, index_, index);
      return index;
    }
    if (is_first_lane) sent_.arrive_expecting(sizeof(index_));
    sent_.wait(turn & 1);
    const int index = uniform(index_);
    // The condition makes the arrival wait for the read.
    if (is_first_lane && index >= 0) read_.arrive_at(0);
    return index;
  }

 private:
  Barrier sent_, read_;
  int index_;
};

}  // namespace prime_kernels::gemm::sm90
