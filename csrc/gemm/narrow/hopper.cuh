// The narrow GEMM on Hopper: TMA brings the weights and most rows, and wgmma reads the rows once for four
// warps.
#pragma once

#include "gemm/narrow/decoding.cuh"
#include "gemm/narrow/kernel.cuh"
#include "gemm/sm90/tma.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace prime_kernels::gemm::narrow {

namespace tma = sm90::tma;
namespace wgmma = sm90::wgmma;

struct WarpgroupCores {
  template <int kPending>
  static __device__ __forceinline__ void wait() {
    wgmma::wait<kPending>();
  }

  template <int kSums>
  static __device__ __forceinline__ void multiply(float (&sums)[kSums], Batch& batch, const uint4* lines,
                                                  int first_step) {
    wgmma::pin(batch);
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step)
      wgmma::issue(sums, batch[step], wgmma::Descriptor<Major::kDepth>(lines, first_step + step));
    wgmma::commit_batch();
  }

  // All batches of a stage, to the end.
  template <int kSums, int kBatches, class Boxes>
  static __device__ __forceinline__ void multiply_all(float (&sums)[kSums], Batch (&batches)[kBatches],
                                                      const Boxes& boxes) {
    wgmma::pin(sums);
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kBatches * kBatchSteps; ++step) {
      wgmma::issue(sums, batches[step / kBatchSteps][step % kBatchSteps],
                   wgmma::Descriptor<Major::kDepth>(boxes[step / kSteps], step % kSteps));
    }
    wgmma::commit_batch();
    wgmma::wait<0>();
    wgmma::pin(sums);
  }
};

// A barrier does not hold TMA back for a read of shared memory that is still under way. Here a stage is freed
// only after the tensor cores have used all that was read from it.
struct Hopper {
  using Maps = PkNarrowMaps;
  using Cores = WarpgroupCores;
  static constexpr int kMostRingKib = 225, kSpareBlocks = 0;
  static constexpr int kOwnArrivals = 1;
  static constexpr bool kHasBoxes = true;

  static __device__ __forceinline__ void prefetch(const Maps& maps, bool with_rows) {
    tma::prefetch(maps.weights.data);
    tma::prefetch(maps.weights.block_scales);
    if (with_rows) tma::prefetch(maps.rows);
  }

  // TMA will use or overwrite what this thread has written.
  static __device__ __forceinline__ void fence() { sm90::fence_for_async_readers(); }

  template <class Stage>
  class WeightLoader {
   public:
    __device__ WeightLoader(const PkGemm&, const Maps& maps, const Tile& tile)
        : maps_(maps.weights), tile_(tile) {}

    __device__ __forceinline__ void load(Stage& stage, int index, Barrier& loaded) const {
      if (!sm90::is_elected()) return;
      const int scale_halves = tile_.halves_share_scales() ? 1 : kHalves;
      loaded.arrive_expecting(Stage::scale_byte(scale_halves));
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        tma::load(stage.bytes + half * Stage::kHalfColumns * Stage::kColumnBytes, maps_.data,
                  {index * Stage::kColumnBytes, tile_.column_of(half), tile_.group}, loaded);
        if (half >= scale_halves) continue;
        // A box holds two tiles at most.
#pragma unroll
        for (int i = 0; i < Stage::kScaleTiles; i += 2) {
          tma::load(stage.bytes + Stage::scale_byte(half) + i * scale_layout::kTileBytes, maps_.block_scales,
                    tma::scale_tile(Stage::blocks(index * Stage::kDepth) + i * scale_layout::kTileBlocks,
                                    tile_.column_of(half), tile_.group),
                    loaded);
        }
      }
    }

   private:
    const PkOperandMaps& maps_;
    const Tile tile_;
  };

  // In place of a RowLoader, whose many copies hold up a tile's start. The last box reads on past the tile.
  template <class Stage>
  class BoxLoader {
   public:
    __device__ BoxLoader(const Maps& maps, const Tile& tile)
        : maps_(maps), row_(tile.row), rows_((tile.rows + kBoxRows - 1) & -kBoxRows) {}

    __device__ __forceinline__ void load(Stage& stage, int index, Barrier& loaded) const {
      if (sm90::is_elected()) {
        loaded.arrive_expecting(rows_ * Stage::kLeftBoxes * kLineBytes);
#pragma unroll 1
        for (int first = 0; first < rows_; first += kBoxRows) {
#pragma unroll
          for (int box = 0; box < Stage::kLeftBoxes; ++box) {
            tma::load(stage.left[box] + first * kLineChunks, maps_.rows,
                      {index * Stage::kDepth + box * kLineValues, row_ + first, 0}, loaded);
          }
        }
      } else {
        loaded.arrive();
      }
      __syncwarp();
    }

   private:
    static constexpr int kBoxRows = PK_NARROW_BOX_ROWS;

    const Maps& maps_;
    int row_, rows_;
  };
};

}  // namespace prime_kernels::gemm::narrow
