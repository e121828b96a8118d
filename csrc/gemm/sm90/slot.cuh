// A TileSlot is what the scheduler warp posts in shared memory for the other warps: a tile, and the row and
// column factors of its Scaling.
#pragma once

#include "gemm/scaling.cuh"
#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

// The first of a consumer lane's two columns of the tile, with swapped operands. The lane's
// acc[4 i + 2 j + h] is at row 8 i + 2 (lane % 4) + h and column own_column() + 8 j.
__device__ __forceinline__ int own_column(int consumer, int warp) {
  return consumer * kConsumerColumns + 16 * warp + lane_index() / 4;
}

template <class Scaling, int kRows>
struct TileSlot {
  using Column = typename Scaling::Column;

  Tile tile;
  alignas(8) float row_factors[Scaling::kHasFactors ? kRows : 1];
  Column column_factors[Scaling::kHasFactors ? kColumns : 1];

  // Fills this slot for the tile `next`. A whole warp calls this.
  __device__ __forceinline__ void post(const PkGemm& gemm, const Tile& next) {
    if (lane_index() == 0) tile = next;
    __syncwarp();
    if constexpr (Scaling::kHasFactors) {
      if (next.rows == 0) return;
      // All loads are issued before the first store. A store waits for the load of its value, so alternating
      // the two would run the loads one at a time.
      float loaded_rows[kRows / kWarpSize];
      Column loaded_columns[kColumns / kWarpSize];
#pragma unroll
      for (int i = 0; i < kRows; i += kWarpSize)
        loaded_rows[i / kWarpSize] = Scaling::row_factor(gemm, next, i + lane_index());
#pragma unroll
      for (int i = 0; i < kColumns; i += kWarpSize) {
        loaded_columns[i / kWarpSize] = Scaling::column_factor(
            gemm, next, next.column_of(i / kConsumerColumns) + i % kConsumerColumns + lane_index());
      }
#pragma unroll
      for (int i = 0; i < kRows; i += kWarpSize) row_factors[i + lane_index()] = loaded_rows[i / kWarpSize];
#pragma unroll
      for (int i = 0; i < kColumns; i += kWarpSize)
        column_factors[i + lane_index()] = loaded_columns[i / kWarpSize];
    }
  }

  // Scales the accumulators of a product with swapped operands. They hold 16 rows out of every kStride, from
  // `first_row` on, in the columns `column` and `column + 8`.
  template <int kStride = 16, int kAccs>
  __device__ __forceinline__ void apply_scaling(float (&acc)[kAccs], int column, int first_row = 0) const {
    if constexpr (Scaling::kHasFactors) {
#pragma unroll
      for (int i = 0; i < kAccs; i += 2) {
        const float2 row_pair = reinterpret_cast<const float2*>(row_factors + first_row + i / 8 * kStride +
                                                                i / 4 % 2 * 8)[lane_index() % 4];
        const Column column_factor = column_factors[column + i % 4 * 4];
        acc[i] = Scaling::apply(acc[i], row_pair.x, column_factor);
        acc[i + 1] = Scaling::apply(acc[i + 1], row_pair.y, column_factor);
      }
    }
  }

  // Scales the accumulators of a product with unswapped operands. Here acc[4 i + 2 j + h] is at row
  // `row` + 8 j and column 8 i + 2 (lane % 4) + h.
  __device__ __forceinline__ void apply_scaling_unswapped(float (&acc)[kColumns / 2], int row) const {
    if constexpr (Scaling::kHasFactors) {
      const float row_pair[] = {row_factors[row], row_factors[row + 8]};
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i)
        acc[i] = Scaling::apply(acc[i], row_pair[i / 2 % 2],
                                column_factors[i / 4 * 8 + lane_index() % 4 * 2 + i % 2]);
    }
  }
};

}  // namespace prime_kernels::gemm::sm90
