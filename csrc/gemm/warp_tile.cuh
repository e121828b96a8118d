// What the mma.sync GEMMs share: a tile to a thread block, and 64 x 64 outputs to a warp.
#pragma once

#include "gemm/mma.cuh"
#include "gemm/scaling.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::warp_tile {

constexpr int kRows = PK_MMA_TILE_ROWS;
constexpr int kColumns = PK_MMA_TILE_COLUMNS;
constexpr int kWarpSide = kBoxRows;
constexpr int kThreads = (kRows / kWarpSide) * (kColumns / kWarpSide) * kWarpSize;
constexpr int kFragments = kWarpSide / 16;

// A fragment of either operand, from a swizzled box.
struct BoxFragment : Fragment {
  // mma.sync wants A's four matrices in M-first order, and B's in K-first order.
  template <Major kMajor, bool kMNFirst>
  __device__ __forceinline__ void load(const uint4* box, int index, int step) {
    const int matrix = lane_index() / 8, smem_row = lane_index() % 8;
    const int mn = kMNFirst ? matrix % 2 : matrix / 2, k = kMNFirst ? matrix / 2 : matrix % 2;
    if constexpr (kMajor == Major::kK) {
      load_matrices(pairs, chunk_after(box + swizzled(8 * mn + smem_row, k), 16 * index, 2 * step));
    } else {
      asm volatile(
          "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
          : "r"(shared_address(chunk_after(box + swizzled(8 * k + smem_row, mn), 16 * step, 2 * index)))
          : "memory");
    }
  }
};

// acc[i][j] is the 16 x 8 piece at row 16 i and column 8 j.
using Accumulators = float[kFragments][2 * kFragments][4];

// The epilogue. It goes through `box` in shared memory, so that each row is written in whole 128-byte cache
// lines. `row` and `column` are the warp's corner in the tile.
template <class Scaling, PkEpilogueKind kEpilogue = PK_STORE>
__device__ __forceinline__ void store(const PkGemm& gemm, const Tile& tile, int row, int column,
                                      const Accumulators& acc, uint4* box) {
  const int quad = lane_index() / 4, pair = lane_index() % 4;
  float row_factors[2 * kFragments] = {};
  typename Scaling::Column column_factors[2 * kFragments][2] = {};
  if constexpr (Scaling::kHasFactors) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      row_factors[i] = Scaling::row_factor(gemm, tile, row + 8 * i + quad);
      column_factors[i][0] = Scaling::column_factor(gemm, tile, tile.column + column + 8 * i + 2 * pair);
      column_factors[i][1] = Scaling::column_factor(gemm, tile, tile.column + column + 8 * i + 2 * pair + 1);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kFragments; ++j) {
      const float* c = acc[i / 2][j] + i % 2 * 2;
      const float2 result{Scaling::apply(c[0], row_factors[i], column_factors[j][0]),
                          Scaling::apply(c[1], row_factors[i], column_factors[j][1])};
      if constexpr (kEpilogue == PK_STORE_PARTIALS) {
        if (const int first = tile.column + column + 8 * j;
            row + 8 * i + quad < tile.rows && first < gemm.columns)
          reinterpret_cast<float2*>(partials_row(gemm, tile, row + 8 * i + quad) + first)[pair] = result;
      } else {
        reinterpret_cast<uint32_t*>(box + swizzled(8 * i + quad, j))[pair] = bf16x2::pack(result.x, result.y);
      }
    }
  }
  if constexpr (kEpilogue == PK_STORE_PARTIALS) return;
  __syncwarp();
  const int chunk = lane_index() % kSmemRowChunks;
  const int out_column = tile.column + column + chunk * kChunkValues;
  if (out_column >= gemm.columns) return;
#pragma unroll 4
  for (int smem_row = lane_index() / kSmemRowChunks; smem_row < min(kWarpSide, tile.rows - row);
       smem_row += kWarpSize / kSmemRowChunks) {
    const int64_t offset = int64_t(tile.out_row + row + smem_row) * gemm.columns + out_column;
    static_cast<uint4*>(gemm.out)[offset / kChunkValues] = box[swizzled(smem_row, chunk)];
  }
}

}  // namespace prime_kernels::gemm::warp_tile
