// NVFP4 operands, decoded on the chip: the weights in the multipliers' registers, the activations into shared
// memory by a warpgroup of their own. No BF16 copy of either reaches device memory.
#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

template <int kRowsV, bool kPermuted, int kStagesV, int kOutBoxesV, bool kTwoSyncsV, bool kDecodesV = true>
struct Nvfp4 {
  static constexpr PkProduct kProduct = PK_FORWARD;
  using Epilogue = Nvfp4GlobalScales;
  static constexpr int kRows = kRowsV;
  static constexpr int kColumns = 32768 / kRows;
  static constexpr int kSlabs = kColumns / (kMultipliers * kSlabColumns);
  static constexpr int kCluster = (!kDecodesV && kRows == 256) ? 2 : 1;
  static constexpr int kStages = kStagesV;
  static constexpr int kOutBoxes = kOutBoxesV;
  static constexpr bool kTwoSyncs = kTwoSyncsV;
  static constexpr bool kDecodes = kDecodesV;

  static constexpr int kHalfDepth = kStageDepth / 2;
  static constexpr int kScaleRows = scale_layout::kTileRows;

  struct alignas(1024) Stage {
    uint4 left[kRows * kLineChunks];
    uint4 right_codes[kColumns][2];
    uint4 left_codes[kDecodes ? kRows : 8][2];
    uint8_t right_scales[kColumns / kScaleRows * scale_layout::kTileBytes];
    // A tile's rows need not start on a tile of scales.
    uint8_t left_scales[(kDecodes ? kRows / kScaleRows + 1 : 0) * scale_layout::kTileBytes + !kDecodes];
  };
  static constexpr int kLoadedBytes = sizeof(Stage::right_codes) + sizeof(Stage::right_scales) +
      (kDecodes ? sizeof(Stage::left_codes) + sizeof(Stage::left_scales) : sizeof(Stage::left));

  static __device__ __forceinline__ void load(Stage& stage, StageContext at, const PkGemm&, const PkGemmMaps& maps,
                                              int rank, Barrier& loaded) {
    const Tile& tile = at.tile;
    const int byte = at.depth() / 2, scale_word = at.index * (scale_layout::kTileBytes / 4);
    if constexpr (kDecodes) {
      tma::load(stage.left_codes, maps.left.data, tma::ragged(byte, tile.row, tile.rows), loaded);
      tma::load(stage.left_scales, maps.left.block_scales, {scale_word, tile.scale_row / kScaleRows, 0}, loaded);
    } else {
      for (int i = 0; i < kRows / kBoxLines; i += kCluster)
        tma::multicast<kCluster>(stage.left + (i + rank) * kBoxChunks, maps.left.data, tma::ragged(at.depth(), tile.row + (i + rank) * 64, tile.rows - (i + rank) * 64), loaded);
    }
    tma::load(stage.right_codes, maps.right.data, {byte, tile.column, tile.group}, loaded);
    tma::load(stage.right_scales, maps.right.block_scales, {scale_word, tile.column / kScaleRows, tile.group}, loaded);
  }

  // The two scale bytes of half a line. Past the depth they are padding, which may hold anything.
  static __device__ __forceinline__ uint32_t scale_bytes(const uint8_t* scales, int row, int half, int depth_left) {
    const uint32_t bytes =
        reinterpret_cast<const uint16_t*>(scales + int(scale_layout::row_offset(row, scale_layout::kTileBlocks)))[half];
    return half * kHalfDepth < depth_left ? bytes : 0;
  }

