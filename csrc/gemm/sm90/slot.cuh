// What the scheduler posts for the other warps: a tile, and the factors of its Scaling.
#pragma once

#include "gemm/scaling.cuh"
#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

// A consumer lane's acc[4 i + 2 j + h] is row 8 i + 2 (lane % 4) + h of the tile, in column own_column() + 8
// j.
__device__ __forceinline__ int own_column(int consumer, int warp) {
  return consumer * kConsumerColumns + 16 * warp + lane_index() / 4;
}

template <class Scaling, int kRows>
struct TileSlot {
  using Column = typename Scaling::Column;

  Tile tile;
  alignas(8) float row_factors[Scaling::kHasFactors ? kRows : 1];
  Column column_factors[Scaling::kHasFactors ? kColumns : 1];

  // A whole warp calls this.
  __device__ __forceinline__ void post(const PkGemm& gemm, const Tile& next) {
    if (lane_index() == 0) tile = next;
    __syncwarp();
    if constexpr (Scaling::kHasFactors) {
      if (next.rows == 0) return;
      // All loads are issued before the first store, which would wait for its own.
      float of_rows[kRows / kWarpSize];
      Column of_columns[kColumns / kWarpSize];
#pragma unroll
      for (int i = 0; i < kRows; i += kWarpSize)
        of_rows[i / kWarpSize] = Scaling::row_factor(gemm, next, i + lane_index());
#pragma unroll
      for (int i = 0; i < kColumns; i += kWarpSize) {
        of_columns[i / kWarpSize] = Scaling::column_factor(
            gemm, next, next.column_of(i / kConsumerColumns) + i % kConsumerColumns + lane_index());
      }
#pragma unroll
      for (int i = 0; i < kRows; i += kWarpSize) row_factors[i + lane_index()] = of_rows[i / kWarpSize];
#pragma unroll
      for (int i = 0; i < kColumns; i += kWarpSize)
        column_factors[i + lane_index()] = of_columns[i / kWarpSize];
    }
  }

  // The accumulators hold 16 rows out of every kStride, from `first_row` on.
  template <int kStride = 16, int kAccs>
  __device__ __forceinline__ void apply_scaling(float (&acc)[kAccs], int column, int first_row = 0) const {
    if constexpr (Scaling::kHasFactors) {
#pragma unroll
      for (int i = 0; i < kAccs; i += 2) {
        const float2 of_rows = reinterpret_cast<const float2*>(row_factors + first_row + i / 8 * kStride +
                                                               i / 4 % 2 * 8)[lane_index() % 4];
        const Column of_column = column_factors[column + i % 4 * 4];
        acc[i] = Scaling::apply(acc[i], of_rows.x, of_column);
        acc[i + 1] = Scaling::apply(acc[i + 1], of_rows.y, of_column);
      }
    }
  }

  // The same for a product that was not swapped. acc[4 i + 2 j + h] is `row` + 8 j, in column 8 i + 2 (lane %
  // 4) + h.
  __device__ __forceinline__ void apply_scaling_unswapped(float (&acc)[kColumns / 2], int row) const {
    if constexpr (Scaling::kHasFactors) {
      const float of_rows[] = {row_factors[row], row_factors[row + 8]};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        acc[i] = Scaling::apply(acc[i], of_rows[i / 2 % 2],
                                column_factors[i / 4 * 8 + lane_index() % 4 * 2 + i % 2]);
    }
  }
};

}  // namespace prime_kernels::gemm::sm90
