// Loads a narrow GEMM's A by cp.async, gathering it if asked. Values past the end of K become zero.
#pragma once

#include "gemm/barrier.cuh"
#include "gemm/narrow/stage.cuh"

namespace prime_kernels::gemm::narrow {

// The factor for every row when the Format expects scales for A, but this A has none.
static __device__ const float kUnitScale = 1.f;

// The producer warp makes a RowLoader for each tile. It does not load the rows past the tile's end, since
// their results are never stored.
template <class Format, class Shape>
class RowLoader {
  using Stage = narrow::Stage<Format, Shape>;

 public:
  __device__ RowLoader(const PkGemm& gemm, const Tile& tile) : gemm_(gemm), rows_(tile.rows) {
    // With a single token, every row comes from row 0, so the first stage need not wait to read the indices.
    if (gemm.gather.sources && gemm.gather.rows == 1) {
#pragma unroll
      for (int i = 0; i < kPasses; ++i) sources_[i] = 0;
    } else {
#pragma unroll
      for (int i = 0; i < kPasses; ++i)
        sources_[i] = source_row(gemm.gather, tile.row + min(row(i), rows_ - 1));
    }
#pragma unroll
    for (int i = 0; i < kScalePasses; ++i) {
      const int row = min(i * kWarpSize + lane_index(), rows_ - 1);
      const int scale_row = gemm.gather.sources || gemm.ungrouped_scales
                                ? source_row(gemm.gather, tile.row + row)
                                : tile.scale_row + row;
      scales_[i] = has_scales()
                       ? gemm.a.block_scales + scale_layout::row_offset(scale_row, gemm.k / mxfp8::kBlock)
                       : reinterpret_cast<const uint8_t*>(&kUnitScale);
    }
  }

  // Starts the copies of stage `index`. Each lane arrives on `full` once its copies have landed. If the
  // Format has a `prepare`, the caller arrives instead, after running it.
  __device__ __forceinline__ void load(Stage& stage, int index, Barrier& full) const {
    const int row_bytes = gemm_.k * (Format::kABits / 8), chunk = lane_index() % kSmemRowChunks;
    const int byte = index * Stage::kABoxes * kSmemRowBytes + chunk * kChunkBytes;
    const char* source = static_cast<const char*>(gemm_.a.data) + byte;
    uint32_t target = shared_address(stage.a[0] + swizzled(row(0), chunk));
    hide_origin(source, target);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (row(i) >= rows_) break;
#pragma unroll
      for (int box = 0; box < Stage::kABoxes; ++box) {
        copy_or_zero(
            (target ^ i * kPassRows % 8 * kChunkBytes) + (box * Shape::kRows + i * kPassRows) * kSmemRowBytes,
            source + uint64_t(sources_[i]) * uint32_t(row_bytes) + box * kSmemRowBytes,
            byte < row_bytes - box * kSmemRowBytes);
      }
    }
#pragma unroll
    for (int i = 0; i < kScalePasses; ++i) {
      const int row = i * kWarpSize + lane_index();
#pragma unroll
      for (int span = 0; span < Stage::kSpans; ++span) {
        // A span past the end of K has no scale, and holds zeros. It gets the scale of the stage's first
        // span.
        const int first = index * Stage::kSpans,
                  tile = first + ((first + span) * mxfp8::kSpan < gemm_.k) * span;
        if (row < rows_)
          copy_word(stage.a_scales(span) + row, scales_[i] + has_scales() * tile * scale_layout::kTileBytes);
      }
    }
    __syncwarp();
    if constexpr (!Format::kPrepares) full.arrive_after_copies();
  }

 private:
  static constexpr int kPassRows = kWarpSize / kSmemRowChunks, kPasses = Shape::kRows / kPassRows;
  static constexpr int kScalePasses = Format::kHasAScales ? ceil_div(Shape::kRows, kWarpSize) : 0;

  __device__ bool has_scales() const { return Format::kABits == 8 || gemm_.a.block_scales; }

  static __device__ int row(int pass) { return pass * kPassRows + lane_index() / kSmemRowChunks; }

  const PkGemm& gemm_;
  int rows_;
  uint32_t sources_[kPasses];
  const uint8_t* scales_[std::max(kScalePasses, 1)];
};

}  // namespace prime_kernels::gemm::narrow
