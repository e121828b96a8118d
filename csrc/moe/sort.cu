// Sorting the slots by expert, and back. One kernel counts each run's experts and a second places the slots;
// few slots have a sort of their own.
#include <climits>

#include "common/launch.cuh"
#include "moe/sort_few.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = kSortThreads;

__device__ __forceinline__ Run own_run(int slots) { return {int(blockIdx.x), int(gridDim.x), slots}; }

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
};

__global__ __launch_bounds__(kThreads) void count_slots(const __grid_constant__ PkSort sort, int run_slots,
                                                        int32_t* counts) {
  __shared__ int own[kMostBins];
  for (int bin = threadIdx.x; bin <= sort.experts; bin += kThreads) own[bin] = 0;
  __syncthreads();
  for_each_slot(sort, own_run(run_slots), [&](int, int bin) {
    if (bin != kNoBin) atomicAdd(&own[bin], 1);
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin <= sort.experts; bin += kThreads)
    counts[blockIdx.x * (sort.experts + 1) + bin] = own[bin];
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

// Ids start at -1 and only rise, by atomicMax, so the order of the threads does not matter. An entry that
// names no valid slot marks every slot as wrong.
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
