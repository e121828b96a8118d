// What happens to a sum before it is rounded or kept: out = apply(sum, row_factor, column_factor).
#pragma once

#include "common/nvfp4.cuh"
#include "common/values.cuh"
#include "gemm/scheduler.cuh"

namespace prime_kernels::gemm {

struct Unscaled {
  static constexpr bool kHasFactors = false;
  using Column = float;

  static __device__ __forceinline__ float apply(float sum, float, float) { return sum; }
};

// A token's global scale and a weight column's, each times kMakeUp.
template <int kMakeUp>
struct Nvfp4GlobalScales {
  static constexpr bool kHasFactors = true;
  using Column = float;

  // `row` counts from the tile's first. It and `column` may lie past the real extent.
  static __device__ __forceinline__ float row_factor(const PkGemm& gemm, const Tile& tile, int row) {
    const int source = source_row(gemm.gather, tile.row + min(row, tile.rows - 1));
    // Rows with no global scale are plain values, which lack nothing to make up.
    return (gemm.left.global_scales ? __ldg(gemm.left.global_scales + source) : 1.f / kMakeUp) * kMakeUp;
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

// Plain FP8's scales, alpha and bias, for one group.
struct Fp8Scales {
  static constexpr bool kHasFactors = true;
  struct Column {
    float factor, bias;
  };

  static __device__ __forceinline__ float row_factor(const PkGemm& gemm, const Tile& tile, int row) {
    return scale(gemm.left, tile.row + min(row, tile.rows - 1));
  }

  static __device__ __forceinline__ Column column_factor(const PkGemm& gemm, const Tile&, int column) {
    column = min(column, gemm.columns - 1);
    return {scale(gemm.right, column) * gemm.alpha, gemm.bias.data ? load_value(gemm.bias, column) : 0.f};
  }

  static __device__ __forceinline__ float apply(float sum, float row_factor, Column column) {
    return __fadd_rn(__fmul_rn(__fmul_rn(sum, column.factor), row_factor), column.bias);
  }

 private:
  static __device__ __forceinline__ float scale(const PkOperand& operand, int line) {
    return operand.global_scales ? __ldg(operand.global_scales + (operand.per_row_global_scales ? line : 0))
                                 : 1.f;
  }
};

// Where an unrounded result goes, for `row` of a tile.
__device__ __forceinline__ float* kept_sums(const PkGemm& gemm, const Tile& tile, int row) {
  return gemm.sums + (int64_t(blockIdx.y) * gemm.groups.rows + tile.row + row) * gemm.columns;
}

// Keeps those of `row` and the next, in one column, if they are real.
__device__ __forceinline__ void keep_pair(const PkGemm& gemm, const Tile& tile, int row, int column,
                                          float2 pair) {
  float* target = kept_sums(gemm, tile, row) + column;
  const int rows = column < gemm.columns ? tile.rows - row : 0;
  if (rows > 0) target[0] = pair.x;
  if (rows > 1) target[gemm.columns] = pair.y;
}

}  // namespace prime_kernels::gemm
