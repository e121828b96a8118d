// A stable counting sort of the slots by expert. A thread block takes a run of slots, and a warp a stretch of
// that. One kernel counts each run's experts and a second places the slots; a single run needs only the
// second.
#include <climits>

#include "abi.h"
#include "common/launch.cuh"
#include "common/warp.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kInFlight = 8;
// Bin `experts` counts the wrong ids.
constexpr int kMostBins = PK_MAX_GROUPS + 1;
constexpr int kNoBin = -1;

__device__ __forceinline__ int bin_of(const PkSort& sort, int64_t id) {
  return id == -1 || id == sort.experts ? kNoBin : uint64_t(id) < sort.experts ? id : sort.experts;
}

// Calls `body(slot, bin)` for this warp's stretch in rising order, with the whole warp. Past its end, `slot`
// is -1.
template <class Body>
__device__ __forceinline__ void for_each_slot(const PkSort& sort, int run_slots, Body body) {
  const int stretch = run_slots / kWarps, begin = blockIdx.x * run_slots + warp_index() * stretch;
  const int end = min(begin + stretch, sort.slot_count);
  for (int first = begin; first < end; first += kInFlight * kWarpSize) {
    int64_t ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int slot = first + i * kWarpSize + lane_index();
      ids[i] = slot >= end     ? -1
               : sort.wide_ids ? static_cast<const int64_t*>(sort.ids)[slot]
                               : static_cast<const int32_t*>(sort.ids)[slot];
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize >= end) break;
      const int slot = first + i * kWarpSize + lane_index();
      body(slot < end ? slot : -1, bin_of(sort, ids[i]));
    }
  }
}

__global__ __launch_bounds__(kThreads) void count_slots(const __grid_constant__ PkSort sort, int run_slots,
                                                        int32_t* counts) {
  __shared__ int own[kMostBins];
  for (int bin = threadIdx.x; bin <= sort.experts; bin += kThreads) own[bin] = 0;
  __syncthreads();
  for_each_slot(sort, run_slots, [&](int, int bin) {
    if (bin != kNoBin) atomicAdd(&own[bin], 1);
  });
  __syncthreads();
  for (int bin = threadIdx.x; bin <= sort.experts; bin += kThreads)
    counts[blockIdx.x * (sort.experts + 1) + bin] = own[bin];
}

// What the sort has found of every bin. Lives in shared memory.
struct Bins {
  // First each warp's count, then how many of the bin's slots come before that warp's next one.
  int of_warps[kWarps][kMostBins];
  int sizes[kMostBins];
  int starts[kMostBins];

  __device__ __forceinline__ void count(const PkSort& sort, int run_slots, const int32_t* counts) {
    int* own = of_warps[warp_index()];
    for (int bin = lane_index(); bin <= sort.experts; bin += kWarpSize) own[bin] = 0;
    __syncwarp();
    for_each_slot(sort, run_slots, [&](int, int bin) {
      if (bin != kNoBin) atomicAdd(&own[bin], 1);
    });
    __syncthreads();
    for (int bin = threadIdx.x; bin <= sort.experts; bin += kThreads) {
      int before = 0, after = 0;
#pragma unroll 8
      for (int run = 0; run < gridDim.x; ++run) {
        const int count = run == blockIdx.x ? 0 : counts[run * (sort.experts + 1) + bin];
        before += run < blockIdx.x ? count : 0;
        after += run < blockIdx.x ? 0 : count;
      }
      for (int warp = 0; warp < kWarps; ++warp) {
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

  // The last expert for a row past them all.
  __device__ int expert_of_row(int experts, int row) const {
    int expert = 0;
    for (int span = experts; span > 1; span -= span / 2) {
      if (starts[expert + span / 2] <= row) expert += span / 2;
    }
    return expert;
  }
};

__device__ __forceinline__ void describe_rows(const PkSort& sort, const Bins& bins) {
  const int thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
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

__global__ __launch_bounds__(kThreads) void place_slots(const __grid_constant__ PkSort sort, int run_slots,
                                                        const int32_t* counts) {
  __shared__ Bins bins;
  bins.count(sort, run_slots, counts);
  bins.add_up(sort);
  int* placed = bins.of_warps[warp_index()];
  for_each_slot(sort, run_slots, [&](int slot, int bin) {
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
  describe_rows(sort, bins);
}

// Ids start at -1 and only rise, so the outcome has no order. A wrong entry that names no slot spoils every
// one.
__global__ __launch_bounds__(kThreads) void unsort_slots(const __grid_constant__ PkSort sort) {
  constexpr int kWrongId = INT_MAX;
  int32_t* ids = const_cast<int32_t*>(static_cast<const int32_t*>(sort.ids));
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
  const LaunchShape shape{runs, moe::kThreads};
  if (runs > 1) {
    if (const cudaError_t status = launch<moe::count_slots>(shape, stream, *sort, run_slots, counts))
      return status;
  }
  return launch<moe::place_slots>(shape, stream, *sort, run_slots, counts);
}

int pk_unsort_slots(const PkSort* sort, int32_t grid, void* stream) {
  const cudaError_t status =
      cudaMemsetAsync(const_cast<void*>(sort->ids), 0xFF, sort->slot_count * sizeof(int32_t),
                      static_cast<cudaStream_t>(stream));
  return status ? status : launch<moe::unsort_slots>({grid, moe::kThreads}, stream, *sort);
}
