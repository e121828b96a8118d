// How a thread block's tile is shared out, and how its left operand arrives.
#pragma once

#include "gemm/scheduler.cuh"
#include "gemm/sm90/tma.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kRows = PK_SM90_TILE_ROWS;
constexpr int kColumns = PK_SM90_TILE_COLUMNS;
constexpr int kCluster = PK_SM90_CLUSTER;
constexpr int kMultiplierColumns = kBoxLines;
constexpr int kMultipliers = kColumns / kMultiplierColumns;
constexpr int kPreparers = 2;
static_assert(kColumns == scale_layout::kTileRows);

// Each multiplier has one run of columns.
using Tile = PairedTile;

// What the formats for the BF16 tensor cores have in common.
struct Bf16Tiling {
  static constexpr int kDepth = kStageDepth;
  static constexpr int kOutBoxes = 2;
  static constexpr bool kPrepares = false;
};

// The operand that TMA leaves to gather.cuh.
enum class Gathered { kNone, kLeft, kRight };

__device__ __forceinline__ int cluster_rank() { return blockIdx.x % kCluster; }

// Loads the left operand's boxes, each thread block a share of them for the whole cluster. `box_at` takes a
// box's first row, counted from the tile's.
template <class BoxAt>
__device__ __forceinline__ void load_left(uint4 (&boxes)[kRows / kBoxLines][kBoxChunks],
                                          const PkTensorMap& map, Barrier& loaded, Gathered gathered,
                                          BoxAt box_at) {
  if (gathered == Gathered::kLeft) return;
#pragma unroll
  for (int i = 0; i < kRows / kBoxLines; i += kCluster) {
    const int box = i + cluster_rank();
    tma::multicast<kCluster>(boxes[box], map, box_at(box * kBoxLines), loaded);
  }
}

}  // namespace prime_kernels::gemm::sm90
