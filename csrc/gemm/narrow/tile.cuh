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
constexpr int kRowMultiple = 8;

struct ShapeName {
  int rows, columns;
  bool deep;

  bool operator==(const ShapeName&) const = default;
};

// `kWarps` consumer warps, and one producer. `kOccupancy` thread blocks share one of Hopper's
// multiprocessors. A long stage has 128 bytes of each column, however much K that is.
template <int kRowsValue, int kColumnsValue, int kWarpsValue, int kOccupancyValue,
          bool kHasLongStagesValue = false>
struct Shape {
  static constexpr int kRows = kRowsValue, kColumns = kColumnsValue, kWarps = kWarpsValue;
  static constexpr int kOccupancy = kOccupancyValue;
  static constexpr bool kHasLongStages = kHasLongStagesValue;
  static constexpr int kConsumerThreads = kWarps * kWarpSize, kThreads = kConsumerThreads + kWarpSize;
  // With more warps than pieces, the warps form teams, which take the stages in turn.
  static constexpr int kTeams = std::max(kWarps * kPieceColumns / kColumns, 1), kTeamWarps = kWarps / kTeams;
  static constexpr bool kIsDeep = kTeams > 1;
  static constexpr int kPieces = kColumns / kPieceColumns / kTeamWarps;
  static constexpr int kHalfColumns = kColumns / kHalves;
  static constexpr ShapeName kName{kRows, kColumns, kIsDeep};
  // Each half of the columns must lie in one tile of scales.
  static_assert(scale_layout::kTileRows % kHalfColumns == 0);

  // The GEMM's column for column `own` of a tile.
  static __device__ int column_in(const PairedTile& tile, uint32_t own) {
    return tile.column_of(own / kHalfColumns) + own % kHalfColumns;
  }
};

// Every tile of columns reads A again, so a tile with more rows needs more columns to pay for that.
using Tiny = Shape<16, 64, 4, 5>;
// For problems with too few tiles to hide latency by occupancy. Two teams decode long stages while the third
// multiplies. They pass the accumulators on, so the order of the sum does not change. A thread block takes
// only one such tile.
using Deep = Shape<16, 64, 12, 1, true>;
using Small = Shape<32, 128, 4, 4>;
using Medium = Shape<64, 128, 8, 2>;
// For NVFP4 and BF16 on Hopper.
using Tall = Shape<96, 128, 8, 2>;
// For shuffled NVFP4 on Hopper.
using LongTiny = Shape<16, 64, 4, 4, true>;

// For NVFP4 in the standard layout on Hopper. Each thread block has a table to decode by, so they are fewer
// and larger.
namespace tabled {
using Tiny = Shape<16, 64, 4, 2, true>;
using Small = Shape<32, 128, 8, 2>;
// Each warp has two pieces, which share their reads of A.
using Flat = Shape<32, 256, 8, 2>;
using Broad = Shape<64, 256, 16, 1>;
}  // namespace tabled

struct Tile : PairedTile {
  // Whether both halves lie in one tile of scales, which is then loaded only once.
  __device__ bool halves_share_scales() const {
    return (column_of(0) ^ column_of(1)) < scale_layout::kTileRows;
  }
};

// Finds the group and the rows of any tile. A whole warp calls it. A thread block cannot load anything until
// this is done, so unlike TileScheduler it scans all groups at once: each lane counts the tiles of a run of
// groups. One token's rows are not sorted, and each is a tile, if its id names an expert.
template <int kRows, bool kFindsScales>
class RowTiles {
 public:
  __device__ explicit RowTiles(const PkGemm& gemm)
      : groups_(gemm.groups), run_(ceil_div(gemm.groups.count, kWarpSize)), has_ids_(gemm.ids.data) {
    const PkGroups& groups = groups_;
    if (has_ids_) {
      const int64_t id = lane_index() < groups.rows ? id_of(gemm.ids, lane_index()) : -1;
      const uint32_t live = __ballot_sync(kWholeWarp, uint64_t(id) < groups.count);
      own_id_ = id, end_ = __popc(live << (kWarpSize - 1 - lane_index()));
    }
    if (!groups.ends) return;
    const int first = lane_index() * run_, last = min(first + run_, groups.count) - 1;
    // Clamping the index makes groups past the run empty. `group_rows` branches instead, which would
    // serialize the reads.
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

  // For an index past the last tile, the result has no rows.
  __device__ __forceinline__ Tile find(uint32_t index) const {
    Tile tile{};
    if (!groups_.ends && !has_ids_) {
      tile.row = tile.scale_row = index * kRows, tile.rows = max(min(groups_.rows - tile.row, kRows), 0);
      return tile;
    }
    const int owner = __ffs(__ballot_sync(kWholeWarp, index < end_)) - 1;
    if (owner < 0) return tile;
    if (has_ids_) {
      tile.group = of_lane(own_id_, owner), tile.row = tile.scale_row = owner, tile.rows = 1;
      return tile;
    }
    // Each lane now takes one group of the owner's run.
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

    // The totals of the lanes before this one.
    __device__ Counts before() const {
      return {warp_inclusive_sum(tiles) - tiles,
              kFindsScales ? warp_inclusive_sum(scale_rows) - scale_rows : 0};
    }
  };

  static __device__ int of_lane(int value, int lane) { return __shfl_sync(kWholeWarp, value, lane); }

  const PkGroups& groups_;
  int run_;
  bool has_ids_;
  int own_id_ = 0;
  Counts before_{};
  uint32_t end_ = 0;
};

}  // namespace prime_kernels::gemm::narrow
