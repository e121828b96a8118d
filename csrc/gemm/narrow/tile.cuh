// The narrow GEMM's tile shapes, and how a thread block finds its tiles. A tile is a few rows of one group by
// two ranges of columns, its halves (see PairedTile).
#pragma once

#include <algorithm>

#include "common/uncovered.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kHalves = 2;
// A piece is the 16 columns that a warp multiplies at a time.
constexpr int kPieceColumns = 16;
constexpr int kRowMultiple = 8;

struct ShapeName {
  int rows, columns;
  bool deep;

  bool operator==(const ShapeName&) const = default;
};

// A tile of kRows by kColumns, for a thread block with kWarps consumer warps and one producer warp.
// kOccupancy thread blocks share an SM on Hopper. With kHasLongStages, a stage holds 128 bytes of each
// column's weights, which for NVFP4 is twice the usual K.
template <int kRowsValue, int kColumnsValue, int kWarpsValue, int kOccupancyValue,
          bool kHasLongStagesValue = false>
struct Shape {
  static constexpr int kRows = kRowsValue, kColumns = kColumnsValue, kWarps = kWarpsValue;
  static constexpr int kOccupancy = kOccupancyValue;
  static constexpr bool kHasLongStages = kHasLongStagesValue;
  static constexpr int kConsumerThreads = kWarps * kWarpSize, kThreads = kConsumerThreads + kWarpSize;
  // If there are more warps than pieces, the warps form teams. Each team covers all the columns, and the
  // teams take the stages in turn.
  static constexpr int kTeams = std::max(kWarps * kPieceColumns / kColumns, 1), kTeamWarps = kWarps / kTeams;
  static constexpr bool kIsDeep = kTeams > 1;
  static constexpr int kPieces = kColumns / kPieceColumns / kTeamWarps;
  static constexpr int kHalfColumns = kColumns / kHalves;
  // The chunks in a row of the rounded result. The extra one avoids bank conflicts in the transposing writes.
  static constexpr int kResultChunks = kColumns / kChunkValues + 1;
  static constexpr ShapeName kName{kRows, kColumns, kIsDeep};
  // Each half of the columns must lie in one tile of scales.
  static_assert(scale_layout::kTileRows % kHalfColumns == 0);

  // Converts a column of the tile to a column of the GEMM.
  static __device__ int column_in(const PairedTile& tile, uint32_t column) {
    return tile.column_of(column / kHalfColumns) + column % kHalfColumns;
  }
};

// Every tile of columns reads its rows of A again, so a shape with more rows also has more columns to spread
// that cost over.
using Tiny = Shape<16, 64, 4, 5>;
// The deep tile is for problems with too few tiles to hide latency by occupancy. It has three teams, of which
// two decode long stages while the third multiplies. The teams pass the accumulators on (see relay.cuh), so
// the order of the sum does not change. A thread block takes only one deep tile.
using Deep = Shape<16, 64, 12, 1, true>;
using Small = Shape<32, 128, 4, 4>;
using Medium = Shape<64, 128, 8, 2>;
// Only Hopper has this shape, for BF16 and for four-bit weights.
using Tall = Shape<96, 128, 8, 2>;
// Only Hopper has this shape, for shuffled NVFP4, and for four-bit weights on the FP8 tensor cores.
using LongTiny = Shape<16, 64, 4, 4, true>;

// Hopper has these shapes for BF16 by four-bit weights in the standard layout, beside Deep, Medium and Tall.
// In these, and in Deep, each thread block holds the TableDecoder's 32 KiB table, so these shapes put fewer
// and larger thread blocks on an SM.
namespace tabled {
using Tiny = Shape<16, 64, 4, 2, true>;
using Small = Shape<32, 128, 8, 2>;
// In Flat, each warp has two pieces, which share their reads of A.
using Flat = Shape<32, 256, 8, 2>;
using Broad = Shape<64, 256, 16, 1>;
}  // namespace tabled

struct Tile : PairedTile {
  // Whether both halves lie in one tile of scales, which is then loaded only once.
  __device__ bool halves_share_scales() const {
    return (column_of(0) ^ column_of(1)) < scale_layout::kTileRows;
  }
};

