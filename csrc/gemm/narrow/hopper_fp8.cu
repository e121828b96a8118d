// The narrow GEMM for MXFP8 and block FP8 on Hopper's FP8 tensor cores. It has the arithmetic of
// sm90/mxfp8.cu: a stage is one span of 128 values, whose sum is scaled and then added to FP32 accumulators.
#include "gemm/narrow/hopper.cuh"
#include "gemm/narrow/span.cuh"
#include "gemm/sm90/span.cuh"

namespace prime_kernels::gemm::narrow {
namespace {

// Each operand may be MXFP8 or block FP8. kFormat is the weights' format, and kAFormat is A's.
template <PkFormat kFormat, PkFormat kAFormat>
struct Fp8 {
  static constexpr int kWeightBits = 8, kABits = 8, kBlock = mxfp8::kBlock;
  // Block FP8's scale is a factor already, so the producer need not wait for a stage's copies to land.
  static constexpr bool kHasAScales = true, kPrepares = kAFormat == PK_MXFP8;
  using Lookup = NoLookup;
  using Scaling = Unscaled;
  using Gpu = Hopper;

  // Turns the four scales of each row of A into one factor, and rebases the row's codes (see sm90/span.cuh)
  // if the four differ.
  template <class Stage>
  static __device__ __forceinline__ void prepare(Stage& stage, int rows, int k) {
#pragma unroll 1
    for (int first = 0; first < rows; first += kWarpSize) {
      const int row = first + lane_index();
      const uint32_t live = sm90::live_scales(k);
      uint32_t scales = row < rows ? stage.a_scales()[row] & live : 0;
      if (const uint32_t pending = __ballot_sync(kWholeWarp, sm90::differences(scales) & live)) {
        scales = sm90::rebase(stage.a[0] + first * kSmemRowChunks, scales, pending);
        sm90::fence_for_async_readers();
      }
      if (row < rows) stage.a_scales()[row] = __float_as_uint(e8m0::decode(scales));
    }
  }

  template <int kPieces, int kAccs, class Stage>
  static __device__ __forceinline__ void multiply(float (&acc)[kPieces][kAccs], Stage& stage,
                                                  const Piece<Stage> (&pieces)[kPieces], int k) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) multiply_span(acc[i], stage, pieces[i], sm90::live_scales(k));
  }

  template <int kAccs, class Stage>
  static __device__ __forceinline__ void multiply_span(float (&acc)[kAccs], Stage& stage, Piece<Stage> piece,
                                                       uint32_t live) {
    Fragment codes[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) piece.load(codes[step], stage, step);
    const uint2 words = column_scales(stage, piece);
    uint32_t scales[] = {words.x, words.y};
    if constexpr (kFormat == PK_MXFP8) {
      scales[0] &= live, scales[1] &= live;
      if (__any_sync(kWholeWarp, (sm90::differences(scales[0]) | sm90::differences(scales[1])) & live))
        rebase(codes, scales);
    }

    float span[kAccs];
    wgmma::pin(codes);
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma::issue_fp8(span, codes[step], {stage.a[0], step}, step > 0);
    wgmma::commit_batch();
    const auto factor = [](uint32_t scale) {
      return kFormat == PK_MXFP8 ? e8m0::decode(scale) : __uint_as_float(scale);
    };
    const float2 column_factors{factor(scales[0]), factor(scales[1])};
    wgmma::wait<0>();
    wgmma::pin(span);
    add_span(acc, span, stage, column_factors);
  }

  // Rebases the weights of the lane's two columns in registers. One K step of FP8 is one block of 32, so
  // scale byte `step` belongs to `codes[step]`.
  static __device__ __forceinline__ void rebase(Fragment (&codes)[kSteps], uint32_t (&scales)[2]) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint32_t top = sm90::largest_scale(scales[lower]);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
#pragma unroll
        for (int i = lower; i < 4; i += 2)
          codes[step].pairs[i] = e4m3::halve(codes[step].pairs[i], top - (scales[lower] >> 8 * step & 0xFF));
      }
      scales[lower] = top;
    }
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::narrow

int pk_narrow_gemm_sm90_mxfp8(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream) {
  using namespace prime_kernels::gemm::narrow;
  return prime_kernels::dispatch<PK_MXFP8, PK_FP8_BLOCK>(gemm->format, [&]<PkFormat kFormat>() {
    return prime_kernels::dispatch<PK_MXFP8, PK_FP8_BLOCK>(gemm->a_format, [&]<PkFormat kAFormat>() {
      return launch_gemm<Fp8<kFormat, kAFormat>, Tiny, Small, Medium>(*gemm, *maps, plan, stream);
    });
  });
}
