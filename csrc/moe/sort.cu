// Sorting the slots by expert, and back. One kernel counts each run's experts and a second places the slots;
// few slots need only the second.
#include <climits>

#include "common/launch.cuh"
#include "moe/sort.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = kSortThreads;

__device__ __forceinline__ Run own_run(int slots) { return {int(blockIdx.x), int(gridDim.x), slots}; }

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

template <bool kIsFew>
__global__ __launch_bounds__(kThreads) void place_slots(const __grid_constant__ PkSort sort, int run_slots,
                                                        const int32_t* counts) {
  pdl_wait();
  place_run<kIsFew>(sort, own_run(run_slots), counts);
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
  if (!counts) return launch<moe::place_slots<true>>(placing, stream, *sort, run_slots, counts);
  const cudaError_t status =
      launch<moe::count_slots>({runs, moe::kThreads}, stream, *sort, run_slots, counts);
  return status ? status : launch<moe::place_slots<false>>(placing, stream, *sort, run_slots, counts);
}

int pk_unsort_slots(const PkSort* sort, int32_t grid, void* stream) {
  const cudaError_t status =
      cudaMemsetAsync(const_cast<void*>(sort->ids.data), 0xFF, sort->slot_count * sizeof(int32_t),
                      static_cast<cudaStream_t>(stream));
  return status ? status : launch<moe::unsort_slots>({grid, moe::kThreads}, stream, *sort);
}
