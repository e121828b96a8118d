// Sorts few slots in one launch. Each thread block places a run that has one slot for each thread. It counts
// the slots of all runs for itself, so it needs no results from other thread blocks.
#pragma once

#include "moe/sort.cuh"

namespace prime_kernels::moe::few {

// Returns the mask of the lanes that have the same bin as this lane, by one vote for each bit of the bin.
// __match_any_sync gives the same mask, but is slow when many lanes differ.
__device__ __forceinline__ uint32_t lanes_with(int bin) {
  uint32_t lanes = kWholeWarp;
#pragma unroll
  for (int bit = 1; bit <= kMostBins; bit *= 2) {
    const bool is_set = (bin - kNoBin) & bit;
    lanes &= __ballot_sync(kWholeWarp, is_set) ^ (is_set ? 0 : kWholeWarp);
  }
  return lanes;
}

// Calls `body(slot, bin)` for each slot of this warp's stretch (its part of the run), 32 at a time in rising
// order. All lanes make every call. A lane that is past the end of the stretch gets the slot -1.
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

// The counts of every bin, in shared memory. A bin holds one expert's slots.
struct Bins {
  // At first, this counts the bin's slots in each warp's stretch. `add_up` then turns it into the number of
  // the bin's slots that come before the warp's next one.
  int of_warps[kSortWarps][kMostBins];
  // Until `add_up` runs, `starts` counts the bin's slots in earlier runs, and `sizes` counts those in later
  // runs.
  int starts[kMostBins];
  int sizes[kMostBins];

  __device__ __forceinline__ void clear(const PkSort& sort) {
    for (int bin = threadIdx.x; bin <= sort.experts; bin += kSortThreads) {
      starts[bin] = sizes[bin] = 0;
      for (int warp = 0; warp < kSortWarps; ++warp) of_warps[warp][bin] = 0;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void count(const PkSort& sort, Run own_run) {
    for_each_slot(sort, {0, 1, own_run.count * kSortThreads}, [&](int slot, int bin) {
      const int warp = slot / kWarpSize - own_run.index * kSortWarps;
      if (bin != kNoBin) atomicAdd((warp < 0 ? starts : warp < kSortWarps ? of_warps[warp] : sizes) + bin, 1);
    });
  }

  // Turns the counts into each bin's size and first row. starts[experts] is where the last expert's rows end.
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
};

// Sorts one run. The whole thread block must call this.
__device__ __forceinline__ void place_run(const PkSort& sort, Run own_run) {
  __shared__ Bins bins;
  bins.clear(sort);
  bins.count(sort, own_run);
  bins.add_up(sort);
  int* placed = bins.of_warps[warp_index()];
  for_each_slot<1>(sort, own_run,
                   [&](int slot, int bin) { place_slot(sort, bins, placed, slot, bin, lanes_with(bin)); });
  describe_rows(sort, own_run, bins);
}

}  // namespace prime_kernels::moe::few
