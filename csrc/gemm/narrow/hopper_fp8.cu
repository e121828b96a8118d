// The narrow GEMM on Hopper's FP8 tensor cores, with the arithmetic of sm90/mxfp8.cu: a stage is one span.
#include "gemm/narrow/hopper.cuh"
#include "gemm/sm90/span.cuh"

namespace prime_kernels::gemm::narrow {
namespace {

struct Fp8 {
  static constexpr int kWeightBits = 8, kABits = 8, kBlock = mxfp8::kBlock;
  static constexpr bool kHasAScales = true, kHasTable = false;
  using Scaling = Unscaled;
  using Gpu = Hopper;

  // Turns each row's four scales into one factor.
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
    for (int i = 0; i < kPieces; ++i) add_span(acc[i], stage, pieces[i], sm90::live_scales(k));
  }

  template <int kAccs, class Stage>
  static __device__ __forceinline__ void add_span(float (&acc)[kAccs], Stage& stage, Piece<Stage> piece,
                                                  uint32_t live) {
    Fragment codes[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) piece.load(codes[step], stage, step);
    uint32_t scales[2];
#pragma unroll
    for (int lower = 0; lower < 2; ++lower)
      scales[lower] = *reinterpret_cast<const uint32_t*>(piece.scales(stage, lower)) & live;
    if (__any_sync(kWholeWarp, (sm90::differences(scales[0]) | sm90::differences(scales[1])) & live))
      rebase(codes, scales);

    float span[kAccs];
    wgmma::pin(codes);
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma::issue_fp8(span, codes[step], {stage.a[0], step}, step > 0);
    wgmma::commit_batch();
    const float column_factors[] = {e8m0::decode(scales[0]), e8m0::decode(scales[1])};
    wgmma::wait<0>();
    wgmma::pin(span);
#pragma unroll
    for (int i = 0; i < kAccs; ++i) {
      const float2 pair =
          reinterpret_cast<const float2*>(stage.a_scales() + i / 4 * kRowMultiple)[lane_index() % 4];
      acc[i] = __fmaf_rn(span[i], (i % 2 == 0 ? pair.x : pair.y) * column_factors[i / 2 % 2], acc[i]);
    }
  }

  // Rebases the weights in registers. One K step of FP8 is one block of 32.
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
  return launch_gemm<Fp8, Tiny, Small, Medium>(*gemm, *maps, plan, stream);
}
