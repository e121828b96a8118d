// Hopper's wide GEMM for four-bit weights on the FP8 tensor cores. The operands are swapped, and the
// consumers expand the weights to E4M3 in registers (see gemm/expanding.cuh), so no FP8 copy of them exists.
// A is in interleaved FP8.
//
// As in mxfp8.cu, a stage is one span of 128 values of K, whose product is summed separately, scaled, and
// added to FP32 accumulators. A consumer has no registers for the sums of all rows, so it multiplies the
// same weights by each part of the tile's rows in turn.
#pragma once

#include "gemm/expanding.cuh"
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/quantizing.cuh"

namespace prime_kernels::gemm::sm90 {

template <PkFormat kFormat>
struct FourBit : WgmmaTiling {
  using Weights = Expander<kFormat>;
  using Scaling = typename Weights::Scaling;
  using Table = typename Weights::Table;
  static constexpr PkProduct kProduct = PK_FORWARD;
  static constexpr int kK = mxfp8::kSpan;
  static constexpr int kABoxRows = kBoxRows;
  static constexpr int kStages = 4, kResultBoxes = 2, kRegisters = 224;
  static constexpr bool kPrepares = true, kSwaps = true;
  // A's scales are loaded in whole tiles, so a tile of rows starts at the start of one.
  static constexpr int kHalfRows = scale_layout::kTileRows, kStartMultiple = kHalfRows;
  static constexpr int kCodeChunks = kK / 2 / sizeof(uint4);
  // The rows whose sums a consumer holds at once. With 128, ptxas spills registers. Two sets of sums, of
  // which one is added while the other is multiplied, spill too. Both were a tenth slower.
  static constexpr int kPartRows = 64, kPartAccs = kPartRows / 2, kLanePairs = kPartRows / 8;

  struct alignas(1024) Stage {
    uint4 a[kRows / kBoxRows][kBoxChunks];
    // B's codes, as one TMA box for each consumer. The box's swizzle is as wide as one row of codes.
    uint4 codes[kColumns][kCodeChunks];
    // The tile of A's scales for each half of the rows. Entry i has rows i, i + 32, i + 64 and i + 96.
    uint4 row_scales[kRows / kHalfRows][kWarpSize];
    // For each consumer, the tiles of scales that cover its columns.
    uint8_t scales[kConsumers][Weights::kScaleTiles * scale_layout::kTileBytes];
    // The preparers write A's scales here as BF16 pairs, each of rows i and i + 32 of a part. A consumer lane
    // has two neighbouring rows of every eight, and finds their pairs under its place in its quad.
    alignas(16) uint32_t row_factors[kRows / kPartRows][4][kLanePairs];
  };
  static constexpr int kLoadedBytes = offsetof(Stage, scales) + sizeof(Stage::scales);

