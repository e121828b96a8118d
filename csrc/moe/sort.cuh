// A stable counting sort of the slots by expert. A thread block takes a run of slots, and a warp a stretch of
// that.
#pragma once

#include "common/groups.cuh"

namespace prime_kernels::moe {

constexpr int kSortThreads = PK_QUANTIZE_THREADS;
constexpr int kSortWarps = kSortThreads / kWarpSize;
constexpr int kIdsInFlight = 8;
// Bin `experts` counts the wrong ids.
constexpr int kMostBins = PK_MAX_GROUPS + 1;
constexpr int kNoBin = -1;

// Run number `index` of `count` runs, each of `slots` slots.
struct Run {
  int index, count, slots;
};

__device__ __forceinline__ int bin_of(const PkSort& sort, int64_t id) {
  return is_no_expert(id, sort.experts) ? kNoBin : uint64_t(id) < sort.experts ? id : sort.experts;
}

// Calls `body(slot, bin)` for this warp's stretch in rising order, with the whole warp. Past its end, `slot`
// is -1.
template <class Body>
__device__ __forceinline__ void for_each_slot(const PkSort& sort, Run own_run, Body body) {
  const int stretch = own_run.slots / kSortWarps,
            begin = own_run.index * own_run.slots + warp_index() * stretch;
  const int end = min(begin + stretch, sort.slot_count);
  for (int first = begin; first < end; first += kIdsInFlight * kWarpSize) {
    int64_t ids[kIdsInFlight];
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      const int slot = first + i * kWarpSize + lane_index();
      ids[i] = slot < end ? id_of(sort.ids, slot) : -1;
    }
#pragma unroll
    for (int i = 0; i < kIdsInFlight; ++i) {
      if (first + i * kWarpSize >= end) break;
      const int slot = first + i * kWarpSize + lane_index();
      body(slot < end ? slot : -1, bin_of(sort, ids[i]));
    }
  }
}

// What the sort has found of every bin. Lives in shared memory.
struct Bins {
  // First each warp's count, then how many of the bin's slots come before that warp's next one.
  int of_warps[kSortWarps][kMostBins];
  int sizes[kMostBins];
  int starts[kMostBins];

  __device__ __forceinline__ void count(const PkSort& sort, Run own_run, const int32_t* counts) {
    int* own = of_warps[warp_index()];
    for (int bin = lane_index(); bin <= sort.experts; bin += kWarpSize) own[bin] = 0;
    __syncwarp();
    for_each_slot(sort, own_run, [&](int, int bin) {
      if (bin != kNoBin) atomicAdd(&own[bin], 1);
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin <= sort.experts; bin += kSortThreads) {
      int before = 0, after = 0;
#pragma unroll 8
      for (int run = 0; run < own_run.count; ++run) {
        const int count = run == own_run.index ? 0 : counts[run * (sort.experts + 1) + bin];
        before += run < own_run.index ? count : 0;
        after += run < own_run.index ? 0 : count;
      }
      for (int warp = 0; warp < kSortWarps; ++warp) {
        const int count = of_warps[warp][bin];
        of_warps[warp][bin] = before;
        before += count;
      }
      sizes[bin] = before + after;
    }
    __syncthreads();
  }

  // starts[experts] is the end of them all.
  __device__ __forceinline__ void add_up(const PkSort& sort) {
    for (int first = 0, earlier = 0; threadIdx.x < kWarpSize && first <= sort.experts; first += kWarpSize) {
      const int bin = first + lane_index();
      const int padded = bin < sort.experts ? ceil_div(sizes[bin], sort.alignment) * sort.alignment : 0;
      const int end = earlier + warp_inclusive_sum(padded);
      if (bin <= sort.experts) starts[bin] = end - padded;
      earlier = __shfl_sync(kWholeWarp, end, kWarpSize - 1);
    }
    __syncthreads();
  }

  // For a row past the end, this gives the last expert.
  __device__ int expert_of_row(int experts, int row) const {
    int expert = 0;
    for (int span = experts; span > 1; span -= span / 2) {
      if (starts[expert + span / 2] <= row) expert += span / 2;
    }
    return expert;
  }
};

__device__ __forceinline__ void describe_rows(const PkSort& sort, Run own_run, const Bins& bins) {
  const int thread = own_run.index * kSortThreads + threadIdx.x, threads = own_run.count * kSortThreads;
  const int used = bins.starts[sort.experts];
  for (int row = (sort.block_experts ? 0 : used) + thread; row < sort.rows; row += threads) {
    const int expert = bins.expert_of_row(sort.experts, row);
    if (sort.block_experts && row % sort.block_rows == 0) sort.block_experts[row / sort.block_rows] = expert;
    if (row < bins.starts[expert] + bins.sizes[expert]) continue;
    sort.slots[row] = -1;
    if (sort.tokens) sort.tokens[row] = -1;
  }
  for (int expert = thread; sort.offsets && expert < sort.experts; expert += threads)
    sort.offsets[expert] = bins.starts[expert + 1];
  if (sort.used_rows && thread == 0) *sort.used_rows = bins.sizes[sort.experts] > 0 ? -1 : used;
}

// A whole thread block calls this. `counts` has the other runs' counts for each bin.
__device__ __forceinline__ void place_run(const PkSort& sort, Run own_run, const int32_t* counts) {
  __shared__ Bins bins;
  bins.count(sort, own_run, counts);
  bins.add_up(sort);
  int* placed = bins.of_warps[warp_index()];
  for_each_slot(sort, own_run, [&](int slot, int bin) {
    const uint32_t peers = __match_any_sync(kWholeWarp, bin),
                   earlier_peers = peers & ((1u << lane_index()) - 1);
    const bool has_expert = uint32_t(bin) < sort.experts;
    const int row = has_expert ? bins.starts[bin] + placed[bin] + __popc(earlier_peers) : 0;
    __syncwarp();
    if (has_expert) {
      if (earlier_peers == 0) placed[bin] += __popc(peers);
      sort.slots[row] = slot;
      if (sort.tokens) sort.tokens[row] = slot / sort.top_k;
    }
    if (sort.positions && slot >= 0)
      sort.positions[slot] = has_expert ? row : bin == kNoBin ? PK_NO_POSITION : PK_WRONG_POSITION;
    __syncwarp();
  });
  describe_rows(sort, own_run, bins);
}

}  // namespace prime_kernels::moe
