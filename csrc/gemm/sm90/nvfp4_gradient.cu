// Hopper's input gradient through NVFP4 weights. The consumers dequantize each weight in registers, to the
// same BF16 value that quantize/dequantize.cu would write.
//
// The weights are read as they are stored for the forward, with no transposed copy. So each stored row is one
// index of this GEMM's K, and a warp's 16 columns are one NVFP4 block of that row.
#include "gemm/sm90/decoding.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

// Holds one lane's weights of a stage. Shared memory has a long latency while the tensor cores read it, so
// `fetch` starts all of a stage's reads at once.
class Weights {
 public:
  using Stage = PackedStage<nvfp4::Codec>;

  __device__ Weights(const PkGemm& gemm, const Tile& tile, int consumer, int warp)
      : gemm_(gemm), group_(uniform(tile.group)), consumer_(consumer), warp_(warp) {
    fetch_global_scales(0);
  }

  __device__ __forceinline__ void fetch(const Stage& stage, int done) {
    // Each lane computes the combined scale (block scale times global scale) of row `lane` in each half of
    // the stage. Shuffles then pass each scale to the lanes that hold that row.
    const uint2 scales = *reinterpret_cast<const uint2*>(
        stage.scales[consumer_] + int(scale_layout::row_offset(lane_index(), scale_layout::kTileBlocks)) +
        int(scale_layout::row_offset(done & kStageK, scale_layout::kTileBlocks)));
    // The 32-byte swizzle swaps the two halves of a row of codes in every other run of four rows.
    const uint2* codes = reinterpret_cast<const uint2*>(stage.codes[consumer_ * kConsumerColumns + row(0)]) +
                         (warp_ ^ (lane_index() & 2));
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) codes_[i] = codes[(row(i) - row(0)) * kRowBlocks];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      // Scales past the end of K are padding, which may hold anything.
      const uint32_t mask = done + half * kHalfK + lane_index() < gemm_.k ? 0xFF : 0;
      const float scale = nvfp4::combined_scale((half == 0 ? scales.x : scales.y) >> 8 * warp_ & mask,
                                                mask ? global_scales_[half] : 0.f);
#pragma unroll
      for (int i = 0; i < kOwnRows / 2; ++i)
        combined_scales_[half * kOwnRows / 2 + i] = __shfl_sync(kWholeWarp, scale, row(i));
    }
    fetch_global_scales(done + kStageK);
  }

  __device__ __forceinline__ void decode(Fragment (&fragments)[2], int half) const {
    // A word holds the codes of eight columns, and this lane's column is nibble lane / 4.
    const uint32_t pick = 0x400 + 0x101 * (lane_index() / 8), shift = lane_index() & 4;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int index = half * kOwnRows / 2 + 2 * i;
      const auto dequantize = [&](uint32_t first, uint32_t second) {
        const uint32_t nibbles = __byte_perm(first, second, pick) & 0x000F000Fu << shift;
        return nvfp4::dequantize_pair(e2m1::decode_pair(nibbles, shift),
                                      {combined_scales_[index], combined_scales_[index + 1]});
      };
      fragments[i / 2].pairs[i % 2 * 2] = dequantize(codes_[index].x, codes_[index + 1].x);
      fragments[i / 2].pairs[i % 2 * 2 + 1] = dequantize(codes_[index].y, codes_[index + 1].y);
    }
  }

 private:
  static constexpr int kOwnRows = kStageK / 4, kRowBlocks = kConsumerColumns / nvfp4::kBlock;

  // The row of the stage that is this lane's `index`th, as wgmma's fragment layout assigns K to lanes.
  static __device__ int row(int index) { return index / 2 * 8 + 2 * (lane_index() % 4) + index % 2; }

  __device__ __forceinline__ void fetch_global_scales(int first) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int stored_row = min(first + half * kHalfK + lane_index(), gemm_.k - 1);
      global_scales_[half] = nvfp4::weight_global_scale(gemm_.b, group_, stored_row, gemm_.k);
    }
  }

  const PkGemm& gemm_;
  int group_, consumer_, warp_;
  uint2 codes_[kOwnRows];
  float combined_scales_[kOwnRows], global_scales_[2];
};

struct Nvfp4Gradient : PackedLoading<PK_INPUT_GRADIENT, nvfp4::Codec> {
  using Scaling = Unscaled;
  static constexpr int kStages = 5;

  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int warp) {
    Weights weights(feed.gemm, tile, consumer, warp);
    decode_and_multiply(
        acc, feed, uniform(tile.k), [&](const Stage& stage, int done) { weights.fetch(stage, done); },
        [&](auto& fragments, const Stage&, int half) { weights.decode(fragments, half); });
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_nvfp4_gradient(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  return launch_gemm<Nvfp4Gradient, Store, Differentiate>(*gemm, *maps, grid, stream);
}
