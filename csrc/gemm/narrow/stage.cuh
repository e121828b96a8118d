// The layout of a narrow GEMM's stage in shared memory. The weights stay in their stored format there.
//
// A Format supplies:
//   kWeightBits, kABits   the bits in one value of the weights and of A
//   kBlock                the weights that share a block scale, or 0 if there are no block scales
//   kHasAScales           whether each row of A has a scale word for each span of 128 values
#pragma once

#include <algorithm>

#include "common/mxfp8.cuh"
#include "gemm/mma.cuh"
#include "gemm/narrow/tile.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kChunkBytes = sizeof(uint4);

// The Lookup (see kernel.cuh) of a Format that needs no table.
struct NoLookup {
  struct Table {};

  template <int kThreads>
  static __device__ void fill() {}
};

template <class Format>
constexpr bool kHasTable = !std::is_same_v<typename Format::Lookup, NoLookup>;

template <class Format, class Shape>
struct alignas(1024) Stage {
  static constexpr int kHalfColumns = Shape::kHalfColumns;
  static constexpr bool kIsBf16 = Format::kWeightBits == 16;
  static constexpr int kK =
      kIsBf16 || Shape::kHasLongStages ? kSmemRowBytes * 8 / Format::kWeightBits : PK_NARROW_PACKED_K;
  static constexpr int kColumnBytes = kK * Format::kWeightBits / 8,
                       kColumnChunks = kColumnBytes / kChunkBytes;
  static constexpr int kABoxes = kK * Format::kABits / 8 / kSmemRowBytes;
  static constexpr int kScaleTiles =
      Format::kBlock ? kK / std::max(Format::kBlock * scale_layout::kTileBlocks, 1) : 0;
  static constexpr int kHalfScaleBytes = kScaleTiles * scale_layout::kTileBytes;
  static constexpr int kWeightBytes = Shape::kColumns * kColumnBytes;
  static constexpr int kSpans = kK / mxfp8::kSpan;
  static constexpr int kAScaleBytes = Format::kHasAScales * kSpans * Shape::kRows * sizeof(uint32_t);
  // The tile's rounded result reuses a stage, and in some shapes needs more room than the operands do.
  static constexpr int kLeastBytes =
      Shape::kRows * (Shape::kResultChunks * kChunkBytes - kABoxes * kSmemRowBytes);

  uint4 a[kABoxes][Shape::kRows * kSmemRowChunks];
  // The weights, then the block scales of each half of the columns, then A's scales. A Format may have
  // neither kind of scales.
  uint8_t bytes[std::max(kWeightBytes + kHalves * kHalfScaleBytes + kAScaleBytes, kLeastBytes)];

  static __device__ uint32_t weight_bytes(uint32_t k) { return k * Format::kWeightBits / 8; }
  static __device__ int blocks(uint32_t k) { return k / std::max(int{Format::kBlock}, 1); }

  // The offset in `bytes` of a chunk of one column's weights. The swizzle permutes chunks only within a
  // column. A swizzle across columns would make each copy fetch only a single 32-byte sector from memory.
  static __device__ uint32_t weight_byte(uint32_t column, int chunk) {
    return (column * kColumnChunks + (chunk ^ column * kColumnChunks / kSmemRowChunks % kColumnChunks)) *
           kChunkBytes;
  }

  static __device__ int scale_byte(int half) { return kWeightBytes + half * kHalfScaleBytes; }

  // The FP32 factor of each row of A. For MXFP8, the row's four scale bytes are loaded here, and the Format's
  // `prepare` replaces them with the factor.
  __device__ uint32_t* a_scales(int span = 0) {
    return reinterpret_cast<uint32_t*>(bytes + scale_byte(kHalves)) + span * Shape::kRows;
  }
};

// A piece is 16 columns of weights, of which a lane works on two that are 8 apart. This class finds the codes
// and scales of those two in any stage. `lower` is 0 for the first column and 1 for the second.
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

  // Loads one K step of all 16 columns as a tensor-core fragment.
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
