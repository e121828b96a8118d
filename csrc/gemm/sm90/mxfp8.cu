// MXFP8 on the FP8 tensor cores. They take no block scales, and accumulate with fewer bits than FP32. So a
// stage is one span, rebased to one scale for each row. Its product is then scaled and added to FP32
// accumulators.
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/span.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

using mxfp8::kSpan;
using scale_layout::kTileRows;

// A lane holds the scales of four rows of a tile of scales, 32 apart: one from each run of 32.
constexpr int kRuns = kTileRows / kWarpSize;

// Where a row's factor lies. Within each 16 rows, the four that one lane's accumulators belong to are
// adjacent, so one 16-byte read gets them.
__device__ __forceinline__ int factor_index(int smem_row) {
  return (smem_row & ~14) | (smem_row & 6) << 1 | (smem_row & 8) >> 2;
}

template <PkProduct kProductValue>
struct Fp8 {
  static constexpr PkProduct kProduct = kProductValue;
  using Scaling = Unscaled;
  static constexpr int kK = kSpan;
  static constexpr int kABoxRows = kRows / kCluster;
  static constexpr int kStages = 4;
  static constexpr int kResultBoxes = 1;
  static constexpr bool kPrepares = true;
  // A's rows need not start on a tile of scales, so they can touch three. B's tile comes after those. Each
  // consumer's columns give half of it.
  static constexpr int kBTile = PK_SM90_FP8_SCALE_TILES, kScaleTiles = kBTile + 1;

  struct alignas(1024) Stage {
    uint4 a[kRows * kSmemRowChunks];
    uint4 b[kColumns * kSmemRowChunks];
    uint4 scales[kScaleTiles][kWarpSize];
    float factors[kScaleTiles * kTileRows];

    // The stage has no room for the second consumer's scales. They are loaded where B's factors will later be
    // written.
    __device__ uint4* b_scales(int consumer) {
      return consumer == 0 ? scales[kBTile] : reinterpret_cast<uint4*>(factors + kBTile * kTileRows);
    }
  };
  static constexpr int kLoadedBytes = offsetof(Stage, factors) + scale_layout::kTileBytes;

  static __device__ __forceinline__ int skipped_scale_rows(const Tile& tile) {
    return tile.scale_row & (kTileRows - 1);
  }

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& full, Gathered gathered) {
    const int k = tile.k_begin + index * kSpan, matrix = tile.b_matrix<kProduct>();
    const int row = cluster_rank() * kABoxRows;
    const uint32_t block = uint32_t(k) / mxfp8::kBlock;
    if (gathered == Gathered::kNone && row < tile.rows) {
      tma::multicast<kCluster>(stage.a + row * kSmemRowChunks, maps.a.data, tile.a_box(k, row), full);
    }
    tma::load(stage.scales, maps.a.block_scales, tma::scale_tile(block, tile.scale_row, 0), full);
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      tma::load(stage.b + i * kBoxChunks, maps.b.data, {k, tile.column_of(i), matrix}, full);
      tma::load(stage.b_scales(i), maps.b.block_scales, tma::scale_tile(block, tile.column_of(i), matrix),
                full);
    }
  }

  // Turns each row's four scales into one factor. Our quantizers have rebased all but a few spans already.
  static __device__ __forceinline__ void prepare(Stage& stage, const Tile& tile, int index, int preparer) {
    const uint32_t live = live_scales(tile.k - index * kSpan);
    uint4 words[kScaleTiles / kPreparers];
#pragma unroll
    for (int i = 0; i < kScaleTiles / kPreparers; ++i) {
      const auto half = [&](int consumer) {
        const bool is_b = preparer + i * kPreparers == kBTile;
        const uint4* source = is_b ? stage.b_scales(consumer) : stage.scales[preparer + i * kPreparers];
        const int which = is_b ? uint32_t(tile.column_of(consumer)) / kConsumerColumns % 2 : consumer;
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
          const bool is_b = scale_tile == kBTile;
          const uint32_t smem_row =
              run * kWarpSize + (is_b ? 0 : scale_tile * kTileRows - skipped_scale_rows(tile));
          // Scales of rows outside the tile may hold anything.
          const bool is_real = is_b || smem_row + lane_index() < uint32_t(tile.rows);
          if (const uint32_t pending =
                  __ballot_sync(kWholeWarp, is_real && differences(scales[run]) & live)) {
            scales[run] =
                rebase((is_b ? stage.b : stage.a) + smem_row * kSmemRowChunks, scales[run] & live, pending);
          }
        }
        fence_for_async_readers();
      }
      float* factors = stage.factors + scale_tile * kTileRows + factor_index(lane_index());
#pragma unroll
      for (int run = 0; run < kRuns; ++run) factors[run * kWarpSize] = e8m0::decode(scales[run]);
    }
  }

  // Adds one span's product for the 2 kAccs rows from `first_row` on.
  template <int kAccs>
  static __device__ __forceinline__ void add_span(float* acc, const Stage& stage, int first_row, int consumer,
                                                  int row_factor, int column_factor) {
    float span[kAccs];
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      wgmma::issue_fp8(span, wgmma::Descriptor<Major::kK>(stage.b + consumer * kBoxChunks, step),
                       {stage.a + first_row * kSmemRowChunks, step}, step > 0);
    }
    wgmma::commit_batch();
    // Keeps ptxas from reading the factors earlier, and stalling on them between the K steps.
    __syncwarp();
    const float column_factors[] = {stage.factors[column_factor],
                                    stage.factors[column_factor + factor_index(8)]};
    const float4* row_factors = reinterpret_cast<const float4*>(stage.factors + row_factor + first_row);
    // Fetches as many factors as there are registers for while the tensor cores work.
    constexpr int kFetches = kAccs / 8, kEarlyFetches = 4;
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
        float& total = acc[8 * i + j];
        total = __fmaf_rn(span[8 * i + j], factors[j / 4 * 2 + j % 2] * column_factors[j / 2 % 2], total);
        wgmma::pin(total);
      }
    }
  }

  // While one consumer scales its product, the tensor cores work for the other.
  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int warp) {
    // The widest tiles have spare registers for only half of a span's product, so they take it in two parts.
    constexpr int kFirst = kAccs > 96 ? kAccs / 32 * 16 : kAccs;
    const int row_factor = skipped_scale_rows(tile) + factor_index(2 * (lane_index() % 4));
    const int column_factor = kBTile * kTileRows + factor_index(own_column(consumer, warp));
#pragma unroll 1
    for (int k = uniform(tile.k); k > 0; k -= kSpan) {
      const int slot = feed.take();
      add_span<kFirst>(acc, feed[slot], 0, consumer, row_factor, column_factor);
      if constexpr (kFirst < kAccs) {
        add_span<kAccs - kFirst>(acc + kFirst, feed[slot], 2 * kFirst, consumer, row_factor, column_factor);
      }
      // Every lane must have read its factors before the stage is freed.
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