  static __device__ __forceinline__ void decode(Stage& stage, StageContext at, int thread) {
    constexpr int kPassRows = kWarpgroupSize / 2;
    const int half = thread % 2;
#pragma unroll
    for (int base = 0; base < kRows; base += 2 * kPassRows) {
    uint4 codes[2];
    uint32_t scales[2];
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int row = base + pass * kPassRows + thread / 2;
      codes[pass] = stage.left_codes[row][half ^ (row / 4 % 2)];
      scales[pass] = scale_bytes(stage.left_scales, at.tile.scale_row % kScaleRows + row, half, at.tile.depth - at.depth());
    }
#pragma unroll
    for (int pass = 0; pass < 2; ++pass) {
      const int row = base + pass * kPassRows + thread / 2;
      if (row < at.tile.rows) decode_half_line<kPermuted>(stage.left, row, half, codes[pass], scales[pass]);
    }
    }
  }

  // Two steps of rows `row` and `row + 8`. `scales` is the pair that this lane decoded for its quad.
  static __device__ __forceinline__ void decode_fragments(wgmma::Fragment* fragments, const Stage& stage, int row,
                                                          int half, uint32_t quad_scales) {
    const int t = lane_index() % 4;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint4& chunk = stage.right_codes[row + 8 * lower][half ^ (lane_index() / 16)];
      const uint32_t scales = __shfl_sync(kWholeWarp, quad_scales, 2 * half + lower, 4);
      uint32_t pairs[4];
      if constexpr (kPermuted) {
        const uint32_t* words = reinterpret_cast<const uint32_t*>(&chunk) + t / 2;
        e2m1::decode_strided(__byte_perm(words[0], words[2], 0x6240 + 0x1111 * (t % 2)), pairs);
      } else {
        const uint4 c = chunk;
        const uint32_t pick = 0x40 + 0x11 * t;
        e2m1::decode(__byte_perm(__byte_perm(c.x, c.y, pick), __byte_perm(c.z, c.w, pick), 0x5410), pairs);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragments[i / 2].pairs[i % 2 * 2 + lower] = bf16x2::multiply(pairs[i], bf16x2::broadcast(scales, i / 2));
      }
    }
  }

  // Two batches a stage, so that one's fragments are decoded while the tensor cores read the other's. None is
  // in flight when the loop turns: ptxas would then reserve its fragments for the whole kernel, once for each
  // width, and run out of registers.
  template <int kSums, class Feed>
  static __device__ __forceinline__ void accumulate(float (&sums)[kSlabs][kSums], Feed feed, int depth_left,
                                                    int first_slab, int warp) {
    constexpr int kBatchSteps = kSlabs * kSteps / 2;
    const int lane = lane_index();
    const int first_row = first_slab * kSlabColumns + 16 * warp + lane / 4;
    wgmma::Fragment fragments[2][kBatchSteps];
    uint32_t scales[kSlabs];
    const auto decode_batch = [&](const Stage& stage, int batch) {
      const int slab = batch % kSlabs, first_step = batch / kSlabs * kBatchSteps;
      if (batch == 0) {
#pragma unroll
        for (int s = 0; s < kSlabs; ++s) {
          scales[s] = e4m3::decode_pair(scale_bytes(stage.right_scales + s * 8, first_row + 8 * (lane % 2), lane / 2 % 2, depth_left));
        }
      }
#pragma unroll
      for (int step = 0; step < kBatchSteps; step += 2) {
        decode_fragments(fragments[batch] + step, stage, first_row + slab * kSlabColumns, (first_step + step) / 2, scales[slab]);
      }
      wgmma::pin(fragments[batch]);
    };
    const auto issue_batch = [&](const Stage& stage, int batch) {
      wgmma::begin_batch();
#pragma unroll
      for (int step = 0; step < kBatchSteps; ++step) {
        wgmma::issue(sums[batch % kSlabs], fragments[batch][step],
                     wgmma::Descriptor<Major::kDepth>(stage.left, batch / kSlabs * kBatchSteps + step));
      }
      wgmma::commit_batch();
    };

    int slot = feed.take();
    decode_batch(feed[slot], 0);
#pragma unroll 1
    do {
      const int current = slot;
      issue_batch(feed[current], 0);
      decode_batch(feed[current], 1);
      issue_batch(feed[current], 1);
      depth_left -= kStageDepth;
      if (depth_left > 0) {
        slot = feed.take();
        wgmma::wait<1>();
        decode_batch(feed[slot], 0);
      }
      wgmma::wait<0>();
      feed.free(current);
    } while (depth_left > 0);
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_nvfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  switch (gemm->variant) {
    case 0: return launch_gemm<Nvfp4<128, true, 6, 2, true>>(*gemm, *maps, grid, stream);
#ifndef PK_ONE
    case 1: return launch_gemm<Nvfp4<128, false, 6, 2, true>>(*gemm, *maps, grid, stream);
    case 2: return launch_gemm<Nvfp4<128, true, 5, 4, false>>(*gemm, *maps, grid, stream);
    case 4: return launch_gemm<Nvfp4<128, false, 7, 2, true, false>>(*gemm, *maps, grid, stream);
    case 5: return launch_gemm<Nvfp4<256, false, 5, 2, true, false>>(*gemm, *maps, grid, stream);
#endif
  }
  return cudaErrorInvalidValue;
}
