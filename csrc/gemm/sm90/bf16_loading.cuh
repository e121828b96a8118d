// The loading half of a Format (see kernel.cuh) whose operands are both BF16: its Stage and its `load`.
#pragma once

#include "gemm/scaling.cuh"
#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

template <PkProduct kProductValue, class Tiling>
struct Bf16Loading : Tiling {
  static constexpr PkProduct kProduct = kProductValue;
  using Scaling = Unscaled;

  struct Stage {
    uint4 a[Tiling::kTileRows / kBoxRows][kBoxChunks];
    uint4 b[kConsumers][kBoxChunks];
  };
  static constexpr int kLoadedBytes = sizeof(Stage);

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& full, Gathered gathered) {
    const int k = index * kStageK;
    // A weight gradient's K is the group's rows. Rows past the group's end load as zeros.
    const auto group_rows_box = [&](int mn) { return tma::ragged(mn, tile.k_begin + k, tile.k - k); };
    load_a<Tiling::kClusterSize>(stage.a, tile, maps.a.data, full, gathered, [&](int row) {
      return kProduct == PK_WEIGHT_GRADIENT ? group_rows_box(tile.row + row) : tile.a_box(k, row);
    });
    if (gathered == Gathered::kB) return;
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      const int column = tile.column_of(i);
      if constexpr (kProduct == PK_WEIGHT_GRADIENT) {
        tma::load(stage.b[i], maps.b.data, group_rows_box(column), full);
      } else {
        int row = kProduct == PK_FORWARD ? column : k;
        const PkTensorMap& map = tma::map_of_row(maps.b.data, maps.up, row);
        tma::load(stage.b[i], map, {kProduct == PK_FORWARD ? k : column, row, tile.group}, full);
      }
    }
  }
};

}  // namespace prime_kernels::gemm::sm90
