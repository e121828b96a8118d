// Scales the accumulators, which is the first step of every epilogue. A Scaling turns an accumulator into
// `apply(acc, row_factor, column_factor)`. The kernel then rounds that value to BF16, or stores it in FP32 as
// a partial result. If kHasFactors, the Scaling also has functions that load the two factors.
#pragma once

#include "common/nvfp4.cuh"
#include "common/values.cuh"
#include "gemm/scheduler.cuh"

namespace prime_kernels::gemm {

struct Unscaled {
  static constexpr bool kHasFactors = false;
  using Column = float;

  static __device__ __forceinline__ float apply(float acc, float, float) { return acc; }
};

// Applies NVFP4's global scales: one for the row of A, and one for the column of the weights. Decoding leaves
// each operand kMakeUp times too small, so both factors are multiplied by kMakeUp.
template <int kMakeUp>
struct Nvfp4GlobalScales {
  static constexpr bool kHasFactors = true;
  using Column = float;

  // `row` counts from the tile's first row, and `column` below from the GEMM's first column. Either may lie
  // past the end, and is then clamped.
  static __device__ __forceinline__ float row_factor(const PkGemm& gemm, const Tile& tile, int row) {
    const int source = source_row(gemm.gather, tile.row + min(row, tile.rows - 1));
    // An A without global scales was not decoded from NVFP4, and so is not too small. Its factor is 1.
    return (gemm.a.global_scales ? __ldg(gemm.a.global_scales + source) : 1.f / kMakeUp) * kMakeUp;
  }

  static __device__ __forceinline__ float column_factor(const PkGemm& gemm, const Tile& tile, int column) {
    column = min(column, gemm.columns - 1);
    return nvfp4::weight_global_scale(gemm.b, tile.group, column, gemm.columns) * kMakeUp;
  }

  static __device__ __forceinline__ float apply(float acc, float row_factor, float column_factor) {
    return acc * column_factor * row_factor;
  }
};

using Nvfp4DecodedScales = Nvfp4GlobalScales<nvfp4::kDecodeShortfall>;

// Applies plain FP8's scales, `alpha` and bias. A plain FP8 GEMM has only one group.
struct Fp8Scales {
  static constexpr bool kHasFactors = true;
  struct Column {
    float factor, bias;
  };

  static __device__ __forceinline__ float row_factor(const PkGemm& gemm, const Tile& tile, int row) {
    return scale(gemm.a, tile.row + min(row, tile.rows - 1));
  }

  static __device__ __forceinline__ Column column_factor(const PkGemm& gemm, const Tile&, int column) {
    column = min(column, gemm.columns - 1);
    return {scale(gemm.b, column) * gemm.alpha, gemm.bias.data ? load_value(gemm.bias, column) : 0.f};
  }

  static __device__ __forceinline__ float apply(float acc, float row_factor, Column column) {
    return __fadd_rn(__fmul_rn(__fmul_rn(acc, column.factor), row_factor), column.bias);
  }

 private:
  static __device__ __forceinline__ float scale(const PkOperand& operand, int index) {
    return operand.global_scales ? __ldg(operand.global_scales + (operand.per_row_global_scales ? index : 0))
                                 : 1.f;
  }
};

// The Scaling for a Codec of common/byte_codecs.cuh. A Codec with block scales applies them as it decodes.
template <class Codec>
using ByteScaling = std::conditional_t<(Codec::kBlock > 0), Unscaled, Fp8Scales>;

// Returns where the tile's `row` starts in `gemm.partials`. Each split of K has a matrix of its own there,
// and blockIdx.y is this thread block's split.
__device__ __forceinline__ float* partials_row(const PkGemm& gemm, const Tile& tile, int row) {
  return gemm.partials + (int64_t(blockIdx.y) * gemm.groups.rows + tile.out_row + row) * gemm.columns;
}

// Stores one column's partials for `row` and `row + 1`, skipping any that lie outside the tile or the GEMM.
__device__ __forceinline__ void store_partial_pair(const PkGemm& gemm, const Tile& tile, int row, int column,
                                                   float2 pair) {
  float* target = partials_row(gemm, tile, row) + column;
  const int rows = column < gemm.columns ? tile.rows - row : 0;
  if (rows > 0) target[0] = pair.x;
  if (rows > 1) target[gemm.columns] = pair.y;
}

}  // namespace prime_kernels::gemm
