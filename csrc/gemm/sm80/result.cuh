// The portable GEMM's epilogue. It scales a tile and rounds it into shared memory, adds LoRA's product,
// stores the result, and applies the activation or its derivative. Eight lanes share 64 columns of a row, so
// that global memory is written in whole cache lines.
#pragma once

#include "gemm/low_rank.cuh"
#include "gemm/sm80/operands.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::gemm::sm80 {

__device__ __forceinline__ bool is_gated(const PkGemm& gemm) {
  return gemm.epilogue.kind == PK_ACTIVATE && moe::is_gated(gemm.epilogue.activation);
}

// Scales this lane's accumulators, and calls `take(row, column, values)` for each pair of neighbouring
// columns. `row` and `column` count from the start of the tile. acc[i][piece] covers the 16 rows from 16 i
// on.
template <class Scaling, int kUnits, class Take>
__device__ __forceinline__ void for_each_pair(const PkGemm& gemm, const PairedTile& tile,
                                              const float (&acc)[kUnits][kPieces][4], Take take) {
  const int quad = lane_index() / 4, pair = lane_index() % 4 * 2;
  float row_factors[2 * kUnits] = {};
  typename Scaling::Column column_factors[2 * kPieces] = {};
  if constexpr (Scaling::kHasFactors) {
#pragma unroll
    for (int i = 0; i < 2 * kUnits; ++i) row_factors[i] = Scaling::row_factor(gemm, tile, 8 * i + quad);
#pragma unroll
    for (int j = 0; j < 2 * kPieces; ++j)
      column_factors[j] =
          Scaling::column_factor(gemm, tile, gemm_column(tile, piece_column(j / 2) + pair + j % 2));
  }
#pragma unroll
  for (int i = 0; i < 2 * kUnits; ++i) {
#pragma unroll
    for (int j = 0; j < kPieces; ++j) {
      const float* c = acc[i / 2][j] + i % 2 * 2;
      take(8 * i + quad, piece_column(j) + pair,
           float2{Scaling::apply(c[0], row_factors[i], column_factors[2 * j]),
                  Scaling::apply(c[1], row_factors[i], column_factors[2 * j + 1])});
    }
  }
}

class Result {
 public:
  __device__ __forceinline__ void write(int row, uint32_t column, float2 values) {
    reinterpret_cast<uint32_t*>(&at(row, column))[column % kChunkValues / 2] =
        bf16x2::pack(values.x, values.y);
  }

  // The whole thread block calls this, after a barrier that follows every warp's calls of `write`.
  template <PkProduct kProduct, bool kFuses>
  __device__ __forceinline__ void finish(const PkGemm& gemm, const PairedTile& tile) {
    if (!kIsWeightGradient<kProduct> && gemm.low_rank.rank > 0) add_low_rank(gemm, tile);
    if (gemm.out) store(gemm, tile);
    if constexpr (kFuses) {
      if (gemm.epilogue.kind == PK_STORE) return;
      moe::with_activation<PK_OF_EXPERTS>(gemm.epilogue.activation, [&]<PkActivationKind kKind>() {
        if constexpr (kProduct == PK_FORWARD) {
          activate<kKind>(gemm.epilogue, tile);
        } else {
          differentiate<kKind>(gemm.epilogue, tile);
        }
      });
    }
  }

 private:
  static constexpr int kPassRows = kThreads / kSmemRowChunks;

  static __device__ int first_row() { return threadIdx.x / kSmemRowChunks; }
  static __device__ int first_column() { return threadIdx.x % kSmemRowChunks * kChunkValues; }

  __device__ __forceinline__ uint4& at(int row, uint32_t column) {
    return boxes_[column / kSmemRowValues][swizzled(row, column % kSmemRowValues / kChunkValues)];
  }

  __device__ __forceinline__ void add_low_rank(const PkGemm& gemm, const PairedTile& tile) {
    const int column = threadIdx.x / kWarpSize * kLowRankColumns;
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kLowRankRows) {
      gemm::add_low_rank(
          gemm, tile.group, tile.row + first, tile.rows - first, gemm_column(tile, column),
          [&](int row, int chunk) -> uint4& { return at(first + row, column + chunk * kChunkValues); });
    }
    __syncthreads();
  }

  __device__ __forceinline__ void store(const PkGemm& gemm, const PairedTile& tile) {
#pragma unroll 1
    for (int tile_column = first_column(); tile_column < kColumns; tile_column += kSmemRowValues) {
      const int column = gemm_column(tile, tile_column);
      if (column >= (is_gated(gemm) && tile_column < kHalfColumns ? gemm.epilogue.width : gemm.columns))
        continue;
#pragma unroll 4
      for (int row = first_row(); row < tile.rows; row += kPassRows)
        moe::Vector::of(at(row, tile_column))
            .store(gemm.out, int64_t(tile.out_row + row) * gemm.columns + column);
    }
  }

  template <PkActivationKind kKind>
  __device__ __forceinline__ void activate(const PkEpilogue& epilogue, const PairedTile& tile) {
    constexpr int kToUp = moe::is_gated(kKind) * kHalfColumns;
#pragma unroll 1
    for (int tile_column = first_column(); tile_column < min(kColumns - kToUp, epilogue.width - tile.column);
         tile_column += kSmemRowValues) {
      const moe::GateAndUp bias = moe::GateAndUp::bias(epilogue, tile.group, tile.column + tile_column);
#pragma unroll 2
      for (int row = first_row(); row < tile.rows; row += kPassRows) {
        moe::activate<kKind>(
            epilogue, {moe::Vector::of(at(row, tile_column)), moe::Vector::of(at(row, tile_column + kToUp))},
            bias)
            .store(epilogue.out, int64_t(tile.row + row) * epilogue.width + tile.column + tile_column);
      }
    }
  }

  template <PkActivationKind kKind>
  __device__ __forceinline__ void differentiate(const PkEpilogue& epilogue, const PairedTile& tile) {
    // A thread loads the saved tensors of this many rows at once, so that the loads overlap.
    constexpr int kBatch = 4;
#pragma unroll 1
    for (int box = 0; box < min(kColumns, epilogue.width - tile.column); box += kSmemRowValues) {
      const int column = tile.column + box + first_column(), readable = moe::readable(epilogue, column);
      const moe::GateAndUp bias = moe::GateAndUp::bias(epilogue, tile.group, readable);
#pragma unroll 1
      for (int first = 0; first < tile.rows; first += kBatch * kPassRows) {
        const auto row = [&](int i) { return min(first + i * kPassRows + first_row(), tile.rows - 1); };
        moe::Saved saved[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) saved[i] = moe::Saved::load(epilogue, tile.row + row(i), readable);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const bool live = column == readable && first + i * kPassRows + first_row() < tile.rows;
          moe::differentiate<kKind>(epilogue, tile.row + row(i), column, live,
                                    moe::Vector::of(at(row(i), box + first_column())), saved[i], bias);
        }
      }
    }
  }

  uint4 boxes_[kColumns / kSmemRowValues][kRows * kSmemRowChunks];
};

}  // namespace prime_kernels::gemm::sm80
