// What the mma.sync GEMMs share: a tile to a thread block, and 64 x 64 outputs to a warp.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/mma.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::warp_tile {

constexpr int kRows = PK_MMA_TILE_ROWS;
constexpr int kColumns = PK_MMA_TILE_COLUMNS;
constexpr int kWarpSide = kBoxLines;
constexpr int kThreads = (kRows / kWarpSide) * (kColumns / kWarpSide) * kWarpSize;
constexpr int kFragments = kWarpSide / 16;

// A fragment of either operand, from a swizzled box.
struct BoxFragment : Fragment {
  // mma.sync wants its left operand's matrices outer axis first, and its right operand's depth first.
  template <Major kMajor, bool kOuterFirst>
  __device__ __forceinline__ void load(const uint4* box, int index, int step) {
    const int matrix = lane_index() / 8, line = lane_index() % 8;
    const int outer = kOuterFirst ? matrix % 2 : matrix / 2, depth = kOuterFirst ? matrix / 2 : matrix % 2;
    if constexpr (kMajor == Major::kDepth) {
      load_matrices(pairs, chunk_after(box + swizzled(8 * outer + line, depth), 16 * index, 2 * step));
    } else {
      asm volatile(
          "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
          : "r"(shared_address(chunk_after(box + swizzled(8 * depth + line, outer), 16 * step, 2 * index)))
          : "memory");
    }
  }
};

// sums[i][j] is the 16 x 8 piece at row 16 i and column 8 j.
using Sums = float[kFragments][2 * kFragments][4];

// Goes through `box` so that each row leaves in whole 128-byte lines. `row` and `column` are the warp's
// corner.
template <class Epilogue, PkFinish kFinish = PK_STORE>
__device__ __forceinline__ void store(const PkGemm& gemm, const Tile& tile, int row, int column,
                                      const Sums& sums, uint4* box) {
  const int quad = lane_index() / 4, pair = lane_index() % 4;
  float row_factors[2 * kFragments] = {};
  typename Epilogue::Column column_factors[2 * kFragments][2] = {};
  if constexpr (Epilogue::kHasFactors) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      row_factors[i] = Epilogue::row_factor(gemm, tile, row + 8 * i + quad);
      column_factors[i][0] = Epilogue::column_factor(gemm, tile, tile.column + column + 8 * i + 2 * pair);
      column_factors[i][1] = Epilogue::column_factor(gemm, tile, tile.column + column + 8 * i + 2 * pair + 1);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kFragments; ++j) {
      const float* c = sums[i / 2][j] + i % 2 * 2;
      const float2 result{Epilogue::apply(c[0], row_factors[i], column_factors[j][0]),
                          Epilogue::apply(c[1], row_factors[i], column_factors[j][1])};
      if constexpr (kFinish == PK_KEEP_SUMS) {
        if (const int first = tile.column + column + 8 * j;
            row + 8 * i + quad < tile.rows && first < gemm.columns)
          reinterpret_cast<float2*>(kept_sums(gemm, tile, row + 8 * i + quad) + first)[pair] = result;
      } else {
        reinterpret_cast<uint32_t*>(box + swizzled(8 * i + quad, j))[pair] = bf16x2::pack(result.x, result.y);
      }
    }
  }
  if constexpr (kFinish == PK_KEEP_SUMS) return;
  __syncwarp();
  const int chunk = lane_index() % kLineChunks;
  const int out_column = tile.column + column + chunk * kChunkValues;
  if (out_column >= gemm.columns) return;
#pragma unroll 4
  for (int line = lane_index() / kLineChunks; line < min(kWarpSide, tile.rows - row);
       line += kWarpSize / kLineChunks) {
    const int64_t offset = int64_t(tile.out_row + row + line) * gemm.columns + out_column;
    static_cast<uint4*>(gemm.out)[offset / kChunkValues] = box[swizzled(line, chunk)];
  }
}

}  // namespace prime_kernels::gemm::warp_tile
