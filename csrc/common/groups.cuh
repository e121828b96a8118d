// Reads group offsets, expert ids and gather indices on the device. The host cannot check their values
// without waiting for the GPU, so the code here must be safe whatever they hold.
#pragma once

#include "abi/tensors.h"
#include "common/warp.cuh"
#include "prime_kernels/scale_layout.cuh"

namespace prime_kernels {

struct RowRange {
  int begin;
  int end;

  __device__ int size() const { return end - begin; }
  __device__ bool is_within(int rows) const { return begin <= end && end <= rows; }
};

// Returns a group's rows as the offsets give them, unchecked. A group past the last one is empty.
__device__ __forceinline__ RowRange group_rows(const PkGroups& groups, int group) {
  if (group >= groups.count) return {0, 0};
  if (!groups.ends) return {0, groups.rows};
  return {group == 0 ? 0 : __ldg(groups.ends + group - 1), __ldg(groups.ends + group)};
}

// Returns whether the offsets start at zero or above, never fall, and stay within the rows. The whole warp
// must call this.
__device__ __forceinline__ bool offsets_are_valid(const PkGroups& groups) {
  bool valid = true;
#pragma unroll 4
  for (int group = lane_index(); group < groups.count; group += kWarpSize)
    valid &= group_rows(groups, group).is_within(groups.rows);
  return __all_sync(kWholeWarp, valid);
}

// Returns the number of live rows, which are the rows that belong to some group. The result means nothing
// unless the offsets are valid.
__device__ __forceinline__ int live_rows(const PkGroups& groups) {
  return groups.ends ? __ldg(groups.ends + groups.count - 1) : groups.rows;
}

// Finds the group of `row` by binary search. The result is a valid group even if the offsets are invalid.
__device__ __forceinline__ int group_of_row(const PkGroups& groups, int row) {
  int group = 0;
  for (int span = groups.count; span > 1; span -= span / 2) {
    if (__ldg(groups.ends + group + span / 2 - 1) <= row) group += span / 2;
  }
  return group;
}

__device__ __forceinline__ int64_t id_of(const PkIds& ids, int slot) {
  return ids.wide ? static_cast<const int64_t*>(ids.data)[slot] : static_cast<const int32_t*>(ids.data)[slot];
}

// Reads the ids of slots `first`, `first + kStride` and so on. A slot past `last` is clamped to `last`,
// because a branch between the loads would make each load wait for the one before. The loads bypass L1, which
// may hold stale data before a PDL wait.
template <int kStride, int kCount>
__device__ __forceinline__ void read_ids(int64_t (&loaded)[kCount], const PkIds& ids, int first, int last) {
  const auto read = [&](const auto* data) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) loaded[i] = __ldcg(data + min(first + i * kStride, last));
  };
  ids.wide ? read(static_cast<const int64_t*>(ids.data)) : read(static_cast<const int32_t*>(ids.data));
}

// The ids -1 and `experts` both mean that a slot has no expert. Any other id out of range is an error.
__device__ __forceinline__ bool is_no_expert(int64_t id, int experts) { return id == -1 || id == experts; }

__device__ __forceinline__ int clamped(const PkGather& gather, uint32_t source) {
  return min(source, uint32_t(gather.rows - 1));
}

__device__ __forceinline__ int source_row(const PkGather& gather, int row) {
  return gather.sources ? clamped(gather, __ldg(gather.sources + row)) : row;
}

// A table in shared memory of where each group's rows and block scales start. A "scale row" is a row of the
// tensor of block scales, in which each group starts at a multiple of 128. If the offsets are invalid, every
// group in the table is empty.
class GroupTable {
 public:
  static constexpr int kThreads = PK_QUANTIZE_THREADS;

  // All kThreads threads of the thread block must call this. Each thread takes kRun consecutive groups, and a
  // prefix sum gives their first scale rows.
  __device__ __forceinline__ void build(const PkGroups& groups) {
    const int first = threadIdx.x * kRun, warp = threadIdx.x / kWarpSize;
    const bool has_groups = warp * kWarpSize * kRun < groups.count;
    bool valid = true;
    RowRange rows[kRun];
    uint32_t before = 0;
    if (has_groups) {
      uint32_t scale_rows = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        rows[i] = group_rows(groups, first + i);
        valid &= rows[i].is_within(groups.rows);
        scale_rows += scale_layout::padded_rows(rows[i].size());
      }
      before = warp_inclusive_sum(scale_rows) - scale_rows;
      if (lane_index() == kWarpSize - 1) scale_rows_of_warps_[warp] = before + scale_rows;
    }
    valid = __syncthreads_and(valid);
    if (has_groups) {
#pragma unroll 1
      for (int i = 0; i < warp; ++i) before += scale_rows_of_warps_[i];
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        before += scale_layout::padded_rows(rows[i].size());
        row_starts_[first + i + 1] = valid ? rows[i].end : 0;
        scale_starts_[first + i + 1] = valid ? before : 0;
      }
    }
    if (threadIdx.x == 0) {
      row_starts_[0] = scale_starts_[0] = 0;
      count_ = groups.count;
      valid_ = valid;
    }
    __syncthreads();
  }

  __device__ bool valid() const { return valid_; }
  __device__ int live_rows() const { return row_starts_[count_]; }
  __device__ int used_scale_rows() const { return scale_starts_[count_]; }
  __device__ int first_row(int group) const { return row_starts_[group]; }
  __device__ int size(int group) const { return row_starts_[group + 1] - row_starts_[group]; }
  __device__ int first_scale_row(int group) const { return scale_starts_[group]; }

  // Returns the scale row of `row`, which must be below live_rows(). `group` saves a search between calls: on
  // entry it must be the row's group or an earlier one, and on return it is the row's group.
  __device__ int scale_row(int row, int& group) const {
    if (row >= row_starts_[group + 1]) group = last_at_most(row_starts_, row, group);
    return scale_starts_[group] + row - row_starts_[group];
  }

  // Finds the row whose scales lie in `scale_row`, and returns the range from that row to the end of its
  // group. `scale_row` must be below used_scale_rows().
  __device__ RowRange rest_of_group(int scale_row) const {
    const int group = last_at_most(scale_starts_, scale_row, 0);
    return {row_starts_[group] + scale_row - scale_starts_[group], row_starts_[group + 1]};
  }

 private:
  static constexpr int kRun = PK_MAX_GROUPS / kThreads;

  // Returns the last group, from `group` on, whose entry in `starts` is at most `value`.
  __device__ int last_at_most(const int* starts, int value, int group) const {
    for (int span = count_ - group; span > 1; span -= span / 2) {
      if (starts[group + span / 2] <= value) group += span / 2;
    }
    return group;
  }

  int row_starts_[PK_MAX_GROUPS + 1];
  int scale_starts_[PK_MAX_GROUPS + 1];
  int scale_rows_of_warps_[kThreads / kWarpSize];
  int count_;
  bool valid_;
};

}  // namespace prime_kernels
