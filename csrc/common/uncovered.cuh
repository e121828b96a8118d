// The rows of an output that belong to no group.
#pragma once

#include "common/groups.cuh"
#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels {

// Writes zeros in the rows past the last group, or NaN everywhere if the offsets are
// wrong. Whole warps make one, `threads` threads of each thread block, of which this is number `thread`.
class UncoveredRows {
 public:
  __device__ UncoveredRows(const PkGroups& groups, int rows, int covered, int thread, int threads)
      : valid_(offsets_are_valid(groups)),
        rows_(rows),
        first_(valid_ ? covered : 0),
        thread_(thread),
        threads_(threads) {}

  __device__ int covered() const { return first_; }

  __device__ void fill_bf16(void* tensor, int width) const {
    const uint32_t pair = filler();
    fill(static_cast<uint4*>(tensor), width / 8, uint4{pair, pair, pair, pair});
  }

  __device__ void fill_floats(float* tensor, int width) const {
    fill(tensor, width, __uint_as_float(filler()));
  }

 private:
  __device__ uint32_t filler() const { return valid_ ? 0 : bf16x2::kNan; }

  template <class Item>
  __device__ void fill(Item* items, int64_t row_items, Item item) const {
    if (!items) return;
#pragma unroll 1
    for (int64_t i = first_ * row_items + int64_t(blockIdx.x) * threads_ + thread_; i < rows_ * row_items;
         i += int64_t(gridDim.x) * threads_) {
      items[i] = item;
    }
  }

  bool valid_;
  int rows_, first_, thread_, threads_;
};

}  // namespace prime_kernels
