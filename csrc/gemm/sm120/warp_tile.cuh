// How a consumer warp multiplies on sm_120 and sm_121 (run in an interpreter, not on the chip). These GPUs
// use Hopper's kernel, with mma.sync in place of wgmma, no clusters, and 99 KiB of shared memory.
//
// The operands are swapped, as on Hopper. A warp takes two pieces of 16 columns by half of the rows, and so
// reads half as much of A from shared memory as it would for one piece by all rows. It takes 16 rows, a unit,
// out of every 32, so that a tile with any number of rows is divided evenly among the warps. The four
// accumulators from acc[p][8 u + 4 h] on are the MMA result for piece p and the 8 rows in half h of unit u.
#pragma once

#include "gemm/box_fragment.cuh"
#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm120 {

using sm90::Gathered, sm90::kConsumers, sm90::Tile;
namespace tma = sm90::tma;

constexpr int kUnitStride = 32;

struct WarpTiling {
  static constexpr int kTileRows = PK_SM120_TILE_ROWS, kClusterSize = 1, kABoxRows = kBoxRows;
  // The whole result fits in a stage that it borrows from the ring (see sm90/result.cuh), so it has no room
  // of its own. The consumers need no more than the 168 registers that a thread starts with.
  static constexpr int kResultBoxes = 0, kRegisters = 168;
  static constexpr bool kHasWarpTiles = true, kPrepares = false, kSwaps = true;
};

// Calls `multiply(stage, left)` for each stage of a tile, where `left` is the K that remains from the start
// of that stage.
//
// Each stage is freed in the next iteration of the loop. If it were freed in the same iteration, ptxas would
// move the arrival on the empty barrier above the last multiplies. The arrival could then overtake the reads
// of shared memory that those multiplies wait for, and TMA could overwrite the stage too early.
template <int kK, class Feed, class Multiply>
__device__ __forceinline__ void for_each_stage(Feed feed, int k, Multiply multiply) {
  int slot = -1;
#pragma unroll 1
  for (int left = uniform(k); left > 0; left -= kK) {
    if (slot >= 0) feed.free(slot);
    slot = feed.take();
    multiply(feed[slot], left);
  }
  if (slot >= 0) feed.free(slot);
}

// One K step of a warp's operands.
template <PkProduct kProduct, int kUnits>
struct StepFragments {
  BoxFragment pieces[2], units[kUnits];

  template <class Stage>
  __device__ __forceinline__ void load(const Stage& stage, int step, int consumer, int first_piece,
                                       int first_row) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      pieces[i].template load<kBMajor<kProduct>, true>(stage.b[consumer], first_piece + i, step);
    load_units(stage, step, first_row);
  }

  template <class Stage>
  __device__ __forceinline__ void load_units(const Stage& stage, int step, int first_row) {
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int row = i * kUnitStride;
      units[i].template load<kAMajor<kProduct>, false>(stage.a[row / kBoxRows],
                                                       row % kBoxRows / 16 + first_row / 16, step);
    }
  }
};

}  // namespace prime_kernels::gemm::sm120
