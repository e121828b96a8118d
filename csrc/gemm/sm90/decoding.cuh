// The Formats (see kernel.cuh) that multiply a BF16 A by a quantized B on the BF16 tensor cores. B stays
// quantized in shared memory, and the consumers decode it in registers.
#pragma once

#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kHalfK = kStageK / 2;

template <class Codec>
struct alignas(1024) PackedStage {
  static constexpr int kCodeChunks = kSmemRowChunks * sizeof(typename Codec::Word) / sizeof(uint4);

  uint4 a[kRows / kBoxRows][kBoxChunks];
  // B's codes, as one TMA box for each consumer. The box's swizzle is as wide as one row of codes.
  uint4 codes[kColumns][kCodeChunks];
  // For each consumer, the tile of scales that covers its columns.
  uint8_t scales[kConsumers][scale_layout::kTileBytes];
};

// The loading half of a Format with a quantized B: its Stage and its `load`.
template <PkProduct kProductValue, class Codec>
struct PackedLoading : Bf16Tiling {
  static constexpr PkProduct kProduct = kProductValue;
  using Stage = PackedStage<Codec>;
  static constexpr bool kHasScales = Codec::kBlock > 0;
  static constexpr int kLoadedBytes =
      sizeof(Stage::a) + sizeof(Stage::codes) + kHasScales * sizeof(Stage::scales);

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& full, Gathered gathered) {
    const uint32_t k = tile.k_begin + index * kStageK;
    load_a<kCluster>(stage.a, tile, maps.a.data, full, gathered, [&](int row) { return tile.a_box(k, row); });
    const int matrix = tile.b_matrix<kProduct>();
#pragma unroll
    for (int i = 0; i < kConsumers; ++i) {
      constexpr bool kKMajor = kBMajor<kProduct> == Major::kK;
      const uint32_t column = tile.column_of(i), value = kKMajor ? k : column, row = kKMajor ? column : k;
      tma::load(stage.codes[i * kConsumerColumns], maps.b.data,
                tma::Corner(value / kChunkValues * sizeof(typename Codec::Word), row, matrix), full);
      if constexpr (kHasScales) {
        tma::load(stage.scales[i], maps.b.block_scales, tma::scale_tile(value / Codec::kBlock, row, matrix),
                  full);
      }
    }
  }
};

// The mainloop for a B that passes through registers. `fetch(stage, done)` starts a stage's reads that have a
// long latency, where `done` is the K that the earlier stages covered. `decode(fragments, stage, half)` then
// fills the fragments of the stage's first or last two K steps.
//
// Each half of a stage is one wgmma batch, so that one half is decoded while the tensor cores read the other.
// No batch stays in flight from one iteration to the next. If one did, ptxas would reserve its fragments for
// the whole kernel, once for each tile width, and run out of registers.
template <int kAccs, class Feed, class Fetch, class Decode>
__device__ __forceinline__ void decode_and_multiply(float (&acc)[kAccs], Feed feed, int k, Fetch fetch,
                                                    Decode decode) {
  Fragment fragments[2][2];
  int done = 0;
  const auto decode_half = [&](int slot, int half) {
    decode(fragments[half], feed[slot], half);
    wgmma::pin(fragments[half]);
  };
  const auto issue = [&](int slot, int half) {
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      wgmma::issue<Feed::kStartRegisters>(acc, fragments[half][step],
                                          wgmma::Descriptor<Major::kK>(feed[slot].a[0], 2 * half + step));
    }
    wgmma::commit_batch();
  };

  int slot = feed.take();
  fetch(feed[slot], done);
  decode_half(slot, 0);
#pragma unroll 1
  do {
    const int current = slot;
    issue(current, 0);
    decode_half(current, 1);
    issue(current, 1);
    done += kStageK;
    if (done < k) {
      slot = feed.take();
      fetch(feed[slot], done);
      wgmma::wait<1>();
      decode_half(slot, 0);
    }
    wgmma::wait<0>();
    feed.free(current);
  } while (done < k);
}

