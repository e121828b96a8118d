// Reading group offsets on the device, where they cannot be checked beforehand.
#pragma once

#include "abi.h"
#include "common/warp.cuh"
#include "prime_kernels/scale_layout.cuh"

namespace prime_kernels {

struct RowRange {
  int begin;
  int end;

  __device__ int size() const { return end - begin; }
  __device__ bool is_within(int rows) const { return begin <= end && end <= rows; }
};

// Groups past the last one are empty.
__device__ __forceinline__ RowRange group_rows(const PkGroups& groups, int group) {
  if (group >= groups.count) return {0, 0};
  if (!groups.ends) return {0, groups.rows};
  return {group == 0 ? 0 : __ldg(groups.ends + group - 1), __ldg(groups.ends + group)};
}

// Whether the offsets rise from zero and stay within the rows. A whole warp calls this.
__device__ __forceinline__ bool offsets_are_valid(const PkGroups& groups) {
  bool valid = true;
#pragma unroll 4
  for (int group = lane_index(); group < groups.count; group += kWarpSize)
    valid &= group_rows(groups, group).is_within(groups.rows);
  return __all_sync(kWholeWarp, valid);
}

// The rows that belong to a group, if the offsets are right.
__device__ __forceinline__ int live_rows(const PkGroups& groups) {
  return groups.ends ? __ldg(groups.ends + groups.count - 1) : groups.rows;
}

// The group that owns `row`. Even with wrong offsets, it is a valid index.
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

// Slots `first`, `first + kStride` and so on, or `last` in the place of a later one. No branch lies between
// the reads, which would make each wait for the one before. They skip L1, which may be stale before a PDL
// wait.
template <int kStride, int kCount>
__device__ __forceinline__ void read_ids(int64_t (&own)[kCount], const PkIds& ids, int first, int last) {
  const auto read = [&](const auto* data) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) own[i] = __ldcg(data + min(first + i * kStride, last));
  };
  ids.wide ? read(static_cast<const int64_t*>(ids.data)) : read(static_cast<const int32_t*>(ids.data));
}

// -1 and `experts` mean no expert. Any other id that is out of range is wrong.
__device__ __forceinline__ bool is_no_expert(int64_t id, int experts) { return id == -1 || id == experts; }

__device__ __forceinline__ int clamped(const PkGather& gather, uint32_t source) {
  return min(source, uint32_t(gather.rows - 1));
}

__device__ __forceinline__ int source_row(const PkGather& gather, int row) {
  return gather.sources ? clamped(gather, __ldg(gather.sources + row)) : row;
}

// Where each group's rows and block scales start, in shared memory. With wrong offsets, every group is empty.
class GroupTable {
 public:
  static constexpr int kThreads = PK_QUANTIZE_THREADS;

  // A whole thread block of kThreads calls this. Each thread takes a run of groups.
  __device__ __forceinline__ void build(const PkGroups& groups) {
    const int first = threadIdx.x * kRun, warp = threadIdx.x / kWarpSize;
    const bool has_groups = warp * kWarpSize * kRun < groups.count;
    bool valid = true;
    RowRange rows[kRun];
    uint32_t before = 0;
    if (has_groups) {
      uint32_t own = 0;
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        rows[i] = group_rows(groups, first + i);
        valid &= rows[i].is_within(groups.rows);
        own += scale_layout::padded_rows(rows[i].size());
      }
      before = warp_inclusive_sum(own) - own;
      if (lane_index() == kWarpSize - 1) scale_rows_of_warps_[warp] = before + own;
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

  // Where the block scales of `row`, which is below live_rows(), lie. `group` is a hint: on entry it is the
  // row's group or an earlier one, and on return it is the row's group.
  __device__ int scale_row(int row, int& group) const {
    if (row >= row_starts_[group + 1]) group = last_at_most(row_starts_, row, group);
    return scale_starts_[group] + row - row_starts_[group];
  }

  // The rows from the one whose scales lie in `scale_row`, below used_scale_rows(), to the end of its group.
  __device__ RowRange rest_of_group(int scale_row) const {
    const int group = last_at_most(scale_starts_, scale_row, 0);
    return {row_starts_[group] + scale_row - scale_starts_[group], row_starts_[group + 1]};
  }

 private:
  static constexpr int kRun = PK_MAX_GROUPS / kThreads;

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