  template <int kThreads>
  static __device__ __forceinline__ void fill(Table& table) {
    Weights::template fill<kThreads>(table, threadIdx.x);
  }

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& full, Gathered gathered) {
    const uint32_t k = index * kK;
    load_a<kCluster>(stage.a, tile, maps.a.data, full, gathered, [&](int row) { return tile.a_box(k, row); });
    tma::load(stage.row_scales, maps.a.block_scales, tma::scale_tile(k / mxfp8::kBlock, tile.scale_row, 0),
              full);
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      tma::load(stage.codes[i * kConsumerColumns], maps.b.data,
                tma::Corner(k / 2, tile.column_of(i), tile.group), full);
      tma::load(stage.scales[i], maps.b.block_scales,
                tma::scale_tile(k / Weights::kBlock, tile.column_of(i), tile.group), full);
    }
  }

  // Packs the scales of one half of the rows. They are powers of two, so BF16 holds them exactly. In FP32,
  // they would take as much of shared memory's bandwidth as A's codes do.
  static __device__ __forceinline__ void prepare(const PkGemm&, Stage& stage, const Tile&, int, int half) {
    static_assert(kPreparers == kRows / kHalfRows);
    const int row = lane_index(), owner = row % 8 / 2, turn = row / 8 * 2 + row % 2;
    const uint4 scales = stage.row_scales[half][row];
    stage.row_factors[2 * half][owner][turn] = __byte_perm(scales.x, scales.y, 0x7632);
    stage.row_factors[2 * half + 1][owner][turn] = __byte_perm(scales.z, scales.w, 0x7632);
  }

  // Where a lane finds its weights in any stage.
  struct Place {
    int chunk, scales;

    __device__ __forceinline__ Place(const Tile& tile, int consumer, int warp) {
      const int lane = fresh_thread_index() % kWarpSize;
      // This is the chunk whose address the lane passes to ldmatrix. The 64-byte swizzle XORs a chunk's index
      // with row / 2 % 4.
      chunk =
          (consumer * kConsumerColumns + 16 * warp + lane % 16) * kCodeChunks + (lane / 16 ^ lane / 2 % 4);
      const uint32_t column = tile.column_of(consumer) + 16 * warp + lane / 4;
      scales = consumer * sizeof(Stage::scales[0]) +
               int(scale_layout::row_offset(column % scale_layout::kTileRows, scale_layout::kTileBlocks));
    }
  };

  // Multiplies a stage's weights by each part of the tile in turn. A part is `kPartRows` of its rows.
  struct Parts {
    // This is always false, but ptxas cannot know that. A part's first wgmma adds to `sums` if it is true,
    // which makes ptxas keep all parts in the same registers.
    bool never;
    float sums[kPartAccs] = {};
    uint32_t pairs[kLanePairs] = {};

    __device__ __forceinline__ void read(const Stage& stage, int part) {
#pragma unroll
      for (int i = 0; i < kLanePairs; i += 4) {
        const uint4 words = *reinterpret_cast<const uint4*>(stage.row_factors[part][lane_index() % 4] + i);
        pairs[i] = words.x, pairs[i + 1] = words.y, pairs[i + 2] = words.z, pairs[i + 3] = words.w;
      }
    }

    // Starts the K steps from `first` up to `end`, for kAccs accumulators from acc[kFirst] on.
    template <int kFirst, int kAccs>
    __device__ __forceinline__ void start(const Fragment (&steps)[kSteps], const Stage& stage, int first,
                                          int end) {
      auto& part = reinterpret_cast<float (&)[std::min(kAccs - kFirst, kPartAccs)]>(sums);
      wgmma::begin_batch();
#pragma unroll
      for (int step = first; step < end; ++step)
        wgmma::issue_fp8(part, steps[step], {stage.a[2 * kFirst / kBoxRows], step}, step > 0 || never);
      wgmma::commit_batch();
    }

    // Adds the part that has been started, and then multiplies and adds the later ones.
    template <int kFirst, int kAccs>
    __device__ __forceinline__ void finish(float (&acc)[kAccs], const Fragment (&steps)[kSteps],
                                           const Stage& stage, typename Weights::Factors factors) {
      constexpr int kCount = std::min(kAccs - kFirst, kPartAccs);
      float2 rows[kLanePairs];
#pragma unroll
      for (int turn = 0; turn < kLanePairs; ++turn)
        rows[turn] = {bf16x2::low(pairs[turn]), bf16x2::high(pairs[turn])};
      // ptxas unpacks the pairs between two wgmmas, which would stall there if the pairs were not read by
      // then.
      if constexpr (kFirst + kCount < kAccs) read(stage, kFirst / kPartAccs + 1);
      wgmma::wait<0>();
      wgmma::pin(reinterpret_cast<float (&)[kCount]>(sums));
#pragma unroll
      for (int turn = 0; turn < kLanePairs; ++turn) {
#pragma unroll
        for (int i = 0; i < kCount / 8; ++i) {
          const int index = i / 2 * 16 + turn / 2 * 4 + i % 2 * 2 + turn % 2;
          float& total = acc[kFirst + index];
          total = __fmaf_rn(sums[index], factors.of(i / 2 ? rows[turn].y : rows[turn].x, i % 2), total);
          wgmma::pin(total);
        }
      }
      if constexpr (kFirst + kCount < kAccs) {
        start<kFirst + kCount, kAccs>(steps, stage, 0, kSteps);
        finish<kFirst + kCount>(acc, steps, stage, factors);
      }
    }
  };

  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int warp) {
    const Place place(tile, consumer, warp);
    Parts parts{feed.gemm.k < 0};
#pragma unroll 1
    for (int k = uniform(tile.k); k > 0; k -= kK) {
      const int slot = feed.take();
      const Stage& stage = feed[slot];
      Fragment words[kSteps / 2], steps[kSteps];
#pragma unroll
      for (int i = 0; i < kSteps / 2; ++i)
        load_matrices(words[i].pairs, chunk_after(stage.codes[0] + place.chunk, 0, 2 * i));
      const Weights weights(feed.shared.table, stage.scales[0] + place.scales, k);
      parts.read(stage, 0);
      // The last two K steps are expanded while the first two run.
#pragma unroll
      for (int first = 0; first < kSteps; first += 2) {
#pragma unroll
        for (int step = first; step < first + 2; ++step) {
          weights.expand(steps[step], words[step / 2], step);
          wgmma::pin(steps[step]);
        }
        parts.template start<0, kAccs>(steps, stage, first, first + 2);
      }
      parts.template finish<0>(acc, steps, stage, weights.factors());
      feed.free(slot);
    }
  }
};

template <PkFormat kFormat>
cudaError_t launch_four_bit(const PkGemm& gemm, const PkGemmMaps& maps, int grid, void* stream) {
  return launch_gemm<FourBit<kFormat>, Store, Activate, Pointwise, ActivateToFp8>(gemm, maps, grid, stream);
}

}  // namespace prime_kernels::gemm::sm90
