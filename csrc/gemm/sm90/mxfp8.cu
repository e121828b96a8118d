// MXFP8 on the FP8 tensor cores. They know no block scales, and their sums keep fewer bits than FP32. So a
// stage is one span, rebased to one scale for each line, and its sums are scaled and added in FP32.
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/span.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

using mxfp8::kSpan;
using scale_layout::kTileRows;

// A lane holds the scales of four lines of a tile, 32 apart: one from each run.
constexpr int kRuns = kTileRows / kWarpSize;

// Where a line's factor lies. In each 16 lines, the four that a lane's sums belong to come together.
__device__ __forceinline__ int factor_index(int line) {
  return (line & ~14) | (line & 6) << 1 | (line & 8) >> 2;
}

template <PkProduct kProductValue>
struct Fp8 {
  static constexpr PkProduct kProduct = kProductValue;
  using Epilogue = Unscaled;
  static constexpr int kDepth = kSpan;
  static constexpr int kLeftBoxRows = kRows / kCluster;
  static constexpr int kStages = 4;
  static constexpr int kResultBoxes = 1;
  static constexpr bool kPrepares = true;
  // The left operand's rows need not start on a tile of scales. The right one's tile comes last, and is made
  // of half of a tile for each multiplier.
  static constexpr int kRightTile = PK_SM90_FP8_SCALE_TILES, kScaleTiles = kRightTile + 1;

  struct alignas(1024) Stage {
    uint4 left[kRows * kLineChunks];
    uint4 right[kColumns * kLineChunks];
    uint4 scales[kScaleTiles][kWarpSize];
    float factors[kScaleTiles * kTileRows];

    // There is no room for the second multiplier's, but where the factors that come of it will go.
    __device__ uint4* right_scales(int multiplier) {
      return multiplier == 0 ? scales[kRightTile]
                             : reinterpret_cast<uint4*>(factors + kRightTile * kTileRows);
    }
  };
  static constexpr int kLoadedBytes = offsetof(Stage, factors) + scale_layout::kTileBytes;

  static __device__ __forceinline__ int skipped_scale_rows(const Tile& tile) {
    return tile.scale_row & (kTileRows - 1);
  }

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& loaded, Gathered gathered) {
    const int depth = tile.depth_begin + index * kSpan, matrix = tile.right_matrix<kProduct>();
    const int row = cluster_rank() * kLeftBoxRows;
    const uint32_t block = uint32_t(depth) / mxfp8::kBlock;
    if (gathered == Gathered::kNone && row < tile.rows) {
      tma::multicast<kCluster>(stage.left + row * kLineChunks, maps.left.data, tile.left_box(depth, row),
                               loaded);
    }
    tma::load(stage.scales, maps.left.block_scales, tma::scale_tile(block, tile.scale_row, 0), loaded);
#pragma unroll
    for (int i = 0; i < kMultipliers; ++i) {
      tma::load(stage.right + i * kBoxChunks, maps.right.data, {depth, tile.column_of(i), matrix}, loaded);
      tma::load(stage.right_scales(i), maps.right.block_scales,
                tma::scale_tile(block, tile.column_of(i), matrix), loaded);
    }
  }

  // Turns each line's four scales into one factor. Our quantizers have rebased all but a few spans already.
  static __device__ __forceinline__ void prepare(Stage& stage, const Tile& tile, int index, int preparer) {
    const uint32_t live = live_scales(tile.depth - index * kSpan);
    uint4 words[kScaleTiles / kPreparers];
#pragma unroll
    for (int i = 0; i < kScaleTiles / kPreparers; ++i) {
      const auto half = [&](int multiplier) {
        const bool is_right = preparer + i * kPreparers == kRightTile;
        const uint4* source =
            is_right ? stage.right_scales(multiplier) : stage.scales[preparer + i * kPreparers];
        const int which =
            is_right ? uint32_t(tile.column_of(multiplier)) / kMultiplierColumns % 2 : multiplier;
        return reinterpret_cast<const uint2*>(source + lane_index())[which];
      };
      const uint2 lower = half(0), upper = half(1);
      words[i] = {lower.x, lower.y, upper.x, upper.y};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kScaleTiles / kPreparers; ++i) {
      const int scale_tile = preparer + i * kPreparers;
      uint32_t scales[kRuns] = {words[i].x, words[i].y, words[i].z, words[i].w}, uneven = 0;
#pragma unroll
      for (uint32_t word : scales) uneven |= differences(word);
      if (__any_sync(kWholeWarp, uneven & live)) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const bool is_right = scale_tile == kRightTile;
          const uint32_t line =
              run * kWarpSize + (is_right ? 0 : scale_tile * kTileRows - skipped_scale_rows(tile));
          // The scales of other rows may be anything.
          const bool is_real = is_right || line + lane_index() < uint32_t(tile.rows);
          if (const uint32_t pending =
                  __ballot_sync(kWholeWarp, is_real && differences(scales[run]) & live)) {
            scales[run] = rebase((is_right ? stage.right : stage.left) + line * kLineChunks,
                                 scales[run] & live, pending);
          }
        }
        fence_for_async_readers();
      }
      float* factors = stage.factors + scale_tile * kTileRows + factor_index(lane_index());
