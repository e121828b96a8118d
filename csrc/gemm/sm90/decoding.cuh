// Formats for the BF16 tensor cores, whose right operand is decoded in the multipliers' registers. The left
// one is BF16 already.
#pragma once

#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kHalfDepth = kStageDepth / 2;

template <class Codec>
struct alignas(1024) PackedStage {
  static constexpr int kCodeChunks = kLineChunks * sizeof(typename Codec::Word) / sizeof(uint4);

  uint4 left[kRows / kBoxLines][kBoxChunks];
  // A box of rows as they are stored for each multiplier, under the swizzle as wide as a row.
  uint4 codes[kColumns][kCodeChunks];
  // For each multiplier, the tile that has its columns.
  uint8_t scales[kMultipliers][scale_layout::kTileBytes];
};

// The loading half of such a Format.
template <PkProduct kProductValue, class Codec>
struct PackedLoading : Bf16Tiling {
  static constexpr PkProduct kProduct = kProductValue;
  using Stage = PackedStage<Codec>;
  static constexpr bool kHasScales = Codec::kBlock > 0;
  static constexpr int kLoadedBytes =
      sizeof(Stage::left) + sizeof(Stage::codes) + kHasScales * sizeof(Stage::scales);

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& loaded, Gathered gathered) {
    const uint32_t depth = tile.depth_begin + index * kStageDepth;
    load_left(stage.left, tile, maps.left.data, loaded, gathered,
              [&](int row) { return tile.left_box(depth, row); });
    const int matrix = tile.right_matrix<kProduct>();
#pragma unroll
    for (int i = 0; i < kMultipliers; ++i) {
      constexpr bool kDepthMajor = kRightMajor<kProduct> == Major::kDepth;
      const uint32_t column = tile.column_of(i), value = kDepthMajor ? depth : column,
                     row = kDepthMajor ? column : depth;
      tma::load(stage.codes[i * kMultiplierColumns], maps.right.data,
                tma::Corner(value / kChunkValues * sizeof(typename Codec::Word), row, matrix), loaded);
      if constexpr (kHasScales) {
        tma::load(stage.scales[i], maps.right.block_scales,
                  tma::scale_tile(value / Codec::kBlock, row, matrix), loaded);
      }
    }
  }
};

// The mainloop. `fetch(stage, done)` reads ahead what is slow to come, where `done` is the depth of the
// stages before this one. `decode(fragments, stage, half)` then gives two steps.
//
// Two batches a stage, so that one's fragments are decoded while the tensor cores read the other's. None is
// in flight when the loop turns: ptxas would then reserve its fragments for the whole kernel, once for each
// width, and run out of registers.
template <int kSums, class Feed, class Fetch, class Decode>
__device__ __forceinline__ void decode_and_multiply(float (&sums)[kSums], Feed feed, int depth, Fetch fetch,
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
      wgmma::issue(sums, fragments[half][step],
                   wgmma::Descriptor<Major::kDepth>(feed[slot].left[0], 2 * half + step));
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
    done += kStageDepth;
    if (done < depth) {
      slot = feed.take();
      fetch(feed[slot], done);
      wgmma::wait<1>();
      decode_half(slot, 0);
    }
    wgmma::wait<0>();
    feed.free(current);
  } while (done < depth);
}

// For a right operand whose blocks lie along the depth. A Decoder supplies:
//   Codec, Epilogue, kStages
//   decode    a lane's four BF16 pairs in half of a row of codes: those at 2 (lane % 4), and every 8 further
template <PkProduct kProduct, class Decoder>
struct Decoding : PackedLoading<kProduct, typename Decoder::Codec> {
  static constexpr int kStages = Decoder::kStages;
  using Codec = typename Decoder::Codec;
  using Epilogue = typename Decoder::Epilogue;
  using Stage = PackedStage<Codec>;
  using PackedLoading<kProduct, Codec>::kHasScales;

  // A quad needs the scales of two rows in two halves of the stage. Each lane decodes one of those four.
  // `own` is where its row's lie among the stage's.
  static __device__ __forceinline__ uint32_t decode_scales(const Stage& stage, int own, int done, int depth) {
    const int first = done + lane_index() / 2 % 2 * kHalfDepth;
    const uint8_t* bytes =
        stage.scales[0] + own + uint32_t(first) / Codec::kBlock % scale_layout::kTileBlocks;
    const uint32_t scales = Codec::decode_scales(
        Codec::kBlock == kHalfDepth ? *bytes : *reinterpret_cast<const uint16_t*>(bytes));
    // Past the depth they are padding, which may hold anything.
    return first < depth ? scales : 0;
  }

  // Two steps of the rows `row` and `row + 8`.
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

  template <int kSums, class Feed>
  static __device__ __forceinline__ void accumulate(float (&sums)[kSums], Feed feed, const Tile& tile,
                                                    int multiplier, int warp) {
    const int depth = uniform(tile.depth);
    if (kIsWeightGradient<kProduct> && depth == 0) return;
    const int row = own_column(multiplier, warp);
    const uint32_t column = tile.column_of(multiplier) + row % kMultiplierColumns + 8 * (lane_index() % 2);
    const int own_scales =
        multiplier * scale_layout::kTileBytes +
        int(scale_layout::row_offset(column % scale_layout::kTileRows, scale_layout::kTileBlocks));
    uint32_t scales = 0;
    const auto fetch = [&](const Stage& stage, int done) {
      if constexpr (kHasScales) scales = decode_scales(stage, own_scales, done, depth);
    };
    decode_and_multiply(sums, feed, depth, fetch, [&](auto& fragments, const Stage& stage, int half) {
      decode_half(fragments, stage, row, half, scales);
    });
  }
};

// For a code to a byte.
template <class CodecType, class EpilogueType>
struct ByteDecoder {
  using Codec = CodecType;
  using Epilogue = EpilogueType;
  static constexpr int kStages = 4;

  // The swizzle flips a chunk's index by that of its pair of rows.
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
