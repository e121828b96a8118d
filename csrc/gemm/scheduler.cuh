// Cuts a grouped GEMM into output tiles. This runs on the device, because the host never reads the offsets.
#pragma once

#include "abi/gemm.h"
#include "common/launch.cuh"
#include "common/uncovered.cuh"

namespace prime_kernels::gemm {

template <PkProduct kProduct>
constexpr bool kIsWeightGradient =
    kProduct == PK_WEIGHT_GRADIENT || kProduct == PK_TRANSPOSED_WEIGHT_GRADIENT;

// Calls `body` with the format and the product as its template arguments, for a GEMM whose operands are both
// NVFP4 or both MXFP8.
template <class Body>
cudaError_t with_packed_product(const PkGemm& gemm, Body body) {
  if (gemm.format == PK_NVFP4) return body.template operator()<PK_NVFP4, PK_FORWARD>();
  if (gemm.format != PK_MXFP8) return cudaErrorInvalidValue;
  return dispatch<PK_FORWARD, PK_TRANSPOSED_WEIGHT_GRADIENT>(
      gemm.product, [&]<PkProduct kProduct>() { return body.template operator()<PK_MXFP8, kProduct>(); });
}

struct Tile {
  int group;
  int row;        // The tile's first row of A.
  int rows;       // The number of rows. A tile with none marks the end of the work.
  int column;     // The tile's first column of the output.
  int k_begin;    // The start of the sum. It is 0 except in a weight gradient, whose K is the group's rows.
  int k;          // The length of the sum.
  int scale_row;  // Where `row` lies in A's block scales, which pad each group to a multiple of 128 rows.
  int out_row;    // The tile's first row of the output.

  // The index of this tile's matrix in B. B has a matrix for each group, except in a weight gradient.
  template <PkProduct kProduct>
  __device__ int b_matrix() const {
    return kIsWeightGradient<kProduct> ? 0 : group;
  }
};

// A tile whose columns are two separate ranges, which start `column_stride` apart. For a gated activation,
// the first range is columns of the gate projection, and the second is the same columns of the up projection.
// Otherwise the second range directly follows the first.
struct PairedTile : Tile {
  int column_stride;

  __device__ int column_of(int half) const { return column + half * column_stride; }
};

// Numbers the tiles of all groups, and finds a tile by its number. With invalid offsets it finds no tile.
//
// Each group gets the fewest tiles of at most kRows rows that cover it. Its rows are divided evenly among
// those tiles, in multiples of kRowMultiple, which avoids a nearly empty last tile. If a weight gradient is
// written as separate gate and up halves (`PkGemm::in_halves`), each half has its own tiles, and the up
// half's tiles are numbered as if they were further columns.
//
// A whole warp runs one scheduler. It looks at a window of 32 groups at a time, one in each lane.
template <PkProduct kProduct, int kRows, int kRowMultiple, int kColumns>
class TileScheduler {
 public:
  __device__ explicit TileScheduler(const PkGemm& gemm)
      : gemm_(gemm), next_window_(offsets_are_valid(gemm.groups) ? 0 : gemm.groups.count) {}

  __device__ int count() const {
    int tiles = 0;
    for (int group = lane_index(); group < gemm_.groups.count; group += kWarpSize)
      tiles += tiles_of(range_of(group));
    return __reduce_add_sync(kWholeWarp, tiles);
  }

