// Hopper's wide GEMM for four-bit weights on the FP8 tensor cores. The operands are swapped, and the
// consumers expand the weights to E4M3 in registers (see gemm/expanding.cuh), so no FP8 copy of them exists.
// A is in interleaved FP8.
//
// As in mxfp8.cu, a stage is one span of 128 values of K, whose product is summed separately, scaled, and
// added to FP32 accumulators. A consumer has registers for the sums of only 128 rows, so it multiplies the
// same weights by each half of the tile's rows in turn.
#pragma once

#include "gemm/expanding.cuh"
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/quantizing.cuh"

namespace prime_kernels::gemm::sm90 {

template <PkFormat kFormat, int kVariant = 0>
struct FourBit : WgmmaTiling {
  using Weights = Expander<kFormat>;
  using Scaling = typename Weights::Scaling;
  using Table = typename Weights::Table;
  static constexpr PkProduct kProduct = PK_FORWARD;
  static constexpr int kK = mxfp8::kSpan;
  static constexpr int kABoxRows = kBoxRows;
  static constexpr int kStages = 4, kResultBoxes = 2, kRegisters = 232;
  static constexpr bool kPrepares = false, kSwaps = true;
  // A's scales are loaded in whole tiles, so a tile of rows starts at the start of one.
  static constexpr int kHalfRows = scale_layout::kTileRows, kStartMultiple = kHalfRows;
  static constexpr int kCodeChunks = kK / 2 / sizeof(uint4);

  struct alignas(1024) Stage {
    uint4 a[kRows / kBoxRows][kBoxChunks];
    // B's codes, as one TMA box for each consumer. The box's swizzle is as wide as one row of codes.
    uint4 codes[kColumns][kCodeChunks];
    // The tile of A's scales for each half of the rows. Entry i has those of rows i, i + 32, i + 64 and i
    // + 96.
    float4 row_factors[kRows / kHalfRows][kWarpSize];
    // For each consumer, the tiles of scales that cover its columns.
    uint8_t scales[kConsumers][Weights::kScaleTiles * scale_layout::kTileBytes];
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
    tma::load(stage.row_factors, maps.a.block_scales, tma::scale_tile(k / mxfp8::kBlock, tile.scale_row, 0),
              full);
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      tma::load(stage.codes[i * kConsumerColumns], maps.b.data,
                tma::Corner(k / 2, tile.column_of(i), tile.group), full);
      tma::load(stage.scales[i], maps.b.block_scales,
                tma::scale_tile(k / Weights::kBlock, tile.column_of(i), tile.group), full);
    }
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

  // A stage's weights, on their way from shared memory to fragments.
  struct Reader {
    Weights weights;
    Fragment words[kSteps / 2];

    __device__ __forceinline__ Reader(const Table& table, const Stage& stage, Place place, int k)
        : weights(table, stage.scales[0] + place.scales, k) {
#pragma unroll
      for (int i = 0; i < kSteps / 2; ++i)
        load_matrices(words[i].pairs, chunk_after(stage.codes[0] + place.chunk, 0, 2 * i));
    }

    // Expands the K steps from `first` up to `end`.
    __device__ __forceinline__ void expand(Fragment (&steps)[kSteps], int first, int end) const {
#pragma unroll
      for (int step = first; step < end; ++step) {
        weights.expand(steps[step], words[step / 2], step);
        wgmma::pin(steps[step]);
      }
    }
  };

  static constexpr int kPartAccs = kVariant == 0 ? 64 : 32;

  template <int kAccs>
  struct Sums {
    bool never;
    float of[2][kPartAccs] = {};
  };

  template <int kAccs, int kPart>
  struct Part {
    static constexpr int kFirst = kPart * kPartAccs, kCount = std::min(kAccs - kFirst, kPartAccs);
    static constexpr int kRuns = kCount / 16;
    float (&sums)[kCount];
    bool never;
    __device__ Part(Sums<kAccs>& all)
        : sums(reinterpret_cast<float (&)[kCount]>(all.of[kVariant == 2 ? kPart % 2 : 0])),
          never(all.never) {}
    float rows[8][kPartAccs / 16];

    __device__ __forceinline__ void start(const Fragment (&steps)[kSteps], const Stage& stage, int first = 0,
                                          int end = kSteps) {
      wgmma::begin_batch();
#pragma unroll
      for (int step = first; step < end; ++step)
        wgmma::issue_fp8(sums, steps[step], {stage.a[2 * kFirst / kBoxRows], step}, step > 0 || never);
      wgmma::commit_batch();
    }

    __device__ __forceinline__ void read(const Stage& stage, int turn) {
      const float4* entry =
          stage.row_factors[2 * kFirst / kHalfRows] + turn / 2 * 8 + lane_index() % 4 * 2 + turn % 2;
      if constexpr (kPartAccs == 64) {
        const float4 v = *entry;
        rows[turn][0] = v.x, rows[turn][1] = v.y, rows[turn][2] = v.z, rows[turn][3] = v.w;
      } else {
        const float2 v = reinterpret_cast<const float2*>(entry)[kPart % 2];
        rows[turn][0] = v.x, rows[turn][1] = v.y;
      }
    }

