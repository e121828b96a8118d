// The parts of the narrow GEMM that are specific to Hopper. TMA loads the weights, and also A where it can.
// wgmma multiplies, which lets four warps share one read of A.
#pragma once

#include "gemm/narrow/decoding.cuh"
#include "gemm/narrow/kernel.cuh"
#include "gemm/sm90/tma.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace prime_kernels::gemm::narrow {

namespace tma = sm90::tma;
namespace wgmma = sm90::wgmma;

// The Cores (see decoding.cuh) for wgmma.
struct WarpgroupCores {
  // wgmma reads A from shared memory, so a warp keeps none of it.
  template <int kAccs>
  using Rows = std::monostate;

  template <int kPending>
  static __device__ __forceinline__ void wait() {
    wgmma::wait<kPending>();
  }

  template <int kAccs>
  static __device__ __forceinline__ void multiply(float (&acc)[kAccs], Batch& batch, const uint4* smem_rows,
                                                  int first_step, Rows<kAccs>, bool) {
    wgmma::pin(batch);
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step)
      wgmma::issue(acc, batch[step], wgmma::Descriptor<Major::kK>(smem_rows, first_step + step));
    wgmma::commit_batch();
  }

  // Issues all batches of a stage, and waits for them.
  template <int kAccs, int kBatches, class Boxes>
  static __device__ __forceinline__ void multiply_all(float (&acc)[kAccs], Batch (&batches)[kBatches],
                                                      const Boxes& boxes) {
    wgmma::pin(acc);
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kBatches * kBatchSteps; ++step) {
      wgmma::issue(acc, batches[step / kBatchSteps][step % kBatchSteps],
                   wgmma::Descriptor<Major::kK>(boxes[step / kSteps], step % kSteps));
    }
    wgmma::commit_batch();
    wgmma::wait<0>();
    wgmma::pin(acc);
  }
};

// The Gpu (see kernel.cuh) for Hopper.
//
// Arriving on an empty barrier does not wait for the thread's reads of shared memory that are still in
// flight, so TMA could overwrite the stage under them. That cannot happen here, because a consumer arrives
// only after its multiplies, or the epilogue's stores, have used what it read.
struct Hopper {
  using Maps = PkNarrowMaps;
  using Cores = WarpgroupCores;
  static constexpr int kMostRingKib = 225, kSpareBlocks = 0;
  static constexpr int kOwnArrivals = 1;
  static constexpr bool kHasBoxes = true, kOverlaps = true, kFitsRing = false;

  static __device__ __forceinline__ void prefetch(const Maps& maps, bool with_rows) {
    tma::prefetch(maps.weights.data);
    tma::prefetch(maps.weights.block_scales);
    if (with_rows) tma::prefetch(maps.rows);
  }

  // Orders this thread's writes to shared memory before TMA's accesses.
  static __device__ __forceinline__ void fence() { sm90::fence_for_async_readers(); }

  template <class Stage>
  class WeightLoader {
   public:
    __device__ WeightLoader(const PkGemm&, const Maps& maps, const Tile& tile)
        : maps_(maps.weights), up_(maps.up), tile_(tile) {}

    __device__ __forceinline__ void load(Stage& stage, int index, Barrier& full) const {
      if (!sm90::is_elected()) return;
      const int scale_halves = tile_.halves_share_scales() ? 1 : kHalves;
      full.arrive_expecting(Stage::scale_byte(scale_halves));
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        int row = tile_.column_of(half);
        const PkTensorMap& map = Stage::kIsBf16 ? tma::map_of_row(maps_.data, up_, row) : maps_.data;
        tma::load(stage.bytes + half * Stage::kHalfColumns * Stage::kColumnBytes, map,
                  {index * Stage::kColumnBytes, row, tile_.group}, full);
        if (half >= scale_halves) continue;
        // One TMA box holds at most two tiles of scales.
#pragma unroll
        for (int i = 0; i < Stage::kScaleTiles; i += 2) {
          tma::load(stage.bytes + Stage::scale_byte(half) + i * scale_layout::kTileBytes, maps_.block_scales,
                    tma::scale_tile(Stage::blocks(index * Stage::kK) + i * scale_layout::kTileBlocks,
                                    tile_.column_of(half), tile_.group),
                    full);
        }
      }
    }

   private:
    const PkOperandMaps& maps_;
    const PkUpRows& up_;
    const Tile tile_;
  };

  // Loads ungathered BF16 rows by TMA, which starts a tile sooner than RowLoader's many copies. The last box
  // may read rows past the tile's end, whose results are never stored.
  template <class Stage>
  class BoxLoader {
   public:
    __device__ BoxLoader(const Maps& maps, const Tile& tile)
        : maps_(maps), row_(tile.row), rows_((tile.rows + kRowsPerBox - 1) & -kRowsPerBox) {}

    __device__ __forceinline__ void load(Stage& stage, int index, Barrier& full) const {
      if (sm90::is_elected()) {
        full.arrive_expecting(rows_ * Stage::kABoxes * kSmemRowBytes);
#pragma unroll 1
        for (int first = 0; first < rows_; first += kRowsPerBox) {
#pragma unroll
          for (int box = 0; box < Stage::kABoxes; ++box) {
            tma::load(stage.a[box] + first * kSmemRowChunks, maps_.rows,
                      {index * Stage::kK + box * kSmemRowValues, row_ + first, 0}, full);
          }
        }
      } else {
        full.arrive();
      }
      __syncwarp();
    }

   private:
    static constexpr int kRowsPerBox = PK_NARROW_BOX_ROWS;

    const Maps& maps_;
    int row_, rows_;
  };
};

// Launches the kernel for four-bit weights in the standard layout. Most of its Shapes decode by a table.
template <class Codec>
cudaError_t launch_tabled(const PkGemm& gemm, const PkNarrowMaps& maps, PkNarrowPlan plan, void* stream) {
  if (plan.columns == Medium::kColumns && plan.rows >= Medium::kRows)
    return launch_gemm<Decoding<FourBitDecoder<Codec>, Hopper>, Medium, Tall>(gemm, maps, plan, stream);
  return launch_gemm<Decoding<FourBitDecoder<Codec, true>, Hopper>, Deep, tabled::Tiny, tabled::Small,
                     tabled::Flat, tabled::Broad>(gemm, maps, plan, stream);
}

}  // namespace prime_kernels::gemm::narrow
