// The tile of a narrow GEMM: a few rows of one group, by two runs of columns.
#pragma once

#include <algorithm>

#include "common/uncovered.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kHalves = 2;
constexpr int kRowStep = 8;

// `kWarps` multiply, and one more loads. `kOccupancy` thread blocks share one of Hopper's multiprocessors.
template <int kRowsValue, int kColumnsValue, int kWarpsValue, int kOccupancyValue>
struct Shape {
  static constexpr int kRows = kRowsValue, kColumns = kColumnsValue, kWarps = kWarpsValue;
  static constexpr int kOccupancy = kOccupancyValue;
  static constexpr int kMultipliers = kWarps * kWarpSize, kThreads = kMultipliers + kWarpSize;
  // The columns that a warp multiplies at a time.
  static constexpr int kPieceColumns = std::min(kColumns / kWarps, 16);
  static constexpr bool kIsDeep = kPieceColumns < 16;
  static constexpr int kPieces = kColumns / kPieceColumns / kWarps;
  static constexpr int kHalfColumns = kColumns / kHalves;
  // So each half lies in one tile of scales.
  static_assert(scale_layout::kTileRows % kHalfColumns == 0);
};

// Each tile reads its rows again, so more rows need more columns.
using Tiny = Shape<16, 64, 4, 5>;
// For too few tiles to share a multiprocessor. Twice the warps leave half of each mma.sync empty, and have
// longer stages, so that they hide their own latencies.
using Deep = Shape<16, 64, 8, 2>;
using Small = Shape<32, 128, 4, 4>;
using Medium = Shape<64, 128, 8, 2>;
// Its seventeen warps have registers for no more rows.
using Large = Shape<112, 256, 16, 1>;

struct Tile : PairedTile {
  // Then only the first half's are loaded.
  __device__ bool halves_share_scales() const {
    return (column_of(0) ^ column_of(1)) < scale_layout::kTileRows;
  }
};

// Finds the rows of tile `index`, or leaves it none. A whole warp calls this, and one lane writes. Each
// thread block waits for it before its first load, so unlike the TileScheduler it takes all groups in one
// scan.
template <int kRows>
__device__ __forceinline__ void find_rows(Tile& tile, const PkGroups& groups, int index) {
  if (!groups.ends) {
    if (lane_index() > 0) return;
    tile.group = 0, tile.row = tile.scale_row = index * kRows,
    tile.rows = min(groups.rows - index * kRows, kRows);
    return;
  }
  const int share = ceil_div(groups.count, kWarpSize), first = lane_index() * share;
  int tiles = 0, scale_rows = 0;
  bool valid = true;
#pragma unroll 4
  for (int group = first; group < first + share; ++group) {
    const RowRange range = group_rows(groups, group);
    valid &= range.begin <= range.end && range.end <= groups.rows;
    tiles += (uint32_t(range.size()) + kRows - 1) / kRows;
    scale_rows += scale_layout::padded_rows(range.size());
  }
  if (lane_index() == 0) tile.rows = 0;
  __syncwarp();
  int skipped = index - (warp_inclusive_sum(tiles) - tiles);
  int scale_row = warp_inclusive_sum(scale_rows) - scale_rows;
  if (!__all_sync(kWholeWarp, valid) || skipped < 0 || skipped >= tiles) return;
  for (int group = first;; ++group) {
    const RowRange range = group_rows(groups, group);
    if (skipped * kRows < range.size()) {
      tile.group = group;
      tile.row = range.begin + skipped * kRows;
      tile.rows = min(range.end - tile.row, kRows);
      tile.scale_row = scale_row + skipped * kRows;
      return;
    }
    skipped -= ceil_div(range.size(), kRows);
    scale_row += scale_layout::padded_rows(range.size());
  }
}

}  // namespace prime_kernels::gemm::narrow
