// The part of each operand that one tile reads.
#pragma once

#include "gemm/scheduler.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm {

// `outer` is the axis of output rows or columns.
struct Window {
  int64_t first_line;  // the index, among the tensor's rows, of the window's first
  int line_width;      // values in a row of the tensor
  int first_value;     // where the window starts in each row
  int outer;
  int depth;
  int scale_row = 0;
};

template <PkProduct kProduct>
__device__ __forceinline__ Window left_window(const PkGemm& gemm, const Tile& tile) {
  if (kProduct == PK_WEIGHT_GRADIENT)
    return {tile.depth_begin, gemm.rows_per_group, tile.row, tile.rows, tile.depth};
  return {tile.row, gemm.depth, tile.depth_begin, tile.rows, tile.depth, tile.scale_row};
}

template <PkProduct kProduct>
__device__ __forceinline__ Window right_window(const PkGemm& gemm, const Tile& tile) {
  const int outer = gemm.columns - tile.column;
  if (kRightMajor<kProduct> == Major::kDepth) {
    const int matrix = tile.right_matrix<kProduct>();
    const int scale_row = matrix * scale_layout::padded_rows(gemm.columns) + tile.column;
    return {int64_t(matrix) * gemm.columns + tile.column,
            gemm.depth,
            tile.depth_begin,
            outer,
            tile.depth,
            scale_row};
  }
  const int64_t first_line =
      kProduct == PK_WEIGHT_GRADIENT ? tile.depth_begin : int64_t(tile.group) * gemm.depth;
  return {first_line, gemm.columns, tile.column, outer, tile.depth};
}

}  // namespace prime_kernels::gemm
