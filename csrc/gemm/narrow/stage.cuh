// A stage of a narrow GEMM in shared memory. Weights stay as they are stored.
//
// A Format gives kWeightBits and kLeftBits, kBlock (0 without scales), and kHasLeftScales.
#pragma once

#include <algorithm>

#include "gemm/mma.cuh"
#include "gemm/narrow/tile.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kChunkBytes = sizeof(uint4);

template <class Format, class Shape>
struct alignas(1024) Stage {
  static constexpr int kHalfColumns = Shape::kHalfColumns;
  static constexpr int kDepth = Format::kWeightBits == 16 || Shape::kIsDeep
                                    ? kLineBytes * 8 / Format::kWeightBits
                                    : PK_NARROW_PACKED_DEPTH;
  static constexpr int kColumnBytes = kDepth * Format::kWeightBits / 8,
                       kColumnChunks = kColumnBytes / kChunkBytes;
  static constexpr int kLeftBoxes = kDepth * Format::kLeftBits / 8 / kLineBytes;
  static constexpr int kScaleTiles =
      Format::kBlock ? kDepth / std::max(Format::kBlock * scale_layout::kTileBlocks, 1) : 0;
  static constexpr int kHalfScaleBytes = kScaleTiles * scale_layout::kTileBytes;
  static constexpr int kWeightBytes = Shape::kColumns * kColumnBytes;
  static constexpr int kLeftScaleBytes = Format::kHasLeftScales * Shape::kRows * sizeof(uint32_t);

  uint4 left[kLeftBoxes][Shape::kRows * kLineChunks];
  // The weights, then the scales of each half, then those of the rows. Any of the scales may be absent.
  uint8_t bytes[kWeightBytes + kHalves * kHalfScaleBytes + kLeftScaleBytes];

  static __device__ uint32_t weight_bytes(uint32_t depth) { return depth * Format::kWeightBits / 8; }
  static __device__ int blocks(uint32_t depth) { return depth / std::max(int{Format::kBlock}, 1); }

  // The swizzle is as wide as a column's chunks. Copies to anywhere more scattered read a sector at a time.
  static __device__ uint32_t weight_byte(uint32_t column, int chunk) {
    return (column * kColumnChunks + (chunk ^ column * kColumnChunks / kLineChunks % kColumnChunks)) *
           kChunkBytes;
  }

  static __device__ int scale_byte(int half) { return kWeightBytes + half * kHalfScaleBytes; }

  // Each row's four scales, then the one factor that is made of them.
  __device__ uint32_t* left_scales() { return reinterpret_cast<uint32_t*>(bytes + scale_byte(kHalves)); }
};

// Where a lane finds one piece's weights in any stage. It has two columns: the `lower` is 8 further.
template <class Stage>
class Piece {
 public:
  Piece() = default;

  __device__ Piece(const Tile& tile, int index) : column_(index * kPieceColumns + lane_index() / 4) {
    const int half = column_ / Stage::kHalfColumns;
    const uint32_t scale_row =
        uint32_t(tile.column_of(half) + column_ % Stage::kHalfColumns) % scale_layout::kTileRows;
    scale_byte_ = Stage::scale_byte(tile.halves_share_scales() ? 0 : half) +
                  int(scale_layout::row_offset(scale_row, scale_layout::kTileBlocks));
  }

  __device__ __forceinline__ const uint8_t* codes(const Stage& stage, int lower, int chunk) const {
    return stage.bytes + (Stage::weight_byte(column_, 0) ^ chunk * kChunkBytes) +
           Stage::weight_byte(8 * lower, 0);
  }

  __device__ __forceinline__ const uint8_t* scales(const Stage& stage, int lower) const {
    return stage.bytes + scale_byte_ + int(scale_layout::row_offset(8, scale_layout::kTileBlocks)) * lower;
  }

  // One step of all 16 columns, as the tensor cores take it.
  __device__ __forceinline__ void load(Fragment& fragment, const Stage& stage, int step) const {
    const uint32_t first =
        Stage::weight_byte((column_ & -kPieceColumns) + lane_index() % 16, lane_index() / 16);
    load_matrices(fragment.pairs,
                  reinterpret_cast<const uint4*>(stage.bytes + (first ^ 2 * step * kChunkBytes)));
  }

 private:
  int column_, scale_byte_;
};

}  // namespace prime_kernels::gemm::narrow
