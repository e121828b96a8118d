// Hopper's wide GEMM for MXFP8 and block FP8, on the FP8 tensor cores. Those cores take no block scales, and
// accumulate with fewer bits than FP32. So a stage is one span (128 values of K), which the preparers rebase
// to a single scale, or factor, for each row of A and B. The consumers multiply each span's product by the
// two factors, and add it to FP32 accumulators. See span.cuh for rebasing.
//
// The operands are not swapped, so in each box a lane needs the factors of only two rows of A. A slab is the
// same span of 32 rows of B. Where each slab has a single factor, scaling and adding a product takes one
// multiply-add. Otherwise it takes one more multiply, and the lane must read a factor for each column.
//
// In a forward product, either operand may be block FP8. Its FP32 scale lies where MXFP8's four scale bytes
// would, and is already the span's factor.
#include "gemm/sm90/kernel.cuh"
#include "gemm/sm90/quantizing.cuh"
#include "gemm/sm90/span.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

using mxfp8::kSpan;
constexpr int kScaleTileRows = scale_layout::kTileRows;

// A preparer lane holds the scales of four rows of a tile of scales: one row from each run of 32.
constexpr int kRuns = kScaleTileRows / kWarpSize;
static_assert(mxfp8::kSlabRows == kWarpSize);

// The index in `Stage::factors` of the factor of a row of A, and of a row within a slab of B. The order makes
// the factors that one consumer lane needs adjacent: two in each 16 rows of A, and eight in each slab of B.
__device__ __forceinline__ int row_factor_index(int smem_row) {
  return (smem_row & ~15) | (smem_row & 7) << 1 | (smem_row & 8) >> 3;
}

__device__ __forceinline__ int column_factor_index(int slab_row) {
  return (slab_row & 6) << 2 | (slab_row & 24) >> 2 | (slab_row & 1);
}

// With kHoldsColumns, a lane keeps all its factors of B in registers through a stage, instead of reading them
// again for each box. Only some of the kernels have enough registers for that.
template <PkProduct kProductValue, bool kHoldsColumns = false>
struct Fp8 : WgmmaTiling {
  static constexpr PkProduct kProduct = kProductValue;
  using Scaling = Unscaled;
  static constexpr int kK = kSpan;
  static constexpr int kABoxRows = kRows / kCluster;
  static constexpr int kStages = 4;
  static constexpr int kResultBoxes = 1;
  static constexpr int kRegisters = kProduct == PK_FORWARD ? 232 : 224;
  static constexpr bool kPrepares = true, kSwaps = false;
  // A stage has four tiles of scales. A's 256 rows need not start at the start of a tile of scales, so they
  // can touch three. The fourth, kBTile, is B's, and each of the tile's two ranges of 64 columns (see
  // PairedTile) supplies half of it.
  static constexpr int kBTile = PK_SM90_FP8_SCALE_TILES, kScaleTiles = kBTile + 1;

  struct alignas(1024) Stage {
    uint4 a[kRows * kSmemRowChunks];
    uint4 b[kColumns * kSmemRowChunks];
    uint4 scales[kScaleTiles][kWarpSize];
    // The preparers write a factor here for each row of each tile of scales. B's part takes one of three
    // layouts, and the consumers test the sign of its first word:
    //   one scale in each slab   the four slabs' factors, negated
    //   otherwise, in MXFP8      a BF16 factor for each column
    //   otherwise, in block FP8  a zero. The columns' FP32 factors are in `scales[kBTile]`
    float factors[kScaleTiles * kScaleTileRows];

    // Where TMA loads the tile of scales that covers the columns from `tile.column_of(consumer)` on. The
    // stage has no room for a fifth tile, so the second range's goes where B's factors will later be written.
    __device__ uint4* b_scales(int consumer) {
      return consumer == 0 ? scales[kBTile] : reinterpret_cast<uint4*>(factors + kBTile * kScaleTileRows);
    }
  };
  static constexpr int kLoadedBytes = offsetof(Stage, factors) + scale_layout::kTileBytes;

