// Hands out tiles from a global counter, in the order that clusters ask for them. A cluster can start late,
// when another stream's kernel holds its SMs. No tiles are reserved for such a cluster, so the others do its
// share.
#pragma once

#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

// This object lives in shared memory. The cluster's first thread block claims each tile, and sends the tile's
// index to the second.
class Claims {
 public:
  __device__ void init() { sent_.init(1), read_.init(1); }

  // Returns the index of the cluster's next tile. `turn` counts the calls from 0. The scheduler warps of both
  // thread blocks call this.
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
    // `index` is never negative. Testing it makes the arrival depend on the read of `index_`, so that the
    // first thread block cannot overwrite the word too early.
    if (is_first_lane && index >= 0) read_.arrive_at(0);
    return index;
  }

 private:
  Barrier sent_, read_;
  int index_;
};

}  // namespace prime_kernels::gemm::sm90
