// Computes addresses in the swizzled layout of block scales. The scales lie in 512-byte tiles of 128 rows by
// 4 blocks, and the tiles are in row-major order. docs/numerics.md gives the formula.
#pragma once

#include <cstdint>

namespace prime_kernels::scale_layout {

constexpr int kTileRows = 128;
constexpr int kTileBlocks = 4;
constexpr int kTileBytes = kTileRows * kTileBlocks;

__host__ __device__ constexpr int padded_rows(int rows) { return (rows + kTileRows - 1) & -kTileRows; }

__host__ __device__ constexpr int padded_blocks(int blocks) {
  return (blocks + kTileBlocks - 1) & -kTileBlocks;
}

// The byte offset of a scale is row_offset + block_offset. `blocks` is the number of blocks in a row.
__host__ __device__ constexpr int64_t row_offset(uint32_t row, int blocks) {
  return int64_t(row / kTileRows * kTileRows) * padded_blocks(blocks) + row % 32 * 16 +
         row % kTileRows / 32 * 4;
}

__host__ __device__ constexpr int64_t block_offset(uint32_t block) {
  return int64_t(block / kTileBlocks) * kTileBytes + block % kTileBlocks;
}

}  // namespace prime_kernels::scale_layout
