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
struct Tile : PairedTile {
  // From `row` to the end of the left operand.
  int readable_rows;

  // TMA reads one address for every line that it fills with zeros, which all multiprocessors then wait for.
  // So a box goes on into the next group's rows, whose sums are never stored.
  __device__ tma::Corner left_box(int depth, int first) const {
    return tma::ragged(depth, row + first, readable_rows - first);
  }
};

// What the formats for the BF16 tensor cores have in common.
struct Bf16Tiling {
  static constexpr int kDepth = kStageDepth;
  static constexpr int kLeftBoxRows = kBoxLines;
  static constexpr int kResultBoxes = 2;
  static constexpr bool kPrepares = false;
};

// The operand that TMA leaves to gather.cuh.
enum class Gathered { kNone, kLeft, kRight };

__device__ __forceinline__ int cluster_rank() { return blockIdx.x % kCluster; }

// Loads the boxes that have the tile's rows, each thread block a share of them for the whole cluster.
// `box_at` takes a box's first row, counted from the tile's.
template <class BoxAt>
__device__ __forceinline__ void load_left(uint4 (&boxes)[kRows / kBoxLines][kBoxChunks], const Tile& tile,
                                          const PkTensorMap& map, Barrier& loaded, Gathered gathered,
                                          BoxAt box_at) {
  if (gathered == Gathered::kLeft) return;
#pragma unroll
  for (int i = 0; i < kRows / kBoxLines; i += kCluster) {
    const int box = i + cluster_rank();
    if (box * kBoxLines < tile.rows)
      tma::multicast<kCluster>(boxes[box], map, box_at(box * kBoxLines), loaded);
  }
}

}  // namespace prime_kernels::gemm::sm90