#pragma unroll
      for (int run = 0; run < kRuns; ++run) factors[run * kWarpSize] = e8m0::decode(scales[run]);
    }
  }

  // Adds one span's products for the 2 kSums rows from `first_row` on.
  template <int kSums>
  static __device__ __forceinline__ void add_span(float* sums, const Stage& stage, int first_row,
                                                  int multiplier, int row_factor, int column_factor) {
    float span[kSums];
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma::issue_fp8(span, wgmma::Descriptor<Major::kDepth>(stage.right + multiplier * kBoxChunks, step),
                       {stage.left + first_row * kLineChunks, step}, step > 0);
    }
    wgmma::commit_batch();
    // Keeps ptxas from reading the factors earlier, and stalling on them between the steps.
    __syncwarp();
    const float column_factors[] = {stage.factors[column_factor],
                                    stage.factors[column_factor + factor_index(8)]};
    const float4* row_factors = reinterpret_cast<const float4*>(stage.factors + row_factor + first_row);
    // As many as there are registers for are fetched while the tensor cores work.
    constexpr int kFetches = kSums / 8, kEarlyFetches = 4;
    float4 fetched[kFetches];
#pragma unroll
    for (int i = 0; i < min(kEarlyFetches, kFetches); ++i) fetched[i] = row_factors[4 * i];
    wgmma::wait<0>();
    wgmma::pin(span);
#pragma unroll
    for (int i = 0; i < kFetches; ++i) {
      const float factors[] = {fetched[i].x, fetched[i].y, fetched[i].z, fetched[i].w};
      if (i + kEarlyFetches < kFetches) fetched[i + kEarlyFetches] = row_factors[4 * (i + kEarlyFetches)];
#pragma unroll
      for (int j = 0; j < 8; ++j) {
        // Two powers of two: their product is exact.
        float& sum = sums[8 * i + j];
        sum = __fmaf_rn(span[8 * i + j], factors[j / 4 * 2 + j % 2] * column_factors[j / 2 % 2], sum);
        wgmma::pin(sum);
      }
    }
  }

  // While one multiplier scales its sums, the tensor cores work for the other.
  template <int kSums, class Feed>
  static __device__ __forceinline__ void accumulate(float (&sums)[kSums], Feed feed, const Tile& tile,
                                                    int multiplier, int warp) {
    // The widest tiles have registers for only half a span's sums beside their own.
    constexpr int kFirst = kSums > 96 ? kSums / 32 * 16 : kSums;
    const int row_factor = skipped_scale_rows(tile) + factor_index(2 * (lane_index() % 4));
    const int column_factor = kRightTile * kTileRows + factor_index(own_column(multiplier, warp));
#pragma unroll 1
    for (int depth = uniform(tile.depth); depth > 0; depth -= kSpan) {
      const int slot = feed.take();
      add_span<kFirst>(sums, feed[slot], 0, multiplier, row_factor, column_factor);
      if constexpr (kFirst < kSums) {
        add_span<kSums - kFirst>(sums + kFirst, feed[slot], 2 * kFirst, multiplier, row_factor,
                                 column_factor);
      }
      // Every lane has read its factors.
      __syncwarp();
      feed.free(slot);
    }
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_mxfp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  switch (gemm->product) {
    case PK_FORWARD:
      return launch_gemm<Fp8<PK_FORWARD>, Store, Activate, Pointwise, Differentiate>(*gemm, *maps, grid,
                                                                                     stream);
    case PK_TRANSPOSED_WEIGHT_GRADIENT:
      return launch_gemm<Fp8<PK_TRANSPOSED_WEIGHT_GRADIENT>, Store>(*gemm, *maps, grid, stream);
    default:
      return cudaErrorInvalidValue;
  }
}
