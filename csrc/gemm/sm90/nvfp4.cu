// NVFP4 weights, decoded in the multipliers' registers, by activations that are BF16 already.
#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

struct Nvfp4 {
  static constexpr PkProduct kProduct = PK_FORWARD;
  using Epilogue = Nvfp4GlobalScales;
  static constexpr int kStages = 5;
  static constexpr int kHalfDepth = kStageDepth / 2;
  static_assert(kColumns == scale_layout::kTileRows);

  struct alignas(1024) Stage {
    uint4 left[kRows / kBoxLines][kBoxChunks];
    // Under the 32-byte swizzle, which swaps the halves of every other run of four rows.
    uint4 codes[kColumns][2];
    uint8_t scales[scale_layout::kTileBytes];
  };
  static constexpr int kLoadedBytes = sizeof(Stage::left) + sizeof(Stage::codes) + sizeof(Stage::scales);

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& loaded) {
    const int depth = index * kStageDepth;
    load_left(stage.left, maps.left.data, loaded,
              [&](int row) { return tma::ragged(depth, tile.row + row, tile.rows - row); });
    tma::load(stage.codes, maps.right.data, {depth / 2, tile.column, tile.group}, loaded);
    tma::load(stage.scales, maps.right.block_scales,
              {index * (scale_layout::kTileBytes / 4), tile.column / kColumns, tile.group}, loaded);
  }

  // A quad needs the scales of two rows in two halves of the stage. Each lane decodes one of those four
  // pairs.
  static __device__ __forceinline__ uint32_t decode_scales(const Stage& stage, int row, int depth_left) {
    const int lower = lane_index() % 2, half = lane_index() / 2 % 2;
    const uint8_t* scales =
        stage.scales + int(scale_layout::row_offset(row + 8 * lower, scale_layout::kTileBlocks));
    const uint32_t bytes = reinterpret_cast<const uint16_t*>(scales)[half];
    // Past the depth they are padding, which may hold anything.
    return e4m3::decode_pair(half * kHalfDepth < depth_left ? bytes : 0);
  }

  // Two steps of rows `row` and `row + 8`. A lane needs one byte from each word of codes.
  static __device__ __forceinline__ void decode_half(wgmma::Fragment (&fragments)[2], const Stage& stage,
                                                     int row, int half, uint32_t quad_scales) {
    const uint32_t pick = 0x40 + 0x11 * (lane_index() % 4);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint4 words = stage.codes[row + 8 * lower][half ^ (lane_index() / 16)];
      const uint32_t scales = __shfl_sync(kWholeWarp, quad_scales, 2 * half + lower, 4);
      uint32_t pairs[4];
      e2m1::decode(
          __byte_perm(__byte_perm(words.x, words.y, pick), __byte_perm(words.z, words.w, pick), 0x5410),
          pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragments[i / 2].pairs[i % 2 * 2 + lower] =
            bf16x2::multiply(pairs[i], bf16x2::broadcast(scales, i / 2));
      }
    }
    wgmma::pin(fragments);
  }

  // Two batches a stage, so that one's fragments are decoded while the tensor cores read the other's. None is
  // in flight when the loop turns: ptxas would then reserve its fragments for the whole kernel, once for each
  // width, and run out of registers.
  template <int kSums, class Feed>
  static __device__ __forceinline__ void accumulate(float (&sums)[kSums], Feed feed, int depth_left,
                                                    int multiplier, int warp) {
    const int row = multiplier * kMultiplierColumns + 16 * warp + lane_index() / 4;
    wgmma::Fragment fragments[2][2];
    uint32_t scales;
    const auto decode = [&](int slot, int half) {
      if (half == 0) scales = decode_scales(feed[slot], row, depth_left);
      decode_half(fragments[half], feed[slot], row, half, scales);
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
    decode(slot, 0);
#pragma unroll 1
    do {
      const int current = slot;
      issue(current, 0);
      decode(current, 1);
      issue(current, 1);
      depth_left -= kStageDepth;
      if (depth_left > 0) {
        slot = feed.take();
        wgmma::wait<1>();
        decode(slot, 0);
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
  return launch_gemm<Nvfp4>(*gemm, *maps, grid, stream);
}