// The Format for a B whose blocks lie along K. A Decoder supplies Codec, Scaling, kStages and `decode`.
// `decode` takes half of a stage's row of codes, which is 32 values, and returns the lane's four BF16 pairs.
// Pair i starts at value 2 (lane % 4) + 8 i.
template <PkProduct kProduct, class Decoder>
struct Decoding : PackedLoading<kProduct, typename Decoder::Codec> {
  static constexpr int kStages = Decoder::kStages;
  using Codec = typename Decoder::Codec;
  using Scaling = typename Decoder::Scaling;
  using Stage = PackedStage<Codec>;
  using PackedLoading<kProduct, Codec>::kHasScales;

  // Four neighbouring lanes (a quad) share two rows of B, and need the scales of both rows in both halves of
  // the stage. Each lane decodes one of those four combinations, and `decode_half` shares them by shuffles.
  // `row_offset` is where the scales of this lane's row lie in `stage.scales`.
  static __device__ __forceinline__ uint32_t decode_scales(const Stage& stage, int row_offset, int done,
                                                           int k) {
    const int first = done + lane_index() / 2 % 2 * kHalfK;
    const uint8_t* bytes =
        stage.scales[0] + row_offset + uint32_t(first) / Codec::kBlock % scale_layout::kTileBlocks;
    const uint32_t scales =
        Codec::decode_scales(Codec::kBlock == kHalfK ? *bytes : *reinterpret_cast<const uint16_t*>(bytes));
    // Scales past the end of K are padding, which may hold anything.
    return first < k ? scales : 0;
  }

  // Decodes two K steps of B's rows `row` and `row + 8`.
  static __device__ __forceinline__ void decode_half(Fragment (&fragments)[2], const Stage& stage, int row,
                                                     int half, uint32_t quad_scales) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      uint32_t pairs[4];
      Decoder::decode(
          pairs, stage.codes[row + 8 * lower], half,
          kHasScales ? __shfl_sync(kWholeWarp, quad_scales, 2 * half + lower, 4) : Codec::decode_scales(0));
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[i / 2].pairs[i % 2 * 2 + lower] = pairs[i];
    }
  }

  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int warp) {
    const int k = uniform(tile.k);
    if (kIsWeightGradient<kProduct> && k == 0) return;
    const int row = own_column(consumer, warp);
    const uint32_t column = tile.column_of(consumer) + row % kConsumerColumns + 8 * (lane_index() % 2);
    const int own_scales =
        consumer * scale_layout::kTileBytes +
        int(scale_layout::row_offset(column % scale_layout::kTileRows, scale_layout::kTileBlocks));
    uint32_t scales = 0;
    const auto fetch = [&](const Stage& stage, int done) {
      if constexpr (kHasScales) scales = decode_scales(stage, own_scales, done, k);
    };
    decode_and_multiply(acc, feed, k, fetch, [&](auto& fragments, const Stage& stage, int half) {
      decode_half(fragments, stage, row, half, scales);
    });
  }
};

// The Decoder for formats with one code in a byte.
template <class CodecType>
struct ByteDecoder {
  using Codec = CodecType;
  using Scaling = ByteScaling<Codec>;
  static constexpr int kStages = 4;

  // A row of codes is 64 bytes. The 64-byte swizzle XORs a chunk's index with row / 2 % 4, which for this
  // lane's rows is lane / 8.
  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], const uint4 (&codes)[4], int half,
                                                uint32_t scale) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& chunk = codes[(2 * half + i / 2) ^ (lane_index() / 8)];
      pairs[i] =
          Codec::decode_pair(reinterpret_cast<const uint16_t*>(&chunk)[i % 2 * 4 + lane_index() % 4], scale);
    }
  }
};

}  // namespace prime_kernels::gemm::sm90
