// Describes the part of an operand in global memory that one tile reads.
#pragma once

#include "gemm/scheduler.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm {

// `mn` is the window's extent along M for A, or along N for B, and `k` is its extent along K.
struct Window {
  int64_t first_row;  // The window's first row in the tensor.
  int row_width;      // The number of values in a row of the tensor.
  int first_value;    // Where the window starts in each row.
  int mn;
  int k;
  int scale_row = 0;
};

template <PkProduct kProduct>
__device__ __forceinline__ Window a_window(const PkGemm& gemm, const Tile& tile) {
  if (kProduct == PK_WEIGHT_GRADIENT) return {tile.k_begin, gemm.rows_per_group, tile.row, tile.rows, tile.k};
  return {tile.row, gemm.k, tile.k_begin, tile.rows, tile.k, tile.scale_row};
}

template <PkProduct kProduct>
__device__ __forceinline__ Window b_window(const PkGemm& gemm, const Tile& tile) {
  const int mn = gemm.columns - tile.column;
  if (kBMajor<kProduct> == Major::kK) {
    const int matrix = tile.b_matrix<kProduct>();
    const int scale_row = matrix * scale_layout::padded_rows(gemm.columns) + tile.column;
    return {int64_t(matrix) * gemm.columns + tile.column, gemm.k, tile.k_begin, mn, tile.k, scale_row};
  }
  const int64_t first_row = kProduct == PK_WEIGHT_GRADIENT ? tile.k_begin : int64_t(tile.group) * gemm.k;
  return {first_row, gemm.columns, tile.column, mn, tile.k};
}

}  // namespace prime_kernels::gemm
