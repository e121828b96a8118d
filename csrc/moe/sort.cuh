// A stable counting sort of the slots by expert. A thread block takes a run of slots, and a warp a stretch of
// that. Each needs the counts of the other runs. With few slots it counts those itself, which saves a launch.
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

// The lanes that have this lane's bin. __match_any_sync is slow when many of them differ.
__device__ __forceinline__ uint32_t lanes_with(int bin) {
  uint32_t lanes = kWholeWarp;
#pragma unroll
  for (int bit = 1; bit <= kMostBins; bit *= 2) {
    const bool is_set = (bin - kNoBin) & bit;
    lanes &= __ballot_sync(kWholeWarp, is_set) ^ (is_set ? 0 : kWholeWarp);
  }
  return lanes;
}

// Calls `body(slot, bin)` for this warp's stretch in rising order, with the whole warp. Past its end, `slot`
// is -1.
template <int kInFlight = kIdsInFlight, class Body>
__device__ __forceinline__ void for_each_slot(const PkSort& sort, Run own_run, Body body) {
  const int stretch = own_run.slots / kSortWarps,
            begin = own_run.index * own_run.slots + warp_index() * stretch;
  const int end = min(begin + stretch, sort.slot_count);
#pragma unroll 1
  for (int first = begin; first < end; first += kInFlight * kWarpSize) {
    int64_t ids[kInFlight];
    read_ids<kWarpSize>(ids, sort.ids, first + lane_index(), end - 1);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize >= end) break;
      const int slot = first + i * kWarpSize + lane_index();
      body(slot < end ? slot : -1, slot < end ? bin_of(sort, ids[i]) : kNoBin);
    }
  }
}

// What the sort has found of every bin. Lives in shared memory.
struct Bins {
  // First each warp's count, then how many of the bin's slots come before that warp's next one.
  int of_warps[kSortWarps][kMostBins];
  // These two first count the slots of the earlier runs and of the later ones.
  int starts[kMostBins];
  int sizes[kMostBins];

  __device__ __forceinline__ void clear(const PkSort& sort) {
    for (int bin = threadIdx.x; bin <= sort.experts; bin += kSortThreads) {
      starts[bin] = sizes[bin] = 0;
      for (int warp = 0; warp < kSortWarps; ++warp) of_warps[warp][bin] = 0;
    }
    __syncthreads();
  }

  // For runs of one slot a thread.
  __device__ __forceinline__ void count_all(const PkSort& sort, Run own_run) {
    for_each_slot(sort, {0, 1, own_run.count * kSortThreads}, [&](int slot, int bin) {
      const int warp = slot / kWarpSize - own_run.index * kSortWarps;
      if (bin != kNoBin) atomicAdd((warp < 0 ? starts : warp < kSortWarps ? of_warps[warp] : sizes) + bin, 1);
    });
  }

  __device__ __forceinline__ void count_own(const PkSort& sort, Run own_run, const int32_t* counts) {
    for_each_slot(sort, own_run, [&](int, int bin) {
      if (bin != kNoBin) atomicAdd(&of_warps[warp_index()][bin], 1);
    });
    for (int bin = threadIdx.x; bin <= sort.experts; bin += kSortThreads) {
      int before = 0, after = 0;
#pragma unroll 8
      for (int run = 0; run < own_run.count; ++run) {
        const int count = counts[run * (sort.experts + 1) + bin];
        before += run < own_run.index ? count : 0;
        after += run > own_run.index ? count : 0;
      }
      starts[bin] = before, sizes[bin] = after;
    }
  }

  // starts[experts] is the end of them all.
  __device__ __forceinline__ void add_up(const PkSort& sort) {
    __syncthreads();
    for (int bin = threadIdx.x; bin <= sort.experts; bin += kSortThreads) {
      int before = starts[bin];
      for (int warp = 0; warp < kSortWarps; ++warp) {
        const int count = of_warps[warp][bin];
        of_warps[warp][bin] = before;
        before += count;
      }
      sizes[bin] += before;
      starts[bin] = bin < sort.experts ? ceil_div(sizes[bin], sort.alignment) * sort.alignment : 0;
    }
    __syncthreads();
    if (warp_index() == 0) {
      const int share = sort.experts / kWarpSize + 1, first = lane_index() * share,
                last = min(first + share - 1, sort.experts);
      int rows = 0;
      for (int bin = first; bin <= last; ++bin) rows += starts[bin];
      int end = warp_inclusive_sum(rows);
      for (int bin = last; bin >= first; --bin) starts[bin] = end -= starts[bin];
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

// A whole thread block calls this. Unless `kIsFew`, `counts` has each run's count of each bin.
template <bool kIsFew>
__device__ __forceinline__ void place_run(const PkSort& sort, Run own_run, const int32_t* counts) {
  __shared__ Bins bins;
  bins.clear(sort);
  kIsFew ? bins.count_all(sort, own_run) : bins.count_own(sort, own_run, counts);
  bins.add_up(sort);
  int* placed = bins.of_warps[warp_index()];
  for_each_slot<kIsFew ? 1 : kIdsInFlight>(sort, own_run, [&](int slot, int bin) {
    const uint32_t peers = lanes_with(bin), earlier_peers = peers & ((1u << lane_index()) - 1);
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
