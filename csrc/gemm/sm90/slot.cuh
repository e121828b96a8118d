// What the scheduler posts for the other warps: a tile, and the factors of its epilogue.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

// A multiplying lane's sums[4 i + 2 j + k] is row 8 i + 2 (lane % 4) + k, and 8 j past this column of the
// tile.
__device__ __forceinline__ int own_column(int multiplier, int warp) {
  return multiplier * kMultiplierColumns + 16 * warp + lane_index() / 4;
}

template <class Epilogue>
struct TileSlot {
  using Column = typename Epilogue::Column;

  Tile tile;
  alignas(8) float row_factors[Epilogue::kHasFactors ? kRows : 1];
  Column column_factors[Epilogue::kHasFactors ? kColumns : 1];

  // A whole warp calls this.
  __device__ __forceinline__ void post(const PkGemm& gemm, const Tile& next) {
    if (lane_index() == 0) tile = next;
    __syncwarp();
    if constexpr (Epilogue::kHasFactors) {
      if (next.rows == 0) return;
      // All reads start before the first write waits for one.
      float of_rows[kRows / kWarpSize];
      Column of_columns[kColumns / kWarpSize];
#pragma unroll
      for (int i = 0; i < kRows; i += kWarpSize)
        of_rows[i / kWarpSize] = Epilogue::row_factor(gemm, next, i + lane_index());
#pragma unroll
      for (int i = 0; i < kColumns; i += kWarpSize) {
        of_columns[i / kWarpSize] = Epilogue::column_factor(
            gemm, next, next.column_of(i / kMultiplierColumns) + i % kMultiplierColumns + lane_index());
      }
#pragma unroll
      for (int i = 0; i < kRows; i += kWarpSize) row_factors[i + lane_index()] = of_rows[i / kWarpSize];
#pragma unroll
      for (int i = 0; i < kColumns; i += kWarpSize)
        column_factors[i + lane_index()] = of_columns[i / kWarpSize];
    }
  }

  template <int kSums>
  __device__ __forceinline__ void apply_epilogue(float (&sums)[kSums], int column) const {
    if constexpr (Epilogue::kHasFactors) {
#pragma unroll
      for (int i = 0; i < kSums; i += 2) {
        const float2 of_rows = reinterpret_cast<const float2*>(row_factors + i / 4 * 8)[lane_index() % 4];
        const Column of_column = column_factors[column + i % 4 * 4];
        sums[i] = Epilogue::apply(sums[i], of_rows.x, of_column);
        sums[i + 1] = Epilogue::apply(sums[i + 1], of_rows.y, of_column);
      }
    }
  }
};

}  // namespace prime_kernels::gemm::sm90