  // Returns tile number `index`, or a tile with no rows if there is none. `index` must not decrease from one
  // call to the next, because the window only moves forward.
  __device__ Tile find(int index) {
    while (index >= last_lane(tiles_end_)) {
      if (next_window_ >= gemm_.groups.count) return {};
      slide_window();
    }
    const int column_tiles = this->column_tiles();
    const int owner = __ffs(__ballot_sync(kWholeWarp, index < tiles_end_)) - 1;
    const auto from_owner = [owner](int value) { return __shfl_sync(kWholeWarp, value, owner); };
    const RowRange range{from_owner(range_.begin), from_owner(range_.end)};
    const int group = next_window_ - kWarpSize + owner;
    const int rows = output_rows(range), row_tiles = ceil_div(rows, kRows);
    const int within_group = index - (from_owner(tiles_end_) - row_tiles * column_tiles);

    // The group's rows are cut into bands of kBandTiles tiles. Within a band, tiles are numbered down the
    // rows and then across the columns, so that tiles which run at the same time share both operands in L2.
    const int band = within_group / (kBandTiles * column_tiles);
    const int within_band = within_group - band * kBandTiles * column_tiles;
    const int band_tiles = min(kBandTiles, row_tiles - band * kBandTiles);
    const int row_tile = band * kBandTiles + within_band % band_tiles;

    const int units = ceil_div(rows, kRowMultiple), share = units / row_tiles, spare = units % row_tiles;
    const int first = (row_tile * share + min(row_tile, spare)) * kRowMultiple;
    const int column_tile = within_band / band_tiles;
    const bool is_up = in_halves() && 2 * column_tile >= column_tiles;
    Tile tile;
    tile.group = group;
    tile.row = kRaggedK ? is_up * rows + first : range.begin + first;
    tile.rows = min((share + (row_tile < spare)) * kRowMultiple, rows - first);
    tile.column = (column_tile - is_up * column_tiles / 2) * kColumns;
    const int padded_begin = from_owner(scale_rows_end_) - scale_layout::padded_rows(range.size());
    tile.k_begin = kProduct == PK_WEIGHT_GRADIENT ? range.begin : kRaggedK ? padded_begin : 0;
    tile.k = kRaggedK ? range.size() : gemm_.k;
    tile.scale_row = kRaggedK ? tile.row : padded_begin + first;
    tile.out_row = kRaggedK ? (is_up * gemm_.groups.count + group) * rows + first : tile.row;
    return tile;
  }

 private:
  // Whether the groups divide K, as in a weight gradient. Otherwise they divide the rows of the output.
  static constexpr bool kRaggedK = kIsWeightGradient<kProduct>;
  static constexpr int kBandTiles = 2048 / kRows;

  static __device__ int last_lane(int value) { return __shfl_sync(kWholeWarp, value, kWarpSize - 1); }

  __device__ bool in_halves() const { return kRaggedK && gemm_.in_halves; }

  __device__ int column_tiles() const { return ceil_div(gemm_.columns, kColumns) << in_halves(); }

  // The rows of `group`. A split weight gradient has no offsets, and each `split_k` rows count as a group.
  __device__ RowRange range_of(int group) const {
    if (!kRaggedK || !gemm_.partials || group >= gemm_.groups.count) return group_rows(gemm_.groups, group);
    return {group * gemm_.split_k, min((group + 1) * gemm_.split_k, gemm_.groups.rows)};
  }

  __device__ int output_rows(RowRange range) const {
    return kRaggedK ? gemm_.rows_per_group >> in_halves() : range.size();
  }

  __device__ int tiles_of(RowRange range) const {
    return ceil_div(output_rows(range), kRows) * column_tiles();
  }

  __device__ void slide_window() {
    const int group = next_window_ + lane_index();
    range_ = range_of(group);
    const int tiles = group < gemm_.groups.count ? tiles_of(range_) : 0;
    tiles_end_ = last_lane(tiles_end_) + warp_inclusive_sum(tiles);
    scale_rows_end_ =
        last_lane(scale_rows_end_) + warp_inclusive_sum(scale_layout::padded_rows(range_.size()));
    next_window_ += kWarpSize;
  }

  const PkGemm& gemm_;
  int next_window_;
  // The rows of this lane's group, and the tiles and rows of block scales of all groups up to and including
  // it.
  RowRange range_{};
  int tiles_end_ = 0;
  int scale_rows_end_ = 0;
};

// Fills the rows of `gemm.out` that no tile covers: with zeros past the last group, or all rows with NaN if
// the offsets are invalid. The caller can use the returned object to fill the epilogue's outputs too.
template <PkProduct kProduct>
__device__ UncoveredRows fill_uncovered_rows(const PkGemm& gemm, int thread, int threads) {
  const int rows = kIsWeightGradient<kProduct> ? gemm.groups.count * gemm.rows_per_group : gemm.groups.rows;
  const UncoveredRows uncovered(gemm.groups, rows,
                                kIsWeightGradient<kProduct> ? rows : live_rows(gemm.groups), thread, threads);
  uncovered.fill_bf16(gemm.out, gemm.columns);
  return uncovered;
}

}  // namespace prime_kernels::gemm
