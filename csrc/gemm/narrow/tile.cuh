// The tile of a narrow GEMM: a few rows of one group, by two runs of columns.
#pragma once

#include <algorithm>

#include "common/uncovered.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kHalves = 2;
// The columns that a warp multiplies at a time.
constexpr int kPieceColumns = 16;
constexpr int kRowStep = 8;

struct ShapeName {
  int rows, columns;
  bool deep;

  bool operator==(const ShapeName&) const = default;
};

// `kWarps` multiply, and one more loads. `kOccupancy` thread blocks share one of Hopper's multiprocessors.
template <int kRowsValue, int kColumnsValue, int kWarpsValue, int kOccupancyValue>
struct Shape {
  static constexpr int kRows = kRowsValue, kColumns = kColumnsValue, kWarps = kWarpsValue;
  static constexpr int kOccupancy = kOccupancyValue;
  static constexpr int kMultipliers = kWarps * kWarpSize, kThreads = kMultipliers + kWarpSize;
  // With more warps than pieces, teams of them take the stages by turns.
  static constexpr int kTeams = std::max(kWarps * kPieceColumns / kColumns, 1), kTeamWarps = kWarps / kTeams;
  static constexpr bool kIsDeep = kTeams > 1;
  static constexpr int kPieces = kColumns / kPieceColumns / kTeamWarps;
  static constexpr int kHalfColumns = kColumns / kHalves;
  static constexpr ShapeName kName{kRows, kColumns, kIsDeep};
  // So each half lies in one tile of scales.
  static_assert(scale_layout::kTileRows % kHalfColumns == 0);
};

// Each tile reads its rows again, so more rows need more columns.
using Tiny = Shape<16, 64, 4, 5>;
// For too few tiles to hide one another's latencies. Two teams decode long stages while the third multiplies,
// and they pass the sums round, so the order of the sum stays as it is. A thread block takes one.
using Deep = Shape<16, 64, 12, 1>;
using Small = Shape<32, 128, 4, 4>;
using Medium = Shape<64, 128, 8, 2>;
// Only 4-bit weights leave it room for three stages.
using Tall = Shape<96, 128, 8, 2>;

struct Tile : PairedTile {
  // Then only the first half's are loaded.
  __device__ bool halves_share_scales() const {
    return (column_of(0) ^ column_of(1)) < scale_layout::kTileRows;
  }
};

// Finds the rows of any tile. A whole warp drives it. A thread block waits for this before its first load, so
// unlike the TileScheduler it takes all groups in one scan: each lane counts a run of them.
template <int kRows, bool kFindsScales>
class RowTiles {
 public:
  __device__ explicit RowTiles(const PkGroups& groups)
      : groups_(groups), run_(ceil_div(groups.count, kWarpSize)) {
    if (!groups.ends) return;
    const int first = lane_index() * run_, last = min(first + run_, groups.count) - 1;
    // So groups past the run are empty. By `group_rows`, which branches, each read would wait for the last.
    const auto end_of = [&](int group) { return __ldg(groups.ends + min(group, last)); };
    Counts own{};
    RowRange range{0, first == 0 ? 0 : end_of(first - 1)};
    bool valid = end_of(last) <= groups.rows;
#pragma unroll 1
    for (int done = 0; done < run_; done += kGroupsAtOnce) {
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) {
        range = {range.end, end_of(first + done + i)};
        valid &= range.begin <= range.end;
        own.tiles += Counts::of(range).tiles, own.scale_rows += Counts::of(range).scale_rows;
      }
    }
    before_ = own.before();
    end_ = __all_sync(kWholeWarp, valid) ? before_.tiles + own.tiles : 0;
  }

  // Past the last tile, it has no rows.
  __device__ __forceinline__ Tile find(uint32_t index) const {
    Tile tile{};
    if (!groups_.ends) {
      tile.row = tile.scale_row = index * kRows, tile.rows = max(min(groups_.rows - tile.row, kRows), 0);
      return tile;
    }
    const int owner = __ffs(__ballot_sync(kWholeWarp, index < end_)) - 1;
    if (owner < 0) return tile;
    // The lanes now share the owner's run.
    const RowRange range =
        lane_index() < run_ ? group_rows(groups_, owner * run_ + lane_index()) : RowRange{0, 0};
    const Counts own = Counts::of(range), before = own.before();
    const uint32_t skipped = index - of_lane(before_.tiles, owner) - before.tiles;
    const int lane = __ffs(__ballot_sync(kWholeWarp, skipped < own.tiles)) - 1,
              first = of_lane(skipped, lane) * kRows;
    tile.group = uniform(owner * run_ + lane);
    tile.row = of_lane(range.begin, lane) + first;
    tile.rows = min(of_lane(range.end, lane) - tile.row, kRows);
    if (kFindsScales)
      tile.scale_row = of_lane(before_.scale_rows, owner) + of_lane(before.scale_rows, lane) + first;
    return tile;
  }

 private:
  static constexpr int kGroupsAtOnce = 4;

  struct Counts {
    uint32_t tiles, scale_rows;

    static __device__ Counts of(RowRange range) {
      return {(uint32_t(range.size()) + kRows - 1) / kRows,
              uint32_t(scale_layout::padded_rows(range.size()))};
    }

    // Of the lanes before this one.
    __device__ Counts before() const {
      return {warp_inclusive_sum(tiles) - tiles,
              kFindsScales ? warp_inclusive_sum(scale_rows) - scale_rows : 0};
    }
  };

  static __device__ int of_lane(int value, int lane) { return __shfl_sync(kWholeWarp, value, lane); }

  const PkGroups& groups_;
  int run_;
  Counts before_{};
  uint32_t end_ = 0;
};

}  // namespace prime_kernels::gemm::narrow
