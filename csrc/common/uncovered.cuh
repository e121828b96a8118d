// Fills the rows of an output that no group covers, so that a result never holds uninitialized memory.
#pragma once

#include "common/groups.cuh"
#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels {

// Zeroes the block scales of the rows from `first` up to `end`. A row has `blocks` blocks. The work is shared
// by `threads` threads, and the caller is number `thread` among them.
__device__ __forceinline__ void zero_scale_rows(uint8_t* scales, int first, int end, int blocks, int thread,
                                                int threads) {
  const int rows = end - first;
  for (int i = thread; i < rows * ceil_div(blocks, scale_layout::kTileBlocks); i += threads) {
    const int64_t offset =
        scale_layout::row_offset(first + i % rows, blocks) + i / rows * scale_layout::kTileBytes;
    *reinterpret_cast<uint32_t*>(scales + offset) = 0;
  }
}

// Shares the work of `zero_scale_rows` among the grid's first 1024 thread blocks, with `threads` threads in
// each. With that limit, the number of threads fits in an int however large the grid is.
__device__ __forceinline__ void zero_scale_rows_as_grid(uint8_t* scales, int first, int end, int blocks,
                                                        int thread, int threads) {
  const int sharers = min(gridDim.x, 1024);
  if (blockIdx.x < sharers)
    zero_scale_rows(scales, first, end, blocks, blockIdx.x * threads + thread, sharers * threads);
}

// Writes zeros in the rows past the last group, which ends at row `covered`. If the offsets are invalid, it
// writes NaN in all rows, which is how a GPU reports that error. Every thread block takes part with `threads`
// threads, which must be whole warps. The caller is number `thread` among them.
class UncoveredRows {
 public:
  __device__ UncoveredRows(const PkGroups& groups, int rows, int covered, int thread, int threads)
      : valid_(offsets_are_valid(groups)),
        rows_(rows),
        first_(valid_ ? covered : 0),
        thread_(thread),
        threads_(threads) {}

  // Returns the number of leading rows that the caller must write itself. It is 0 if the offsets are invalid.
  __device__ int covered() const { return first_; }

  __device__ void fill_bf16(void* tensor, int width) const {
    const uint32_t pair = filler();
    fill(static_cast<uint4*>(tensor), width / 8, uint4{pair, pair, pair, pair});
  }

  __device__ void fill_floats(float* tensor, int width) const {
    fill(tensor, width, __uint_as_float(filler()));
  }

  // Zeroes the padding rows of the block scales. The output must be one group that has all the rows.
  __device__ void fill_scales(uint8_t* scales, int scale_rows, int blocks) const {
    zero_scale_rows_as_grid(scales, rows_, scale_rows, blocks, thread_, threads_);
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
