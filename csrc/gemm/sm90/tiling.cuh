// Defines how the wide kernel divides a tile among a thread block's warps, and how it loads A.
#pragma once

#include "gemm/scheduler.cuh"
#include "gemm/sm90/tma.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kRows = PK_SM90_TILE_ROWS;
constexpr int kColumns = PK_SM90_TILE_COLUMNS;
constexpr int kCluster = PK_SM90_CLUSTER;
constexpr int kConsumerColumns = kBoxRows;
constexpr int kConsumers = kColumns / kConsumerColumns;
constexpr int kPreparers = 2;
static_assert(kColumns == scale_layout::kTileRows);

// With swapped operands, each consumer takes one of the PairedTile's two ranges of columns.
struct Tile : PairedTile {
  // The number of rows from `row` to the end of A.
  int readable_rows;

  // The TMA coordinates of the box of A that starts at `k` and at the tile's row `first`.
  //
  // Having TMA zero-fill the rows past a group's end is slow, because it reads the same address for each such
  // row, from every SM. So the box runs on into the next group's rows, whose results are never stored.
  __device__ tma::Corner a_box(int k, int first) const {
    return tma::ragged(k, row + first, readable_rows - first);
  }
};

// What all of Hopper's Formats have in common. kernel.cuh says what a Format is.
struct WgmmaTiling {
  static constexpr int kTileRows = kRows, kClusterSize = kCluster;
  static constexpr bool kHasWarpTiles = false;
};

// What the Formats for the BF16 tensor cores have in common.
struct Bf16Tiling : WgmmaTiling {
  static constexpr int kK = kStageK;
  static constexpr int kABoxRows = kBoxRows;
  static constexpr int kResultBoxes = 2;
  static constexpr int kRegisters = 224;
  static constexpr bool kPrepares = false, kSwaps = true;
};

// The operand that the producers gather by cp.async (see gather.cuh), and that TMA therefore does not load.
enum class Gathered { kNone, kA, kB };

template <int kClusterSize = kCluster>
__device__ __forceinline__ int cluster_rank() {
  return blockIdx.x % kClusterSize;
}

// Loads the boxes of A that hold the tile's rows. Each thread block loads a share of the boxes, and
// multicasts them to the cluster. `box_at(row)` returns the coordinates of the box that starts at the tile's
// row `row`.
template <int kClusterSize, int kBoxes, class BoxAt>
__device__ __forceinline__ void load_a(uint4 (&boxes)[kBoxes][kBoxChunks], const Tile& tile,
                                       const PkTensorMap& map, Barrier& full, Gathered gathered,
                                       BoxAt box_at) {
  if (gathered == Gathered::kA) return;
#pragma unroll
  for (int i = 0; i < kBoxes; i += kClusterSize) {
    const int box = i + cluster_rank<kClusterSize>();
    if (box * kBoxRows < tile.rows)
      tma::multicast<kClusterSize>(boxes[box], map, box_at(box * kBoxRows), full);
  }
}

}  // namespace prime_kernels::gemm::sm90
