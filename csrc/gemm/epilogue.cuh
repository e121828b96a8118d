// What happens to a sum before it is rounded to BF16: out = apply(sum, row_factor, column_factor).
#pragma once

#include "common/nvfp4.cuh"
#include "gemm/scheduler.cuh"

namespace prime_kernels::gemm {

struct Unscaled {
  static constexpr bool kHasFactors = false;

  static __device__ __forceinline__ float apply(float sum, float, float) { return sum; }
};

// A token's global scale and a weight column's, each times kMakeUp.
template <int kMakeUp>
struct Nvfp4GlobalScales {
  static constexpr bool kHasFactors = true;

  // `row` counts from the tile's first. It and `column` may lie past the real extent.
  static __device__ __forceinline__ float row_factor(const PkGemm& gemm, const Tile& tile, int row) {
    if (!gemm.left.global_scales) return 1.f;
    return __ldg(gemm.left.global_scales + source_row(gemm.gather, tile.row + min(row, tile.rows - 1))) *
           kMakeUp;
  }

  static __device__ __forceinline__ float column_factor(const PkGemm& gemm, const Tile& tile, int column) {
    column = min(column, gemm.columns - 1);
    return nvfp4::weight_global_scale(gemm.right, tile.group, column, gemm.columns) * kMakeUp;
  }

  static __device__ __forceinline__ float apply(float sum, float row_factor, float column_factor) {
    return sum * column_factor * row_factor;
  }
};

using Nvfp4DecodedScales = Nvfp4GlobalScales<nvfp4::kDecodeShortfall>;

}  // namespace prime_kernels::gemm
