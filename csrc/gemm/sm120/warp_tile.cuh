// sm_120 and sm_121 (not run on the chip) take Hopper's kernel, with mma.sync in the place of wgmma, no
// clusters, and 99 KiB of shared memory.
//
// The operands are swapped, as on Hopper. A warp takes two pieces of 16 columns, so that it reads half as
// much shared memory, and 16 rows out of every 32, so that any width is shared evenly. Its acc[p][8 u + 4 h]
// is the 16 x 8 result of piece p by the half h of its unit u of rows.
#pragma once

#include "gemm/box_fragment.cuh"
#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm120 {

using sm90::Gathered, sm90::kConsumers, sm90::Tile;
namespace tma = sm90::tma;

constexpr int kUnitStride = 32;

struct WarpTiling {
  static constexpr int kTileRows = PK_SM120_TILE_ROWS, kClusterSize = 1, kABoxRows = kBoxRows;
  // The result fits a stage. The consumers need no more registers than they start with.
  static constexpr int kResultBoxes = 0, kRegisters = 168;
  static constexpr bool kHasWarpTiles = true, kPrepares = false, kSwaps = true;
};

// Calls `multiply(stage, left)` with each stage of a tile, and the K from that stage on.
//
// A stage is freed in the next turn of the loop. Within one turn, ptxas would move the arrival above the last
// multiplies, where it could overtake the reads that they wait for.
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
#pragma unroll
    for (int i = 0; i < kUnits; ++i) {
      const int row = i * kUnitStride;
      units[i].template load<kAMajor<kProduct>, false>(stage.a[row / kBoxRows],
                                                       row % kBoxRows / 16 + first_row / 16, step);
    }
  }
};

}  // namespace prime_kernels::gemm::sm120
