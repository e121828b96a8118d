// Sorts the slots by expert, and inverts such a sort. One kernel counts the slots of each expert in each run,
// and a second kernel places the slots. sort_few.cuh does both in one kernel when there are few slots.
// sort.cuh defines runs, stretches and bins.
#include <climits>

#include "common/launch.cuh"
#include "moe/sort_few.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = kSortThreads;

__device__ __forceinline__ Run own_run(int slots) { return {int(blockIdx.x), int(gridDim.x), slots}; }

// Calls `body(slot, bin)` for each slot of this warp's stretch (its part of the run), 32 at a time in rising
// order. All lanes make every call. A lane that is past the end of the stretch gets the slot -1.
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

// The counts of every bin, in shared memory. A bin holds one expert's slots. `sizes` counts a bin's slots in
// all runs.
struct Bins {
  // At first, this counts the bin's slots in each warp's stretch. `count` then turns it into the number of
  // the bin's slots that come before the warp's next one.
  int of_warps[kSortWarps][kMostBins];
  int sizes[kMostBins];
  int starts[kMostBins];

  __device__ __forceinline__ void count(const PkSort& sort, Run own_run, const int32_t* counts) {
    int* warp_counts = of_warps[warp_index()];
    for (int bin = lane_index(); bin <= sort.experts; bin += kWarpSize) warp_counts[bin] = 0;
    __syncwarp();
    for_each_slot(sort, own_run, [&](int, int bin) {
      if (bin != kNoBin) atomicAdd(&warp_counts[bin], 1);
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

  // Fills in `starts` by a prefix sum of the padded sizes. starts[experts] is where the last expert's rows
  // end.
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
};

__global__ __launch_bounds__(kThreads) void count_slots(const __grid_constant__ PkSort sort, int run_slots,
                                                        int32_t* counts) {
  __shared__ int histogram[kMostBins];
  for (int bin = threadIdx.x; bin <= sort.experts; bin += kThreads) histogram[bin] = 0;
  __syncthreads();
  for_each_slot(sort, own_run(run_slots), [&](int, int bin) {
    if (bin != kNoBin) atomicAdd(&histogram[bin], 1);
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin <= sort.experts; bin += kThreads)
    counts[blockIdx.x * (sort.experts + 1) + bin] = histogram[bin];
}

__global__ __launch_bounds__(kThreads) void place_slots(const __grid_constant__ PkSort sort, int run_slots,
                                                        const int32_t* counts) {
  pdl_wait();
  __shared__ Bins bins;
  const Run run = own_run(run_slots);
  bins.count(sort, run, counts);
  bins.add_up(sort);
  int* placed = bins.of_warps[warp_index()];
  for_each_slot(sort, run, [&](int slot, int bin) {
    place_slot(sort, bins, placed, slot, bin, __match_any_sync(kWholeWarp, bin));
  });
  describe_rows(sort, run, bins);
}

__global__ __launch_bounds__(kThreads) void place_slots_of_few(const __grid_constant__ PkSort sort,
                                                               int run_slots) {
  pdl_wait();
  few::place_run(sort, own_run(run_slots));
}

// Recovers each slot's expert from a sorted list. The ids start at -1 and change only by atomicMax, so the
// order of the threads does not matter. A slot that is listed twice, or under an invalid expert, gets
// kWrongId. The entries -1 and `slot_count` are padding. If any other entry names no valid slot, or
// `used_rows` is out of range, every slot gets kWrongId.
__global__ __launch_bounds__(kThreads) void unsort_slots(const __grid_constant__ PkSort sort) {
  constexpr int kWrongId = INT_MAX;
  int32_t* ids = const_cast<int32_t*>(static_cast<const int32_t*>(sort.ids.data));
  const int used = *sort.used_rows;
  bool spoiled = used < 0 || used > sort.rows;
  for (int row = blockIdx.x * kThreads + threadIdx.x; row < used && !spoiled; row += gridDim.x * kThreads) {
    const int slot = sort.slots[row];
    if (slot == -1 || slot == sort.slot_count) continue;
    spoiled = uint32_t(slot) >= sort.slot_count;
    const int bin = bin_of(sort, sort.block_experts[row / sort.block_rows]);
    if (spoiled || bin == kNoBin) continue;
    if (atomicMax(&ids[slot], bin) != -1 || bin == sort.experts) atomicMax(&ids[slot], kWrongId);
  }
  if (!__syncthreads_or(spoiled)) return;
  for (int slot = threadIdx.x; slot < sort.slot_count; slot += kThreads) atomicMax(&ids[slot], kWrongId);
}

}  // namespace
}  // namespace prime_kernels::moe

using namespace prime_kernels;

int pk_sort_slots(const PkSort* sort, int32_t runs, int32_t run_slots, int32_t* counts, void* stream) {
  const LaunchShape placing{.grid = runs, .threads = moe::kThreads, .pdl = true};
  if (!counts) return launch<moe::place_slots_of_few>(placing, stream, *sort, run_slots);
  const cudaError_t status =
      launch<moe::count_slots>({runs, moe::kThreads}, stream, *sort, run_slots, counts);
  return status ? status : launch<moe::place_slots>(placing, stream, *sort, run_slots, counts);
}

int pk_unsort_slots(const PkSort* sort, int32_t grid, void* stream) {
  const cudaError_t status =
      cudaMemsetAsync(const_cast<void*>(sort->ids.data), 0xFF, sort->slot_count * sizeof(int32_t),
                      static_cast<cudaStream_t>(stream));
  return status ? status : launch<moe::unsort_slots>({grid, moe::kThreads}, stream, *sort);
}
