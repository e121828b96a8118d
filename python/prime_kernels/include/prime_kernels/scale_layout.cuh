// The swizzled layout of block scales: tiles of 128 rows by 4 blocks, 512 bytes each, row of tiles by row.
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

// A scale lies at row_offset + block_offset. `blocks` is the number of blocks in a row.
__host__ __device__ constexpr int64_t row_offset(uint32_t row, int blocks) {
  return int64_t(row / kTileRows * kTileRows) * padded_blocks(blocks) + row % 32 * 16 +
         row % kTileRows / 32 * 4;
}

__host__ __device__ constexpr int64_t block_offset(uint32_t block) {
  return int64_t(block / kTileBlocks) * kTileBytes + block % kTileBlocks;
}

}  // namespace prime_kernels::scale_layout