  // The number of rows in A's first tile of scales that come before this tile's first row.
  static __device__ __forceinline__ int skipped_scale_rows(const Tile& tile) {
    return tile.scale_row & (kScaleTileRows - 1);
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

  static __device__ bool is_fp8_block(PkFormat format) {
    return kProduct == PK_FORWARD && format == PK_FP8_BLOCK;
  }

  // Writes the factors for one tile of block FP8 scales, which need no rebasing.
  static __device__ __forceinline__ void post_float_factors(Stage& stage, int scale_tile,
                                                            const uint32_t (&scales)[kRuns]) {
    uint32_t* factors = reinterpret_cast<uint32_t*>(stage.factors + scale_tile * kScaleTileRows);
    if (scale_tile != kBTile) {
#pragma unroll
      for (int run = 0; run < kRuns; ++run)
        factors[row_factor_index(lane_index()) + run * kWarpSize] = scales[run];
      return;
    }
    constexpr uint32_t kSign = 1u << 31;
    uint32_t uneven = 0;
#pragma unroll
    for (uint32_t scale : scales) uneven |= (scale ^ uniform(scale)) | (scale & kSign);
    if (!__any_sync(kWholeWarp, uneven)) {
      if (lane_index() == 0)
        *reinterpret_cast<uint4*>(factors) = {scales[0] | kSign, scales[1] | kSign, scales[2] | kSign,
                                              scales[3] | kSign};
      return;
    }
    if (lane_index() == 0) factors[0] = 0;
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      reinterpret_cast<uint32_t*>(stage.scales[kBTile])[run * kWarpSize + lane_index()] = scales[run];
  }

  // Turns each row's four scales into one factor, and rebases the row's codes if the four differ. That is
  // rare, because our quantizers have already rebased all but a few spans. Each preparer takes two tiles of
  // scales. The second has B's, which is the most work, and A's third, which a forward product never reaches.
  static __device__ __forceinline__ void prepare(const PkGemm& gemm, Stage& stage, const Tile& tile,
                                                 int index, int preparer) {
    const uint32_t live = live_scales(tile.k - index * kSpan);
    constexpr int kOwnTiles = kScaleTiles / kPreparers;
    uint4 words[kOwnTiles];
#pragma unroll
    for (int i = 0; i < kOwnTiles; ++i) {
      const auto half = [&](int consumer) {
        const bool is_b = preparer * kOwnTiles + i == kBTile;
        const uint4* source = is_b ? stage.b_scales(consumer) : stage.scales[preparer * kOwnTiles + i];
        const int which = is_b ? uint32_t(tile.column_of(consumer)) / kConsumerColumns % 2 : consumer;
        return reinterpret_cast<const uint2*>(source + lane_index())[which];
      };
      const uint2 lower = half(0), upper = half(1);
      words[i] = {lower.x, lower.y, upper.x, upper.y};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kOwnTiles; ++i) {
      const int scale_tile = preparer * kOwnTiles + i;
      if (kProduct == PK_FORWARD && scale_tile == kBTile - 1) continue;
      uint32_t scales[kRuns] = {words[i].x, words[i].y, words[i].z, words[i].w}, uneven = 0;
      if (is_fp8_block(scale_tile == kBTile ? gemm.format : gemm.a_format)) {
        post_float_factors(stage, scale_tile, scales);
        continue;
      }
#pragma unroll
      for (uint32_t word : scales) uneven |= differences(word);
      if (__any_sync(kWholeWarp, uneven & live)) {
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const bool is_b = scale_tile == kBTile;
          const uint32_t smem_row =
              run * kWarpSize + (is_b ? 0 : scale_tile * kScaleTileRows - skipped_scale_rows(tile));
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
      float* factors = stage.factors + scale_tile * kScaleTileRows;
      if (scale_tile == kBTile) {
        const int slab_scales = __byte_perm(__byte_perm(scales[0], scales[1], 0x40),
                                            __byte_perm(scales[2], scales[3], 0x40), 0x5410);
        if (__all_sync(kWholeWarp, slab_scales == uniform(slab_scales))) {
          if (lane_index() < kRuns)
            reinterpret_cast<uint32_t*>(factors)[lane_index()] =
                __float_as_uint(e8m0::decode(slab_scales >> 8 * lane_index())) | 1u << 31;
          continue;
        }
      }
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const float factor = e8m0::decode(scales[run]);
        if (scale_tile == kBTile) {
          reinterpret_cast<uint16_t*>(factors)[column_factor_index(lane_index()) + run * kWarpSize] =
              __float_as_uint(factor) >> 16;
        } else {
          factors[row_factor_index(lane_index()) + run * kWarpSize] = factor;
        }
      }
    }
  }

  // A lane's part of the product of one box of rows. Element 4 i + 2 j + h is at the lane's row j and column
  // 8 i + 2 (lane % 4) + h.
  using Product = float[kColumns / 2];

  // Starts the wgmmas that multiply one box of A by the stage's B, into `span`.
  static __device__ __forceinline__ void start(Product& span, const Stage& stage, int box) {
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma::issue_fp8(span, wgmma::Descriptor<Major::kK>(stage.a + box * kBoxChunks, step), {stage.b, step},
                       step > 0);
    wgmma::commit_batch();
    // Keeps ptxas from reading the factors earlier, and stalling on them between the K steps.
    __syncwarp();
  }

  // There is one `add_by_` function for each layout of B's factors. Each waits for the wgmmas that write
  // `span`, and adds span * row factor * column factor to `acc`. This one takes a negated factor for each
  // slab.
  static __device__ __forceinline__ void add_by_slabs(Product& acc, Product& span, float2 rows,
                                                      float4 negated) {
    const float slabs[] = {negated.x, negated.y, negated.z, negated.w};
    float factors[kRuns][2];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) factors[i][0] = -slabs[i] * rows.x, factors[i][1] = -slabs[i] * rows.y;
    wgmma::pin(factors);
    wgmma::wait<0>();
    wgmma::pin(span);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) acc[i] = __fmaf_rn(span[i], factors[i / 16][i / 2 % 2], acc[i]);
    wgmma::pin(acc);
  }

  // Takes a BF16 factor for each column: `columns(slab)` returns the lane's eight in a slab. Widening them
  // costs less than reading FP32 factors would, because the tensor cores use most of shared memory's
  // bandwidth.
  template <class Columns>
  static __device__ __forceinline__ void add_by_columns(Product& acc, Product& span, float2 rows,
                                                        Columns columns) {
    uint4 slabs[kRuns] = {columns(0)};
    wgmma::wait<0>();
    wgmma::pin(span);
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      if (i % 4 == 0 && i / 4 + 1 < kRuns) slabs[i / 4 + 1] = columns(i / 4 + 1);
      const uint32_t pair = (&slabs[i / 4].x)[i % 4];
      const float column_pair[] = {__uint_as_float(__byte_perm(pair, 0, 0x1044)), bf16x2::high(pair)};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& total = acc[4 * i + j];
        total = __fmaf_rn(span[4 * i + j], column_pair[j % 2] * (j / 2 ? rows.y : rows.x), total);
        wgmma::pin(total);
      }
    }
  }

  // Takes an FP32 factor for each column, as block FP8 has.
  static __device__ __forceinline__ void add_by_floats(Product& acc, Product& span, float2 rows,
                                                       const float2* columns) {
    wgmma::wait<0>();
    wgmma::pin(span);
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      float2 pair = columns[4 * i];
      // Keeps the compiler from holding these factors in registers for the next box.
      asm volatile("" : "+f"(pair.x), "+f"(pair.y)::"memory");
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        float& total = acc[4 * i + j];
        total = __fmaf_rn(span[4 * i + j], (j % 2 ? pair.y : pair.x) * (j / 2 ? rows.y : rows.x), total);
        wgmma::pin(total);
      }
    }
  }

  // A consumer waits for each span's product before it scales it. Meanwhile the tensor cores work for the
  // other consumer.
  template <int kBoxes, class Accumulators, class Feed>
  static __device__ __forceinline__ void accumulate(Accumulators& acc, Feed feed, const Tile& tile,
                                                    int consumer, int warp) {
    [[maybe_unused]] const int row_factor =
        skipped_scale_rows(tile) + consumer * kBoxRows +
        row_factor_index(16 * warp + fresh_thread_index() % kWarpSize / 4);
#pragma unroll 1
    for (int k = uniform(tile.k); k > 0; k -= kSpan) {
      const int slot = feed.take();
      if constexpr (kBoxes > 0) {
        const Stage& stage = feed[slot];
        Product span;
        start(span, stage, consumer);
        const float4* columns = reinterpret_cast<const float4*>(stage.factors + kBTile * kScaleTileRows);
        const float4 slabs = *columns;
        const auto each_box = [&](auto add) {
#pragma unroll
          for (int i = 0; i < kBoxes; ++i) {
            if (i > 0) start(span, stage, i * kConsumers + consumer);
            const float* rows = stage.factors + i * kConsumers * kBoxRows + row_factor;
            add(acc[i], float2{rows[0], rows[row_factor_index(8)]});
          }
        };
        if (__builtin_expect(__all_sync(kWholeWarp, __float_as_int(slabs.x) < 0), true)) {
          each_box([&](Product& box_acc, float2 rows) { add_by_slabs(box_acc, span, rows, slabs); });
        } else if (is_fp8_block(feed.gemm.format)) {
          const float2* floats =
              reinterpret_cast<const float2*>(stage.scales[kBTile]) + fresh_thread_index() % 4;
          each_box([&](Product& box_acc, float2 rows) { add_by_floats(box_acc, span, rows, floats); });
        } else {
          const uint4* own_columns = reinterpret_cast<const uint4*>(columns) + lane_index() % 4;
          uint4 held[kRuns];
#pragma unroll
          for (int i = 0; i < kRuns * kHoldsColumns; ++i) held[i] = own_columns[4 * i];
          each_box([&](Product& box_acc, float2 rows) {
            add_by_columns(box_acc, span, rows, [&](int slab) {
              uint4& words = held[slab];
              if (!kHoldsColumns) words = own_columns[4 * slab];
              // Keeps the compiler from holding the widened factors in registers for the next box.
              asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
              return words;
            });
          });
        }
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
      if (gemm->epilogue.kind == PK_DIFFERENTIATE_TO_MXFP8)
        return launch_gemm<Fp8<PK_FORWARD>, DifferentiateToMxfp8>(*gemm, *maps, grid, stream);
      return launch_gemm<Fp8<PK_FORWARD, true>, Store, Activate, Pointwise, Differentiate, ActivateToFp8>(
          *gemm, *maps, grid, stream);
    case PK_TRANSPOSED_WEIGHT_GRADIENT:
      return launch_gemm<Fp8<PK_TRANSPOSED_WEIGHT_GRADIENT>, Store, StorePartials>(*gemm, *maps, grid,
                                                                                   stream);
    default:
      return cudaErrorInvalidValue;
  }
}