// Finds the group and the rows of any tile of rows. A whole warp uses one RowTiles. A thread block can load
// nothing until it has found its tile, so unlike TileScheduler this scans all groups in one pass: each lane
// counts the tiles of a run of consecutive groups. With invalid offsets it finds no tile.
//
// For a single token, the rows are not sorted and `PkGemm::ids` gives each row's expert. Each row whose id
// names an expert is then a tile by itself.
template <int kRows, bool kFindsScales>
class RowTiles {
 public:
  // `is_early` says that the PDL wait is still to come, so the offsets must not be read through L1.
  __device__ explicit RowTiles(const PkGemm& gemm, bool is_early = false)
      : groups_(gemm.groups), run_(ceil_div(gemm.groups.count, kWarpSize)), has_ids_(gemm.ids.data) {
    const PkGroups& groups = groups_;
    if (has_ids_) {
      int64_t ids[1];
      read_ids<1>(ids, gemm.ids, lane_index(), groups.rows - 1);
      const int64_t id = lane_index() < groups.rows ? ids[0] : -1;
      const uint32_t live = __ballot_sync(kWholeWarp, uint64_t(id) < groups.count);
      own_id_ = id, end_ = __popc(live << (kWarpSize - 1 - lane_index()));
    }
    if (!groups.ends) return;
    const int first = lane_index() * run_, last = min(first + run_, groups.count) - 1;
    // Clamping the index makes the groups past this lane's run empty, with no branch. `group_rows` branches,
    // which would make each read wait for the one before.
    const auto end_of = [&](int group) { return read_end(min(group, last), is_early); };
    Counts counts{};
    RowRange range{0, first == 0 ? 0 : end_of(first - 1)};
    bool valid = end_of(last) <= groups.rows;
#pragma unroll 1
    for (int done = 0; done < run_; done += kGroupsAtOnce) {
#pragma unroll
      for (int i = 0; i < kGroupsAtOnce; ++i) {
        range = {range.end, end_of(first + done + i)};
        valid &= range.begin <= range.end;
        counts.tiles += Counts::of(range).tiles, counts.scale_rows += Counts::of(range).scale_rows;
      }
    }
    before_ = counts.before();
    end_ = __all_sync(kWholeWarp, valid) ? before_.tiles + counts.tiles : 0;
  }

  // For an index past the last tile, the result has no rows.
  __device__ __forceinline__ Tile find(uint32_t index, bool is_early = false) const {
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
    // Lane `owner` counted the run that holds the tile. Each lane now takes one group of that run.
    const int group = owner * run_ + lane_index();
    const RowRange range =
        lane_index() < run_ && group < groups_.count
            ? RowRange{group == 0 ? 0 : read_end(group - 1, is_early), read_end(group, is_early)}
            : RowRange{0, 0};
    const Counts counts = Counts::of(range), before = counts.before();
    const uint32_t skipped = index - of_lane(before_.tiles, owner) - before.tiles;
    const int lane = __ffs(__ballot_sync(kWholeWarp, skipped < counts.tiles)) - 1,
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

    // Returns the sums over the lanes before this one. A whole warp calls this.
    __device__ Counts before() const {
      return {warp_inclusive_sum(tiles) - tiles,
              kFindsScales ? warp_inclusive_sum(scale_rows) - scale_rows : 0};
    }
  };

  __device__ __forceinline__ int read_end(int group, bool is_early) const {
    return is_early ? __ldcg(groups_.ends + group) : __ldg(groups_.ends + group);
  }

  static __device__ int of_lane(int value, int lane) { return __shfl_sync(kWholeWarp, value, lane); }

  const PkGroups& groups_;
  int run_;
  bool has_ids_;
  // With `ids`, the expert of row `lane`.
  int own_id_ = 0;
  // The counts of the lanes before this one, and the number of tiles up to and including this lane's.
  Counts before_{};
  uint32_t end_ = 0;
};

}  // namespace prime_kernels::gemm::narrow