    template <int kPending, int kAhead>
    __device__ __forceinline__ void add(float (&acc)[kAccs], const Stage& stage,
                                        typename Weights::Factors factors) {
#pragma unroll
      for (int turn = 0; turn < kAhead; ++turn) read(stage, turn);
      wgmma::wait<kPending>();
      wgmma::pin(sums);
#pragma unroll
      for (int turn = 0; turn < 8; ++turn) {
        if (turn + kAhead < 8) read(stage, turn + kAhead);
#pragma unroll
        for (int i = 0; i < 2 * kRuns; ++i) {
          const int index = i / 2 * 16 + turn / 2 * 4 + i % 2 * 2 + turn % 2;
          float& total = acc[kFirst + index];
          total = __fmaf_rn(sums[index], factors.of(rows[turn][i / 2], i % 2), total);
          wgmma::pin(total);
        }
      }
    }
  };

  template <int kAccs, int kPart>
  static __device__ __forceinline__ void finish(float (&acc)[kAccs], Sums<kAccs>& sums,
                                                Part<kAccs, kPart>& part, const Fragment (&steps)[kSteps],
                                                const Stage& stage, typename Weights::Factors factors) {
    constexpr int kAhead = kVariant == 0 ? 1 : kVariant == 1 ? 8 : 3;
    if constexpr ((kPart + 1) * kPartAccs >= kAccs) {
      part.template add<0, kVariant == 0 ? 1 : 8>(acc, stage, factors);
    } else {
      Part<kAccs, kPart + 1> next(sums);
      if (kVariant == 2) next.start(steps, stage);
      part.template add<kVariant == 2, kAhead>(acc, stage, factors);
      if (kVariant != 2) next.start(steps, stage);
      finish(acc, sums, next, steps, stage, factors);
    }
  }

  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int warp) {
    const Place place(tile, consumer, warp);
    int k = uniform(tile.k);
    Sums<kAccs> sums{feed.gemm.k < 0};
    if constexpr (kVariant == 3) {
      constexpr int kParts = ceil_div(kAccs, kPartAccs);
      int slot = feed.take();
      Fragment steps[kSteps];
      const Reader first(feed.shared.table, feed[slot], place, k);
      first.expand(steps, 0, kSteps);
      auto factors = first.weights.factors();
#pragma unroll 1
      do {
        const int current = slot;
        const Stage& stage = feed[current];
        Part<kAccs, 0> part(sums);
        part.start(steps, stage);
        if ((k -= kK) > 0) slot = feed.take();
        const Reader reader(feed.shared.table, feed[slot], place, k);
        Fragment later[kSteps];
        if (kParts == 1) reader.expand(later, 0, kSteps);
        part.template add<0, 4>(acc, stage, factors);
        [&]<int... kI>(std::integer_sequence<int, kI...>) {
          (
              [&] {
                Part<kAccs, kI + 1> next(sums);
                next.start(steps, stage);
                reader.expand(later, kI * kSteps / std::max(kParts - 1, 1),
                              (kI + 1) * kSteps / std::max(kParts - 1, 1));
                next.template add<0, 4>(acc, stage, factors);
              }(),
              ...);
        }(std::make_integer_sequence<int, kParts - 1>{});
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          for (int i = 0; i < 4; ++i)
            asm volatile("prmt.b32 %0, %1, %1, %2;"
                         : "=r"(steps[step].pairs[i])
                         : "r"(later[step].pairs[i]), "r"(0x3210 + threadIdx.y));
        wgmma::pin(steps);
        factors = reader.weights.factors();
        __syncwarp();
        feed.free(current);
      } while (k > 0);
    } else {
#pragma unroll 1
      for (; k > 0; k -= kK) {
        const int slot = feed.take();
        const Stage& stage = feed[slot];
        const Reader reader(feed.shared.table, stage, place, k);
        Fragment steps[kSteps];
        Part<kAccs, 0> part(sums);
        // The last two K steps are expanded while the first two run.
#pragma unroll
        for (int first = 0; first < kSteps; first += 2) {
          reader.expand(steps, first, first + 2);
          part.start(steps, stage, first, first + 2);
        }
        finish(acc, sums, part, steps, stage, reader.weights.factors());
        // Every lane must have read its factors before the stage is freed.
        __syncwarp();
        feed.free(slot);
      }
    }
  }
};

template <PkFormat kFormat>
cudaError_t launch_four_bit(const PkGemm& gemm, const PkGemmMaps& maps, int grid, void* stream) {
  return launch_gemm<FourBit<kFormat, 1>, Store, Activate, Pointwise, ActivateToFp8>(gemm, maps, grid,
                                                                                     stream);
}

}  // namespace prime_kernels::gemm::sm90
