// MXFP8 on the FP8 tensor cores. They know no block scales, and their sums keep fewer bits than FP32. So a
// stage is one span, rebased to one scale for each row, and its sum is scaled and added in FP32.
#include <cstdlib>
#include "common/mxfp8.cuh"
#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

using mxfp8::kSpan;

template <PkProduct kProductValue, int kTileRows, int kWidestPiece, bool kOrdered>
struct Fp8 {
  static constexpr PkProduct kProduct = kProductValue;
  using Epilogue = Unscaled;
  static constexpr int kRows = kTileRows;
  static constexpr int kDepth = kSpan;
  static constexpr int kStages = 4;
  static constexpr int kOutBoxes = kRows == 256 ? 1 : 3;
  static constexpr bool kPrepares = true;
  static constexpr bool kTakesTurns = kOrdered;

  struct alignas(1024) Stage {
    uint4 left[kRows * kLineChunks];
    uint4 right[kColumns * kLineChunks];
    // The tile's rows need not start on a tile of scales.
    uint8_t left_scales[PK_SM90_FP8_SCALE_TILES * scale_layout::kTileBytes];
    uint8_t right_scales[scale_layout::kTileBytes];
    // In each run of 16 rows, the four that a lane's sums belong to lie together.
    float row_factors[kRows];
    float column_factors[kColumns];
  };
  static constexpr int kLoadedBytes = offsetof(Stage, row_factors);

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& loaded) {
    const int depth = tile.depth_begin + index * kSpan, matrix = tile.right_matrix<kProduct>();
    const int row = cluster_rank() * (kRows / kCluster);
    const uint32_t block = uint32_t(depth) / mxfp8::kBlock;
    tma::multicast<kCluster>(stage.left + row * kLineChunks, maps.left.data,
                             tma::ragged(depth, tile.row + row, tile.rows - row), loaded);
    tma::load(stage.right, maps.right.data, {depth, tile.column, matrix}, loaded);
    tma::load(stage.left_scales, maps.left.block_scales, tma::scale_tile(block, tile.scale_row, 0), loaded);
    tma::load(stage.right_scales, maps.right.block_scales, tma::scale_tile(block, tile.column, matrix),
              loaded);
  }

  // Rebases the lines of the lanes in `pending`, one after another. `scales` is this lane's four.
  static __device__ __forceinline__ uint32_t rebase(uint4* lines, uint32_t scales, uint32_t pending) {
    const int lane = lane_index();
    const uint32_t top = max(max(scales & 0xFF, scales >> 8 & 0xFF), max(scales >> 16 & 0xFF, scales >> 24));
    const uint32_t shifts = top * 0x01010101u - scales;
    for (; pending != 0; pending &= pending - 1) {
      const int line = __ffs(pending) - 1;
      uint32_t& codes = reinterpret_cast<uint32_t*>(lines + swizzled(line, lane / 4))[lane % 4];
      codes = e4m3::halve(codes, __shfl_sync(kWholeWarp, shifts, line) >> (lane & 24) & 0xFF);
    }
    fence_for_async_readers();
    return top;
  }

  // Turns each line's four scales into one factor. Our quantizers have rebased all but a few spans already.
  static __device__ __forceinline__ void prepare(Stage& stage, const Tile& tile, int index, int preparer) {
    constexpr int kRowRuns = kRows / kWarpSize / kPreparers,
                  kRuns = kRowRuns + kColumns / kWarpSize / kPreparers;
    const auto first_line = [&](int run) {
      return ((run < kRowRuns ? run : run - kRowRuns) * kPreparers + preparer) * kWarpSize;
    };
    const int lane = lane_index();
    // Past the depth the scales are padding, which may hold anything.
    const uint32_t live =
        ~0u >> 8 * max(mxfp8::kSpanBlocks - ceil_div(tile.depth - index * kSpan, mxfp8::kBlock), 0);
    uint32_t scales[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const uint32_t line =
          first_line(run) + (run < kRowRuns ? tile.scale_row & (scale_layout::kTileRows - 1) : 0);
      const uint8_t* bytes = run < kRowRuns ? stage.left_scales : stage.right_scales;
      scales[run] =
          *reinterpret_cast<const uint32_t*>(bytes + int(scale_layout::row_offset(line, mxfp8::kSpanBlocks)) +
                                             int(scale_layout::row_offset(lane, mxfp8::kSpanBlocks)));
    }
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const bool is_left = run < kRowRuns;
      const int first = first_line(run);
      uint32_t top = scales[run] & 0xFF;
      const uint32_t pending = __ballot_sync(kWholeWarp, (scales[run] ^ __byte_perm(top, 0, 0)) & live);
      if (__builtin_expect(pending != 0, 0)) {
        top = rebase((is_left ? stage.left : stage.right) + first * kLineChunks, scales[run] & live, pending);
      }
      const int gathered = (lane & 17) | (lane & 6) << 1 | (lane & 8) >> 2;
      (is_left ? stage.row_factors[first + gathered] : stage.column_factors[first + lane]) =
          e8m0::decode(top);
    }
  }

  // While one multiplier scales a piece's sums, the tensor cores work for the other.
  template <int kSums, class Feed>
  static __device__ __forceinline__ void accumulate(float (&sums)[kSums], Feed feed, int depth,
                                                    int multiplier, int warp) {
    constexpr int kPieces = 2 * kSums > kWidestPiece ? 2 : 1, kPieceSums = kSums / kPieces;
    const int column = multiplier * kMultiplierColumns + 16 * warp + lane_index() / 4;
#pragma unroll 1
    for (int done = 0; done < depth; done += kSpan) {
      const int slot = feed.take();
      const Stage& stage = feed[slot];
      const float column_factors[] = {stage.column_factors[column], stage.column_factors[column + 8]};
#pragma unroll
      for (int first = 0; first < kSums; first += kPieceSums) {
        float span[kPieceSums];
        if (kOrdered) asm volatile("bar.sync %0, 256;" ::"r"(3 + multiplier) : "memory");
        wgmma::begin_batch();
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          wgmma::issue_fp8(span, {stage.right + multiplier * kBoxChunks, step},
                           {stage.left + 2 * first * kLineChunks, step}, step > 0);
        }
        wgmma::commit_batch();
        if (kOrdered) asm volatile("bar.arrive %0, 256;" ::"r"(4 - multiplier) : "memory");
        const float4* row_factors =
            reinterpret_cast<const float4*>(stage.row_factors + 2 * first) + lane_index() % 4;
        // As many as there are registers for are fetched while the tensor cores work.
        constexpr int kRuns = kPieceSums / 8, kEarlyRuns = 4;
        float4 fetched[kRuns];
#pragma unroll
        for (int run = 0; run < min(kEarlyRuns, kRuns); ++run) fetched[run] = row_factors[4 * run];
        wgmma::wait<0>();
        wgmma::pin(span);
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const int i = 8 * run;
          const float factors[] = {fetched[run].x, fetched[run].y, fetched[run].z, fetched[run].w};
          if (run + kEarlyRuns < kRuns) fetched[run + kEarlyRuns] = row_factors[4 * (run + kEarlyRuns)];
#pragma unroll
          for (int j = 0; j < 8; ++j) {
            // Two powers of two: their product is exact.
            sums[first + i + j] = __fmaf_rn(
                span[i + j], factors[j / 4 * 2 + j % 2] * column_factors[j / 2 % 2], sums[first + i + j]);
          }
        }
        wgmma::pin(sums);
      }
      __syncwarp();
      feed.free(slot);
    }
  }
};

template <PkProduct P>
using V0 = Fp8<P, 256, 192, false>;
template <PkProduct P>
using V1 = Fp8<P, 256, 192, true>;
template <PkProduct P>
using V2 = Fp8<P, 192, 192, false>;
template <PkProduct P>
using V3 = Fp8<P, 192, 192, true>;

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_mxfp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  const char* v = getenv("PK_VARIANT");
  switch (v ? atoi(v) : 0) {
    case 1:
      return launch_product<V1, PK_FORWARD, PK_TRANSPOSED_WEIGHT_GRADIENT>(*gemm, *maps, grid, stream);
    case 2:
      return launch_product<V2, PK_FORWARD, PK_TRANSPOSED_WEIGHT_GRADIENT>(*gemm, *maps, grid, stream);
    case 3:
      return launch_product<V3, PK_FORWARD, PK_TRANSPOSED_WEIGHT_GRADIENT>(*gemm, *maps, grid, stream);
  }
  return launch_product<V0, PK_FORWARD, PK_TRANSPOSED_WEIGHT_GRADIENT>(*gemm, *maps, grid, stream);
}
