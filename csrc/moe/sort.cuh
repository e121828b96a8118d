// The code that sort.cu and sort_few.cuh share. Both are stable counting sorts of the slots, with a bin for
// each expert. A thread block takes a run of consecutive slots, and each of its warps takes a stretch of that
// run. Each sort has a type `Bins`, which gives every bin's size in `sizes` and its first row in `starts`.
#pragma once

#include "abi/routing.h"
#include "common/groups.cuh"

namespace prime_kernels::moe {

constexpr int kSortThreads = PK_QUANTIZE_THREADS;
constexpr int kSortWarps = kSortThreads / kWarpSize;
constexpr int kIdsInFlight = 8;
// One extra bin, number `experts`, counts the invalid ids.
constexpr int kMostBins = PK_MAX_GROUPS + 1;
constexpr int kNoBin = -1;

// A thread block's run. It is number `index` of `count` runs, each of which has `slots` slots.
struct Run {
  int index, count, slots;
};

__device__ __forceinline__ int bin_of(const PkSort& sort, int64_t id) {
  return is_no_expert(id, sort.experts) ? kNoBin : uint64_t(id) < sort.experts ? id : sort.experts;
}

// Finds the expert of a sorted row by binary search. A row past the end gets the last expert.
template <class Bins>
__device__ int expert_of_row(const Bins& bins, int experts, int row) {
  int expert = 0;
  for (int span = experts; span > 1; span -= span / 2) {
    if (bins.starts[expert + span / 2] <= row) expert += span / 2;
  }
  return expert;
}

// Writes the outputs that depend only on the bins: `offsets`, `block_experts`, `used_rows`, the counters, and
// the -1 of each row that has no slot. All thread blocks of the sort share this work.
template <class Bins>
__device__ __forceinline__ void describe_rows(const PkSort& sort, Run own_run, const Bins& bins) {
  const int thread = own_run.index * kSortThreads + threadIdx.x, threads = own_run.count * kSortThreads;
  const int used = bins.starts[sort.experts];
  for (int row = (sort.block_experts ? 0 : used) + thread; row < sort.rows; row += threads) {
    const int expert = expert_of_row(bins, sort.experts, row);
    if (sort.block_experts && row % sort.block_rows == 0) sort.block_experts[row / sort.block_rows] = expert;
    if (row < bins.starts[expert] + bins.sizes[expert]) continue;
    sort.slots[row] = -1;
    if (sort.tokens) sort.tokens[row] = -1;
  }
  for (int expert = thread; sort.offsets && expert < sort.experts; expert += threads)
    sort.offsets[expert] = bins.starts[expert + 1];
  if (sort.tile_counters && thread < PK_TILE_COUNTERS) sort.tile_counters[thread] = 0;
  if (sort.used_rows && thread == 0) *sort.used_rows = bins.sizes[sort.experts] > 0 ? -1 : used;
}

// Writes up to 32 slots to their sorted rows. The whole warp must call this, with a slot or -1 in each lane.
// `peers` is the mask of the lanes that have the same bin as this lane. `placed` says how many of each bin's
// slots come before these, and is updated.
template <class Bins>
__device__ __forceinline__ void place_slot(const PkSort& sort, const Bins& bins, int* placed, int slot,
                                           int bin, uint32_t peers) {
  const uint32_t earlier_peers = peers & ((1u << lane_index()) - 1);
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
}

}  // namespace prime_kernels::moe
