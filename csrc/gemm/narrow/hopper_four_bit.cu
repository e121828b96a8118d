// The narrow GEMM for four-bit weights on Hopper's FP8 tensor cores. It has the arithmetic of
// sm90/four_bit.cuh: each span of 128 values is summed separately, scaled, and added to FP32 accumulators.
#include "gemm/expanding.cuh"
#include "gemm/narrow/hopper.cuh"

namespace prime_kernels::gemm::narrow {
namespace {

template <PkFormat kFormat>
struct FourBit {
  using Weights = Expander<kFormat>;
  static constexpr int kWeightBits = 4, kABits = 8, kBlock = Weights::kBlock;
  static constexpr bool kHasAScales = true, kPrepares = false;
  using Scaling = typename Weights::Scaling;
  using Gpu = Hopper;

  struct Lookup {
    using Table = typename Weights::Table;

    static __device__ Table& table() {
      extern __shared__ __align__(1024) uint4 shared[];
      return *reinterpret_cast<Table*>(shared);
    }

    template <int kThreads>
    static __device__ __forceinline__ void fill() {
      Weights::template fill<kThreads>(table(), threadIdx.x);
    }
  };

  // One span of one piece's weights, in E4M3.
  struct Expanded {
    Fragment steps[kSteps];
    typename Weights::Factors factors;

    template <class Stage>
    __device__ __forceinline__ void fill(const Stage& stage, Piece<Stage> piece, int span, int k) {
      Fragment words[kSteps / 2];
#pragma unroll
      for (int i = 0; i < kSteps / 2; ++i) piece.load(words[i], stage, span * kSteps / 2 + i);
      const Weights weights(Lookup::table(),
                            piece.scales(stage, 0) + span * Weights::kScaleTiles * scale_layout::kTileBytes,
                            k - span * mxfp8::kSpan);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) weights.expand(steps[step], words[step / 2], step);
      factors = weights.factors();
      wgmma::pin(steps);
    }
  };

  // Adds one stage to the accumulators, one span of one piece at a time. A span past the end of K holds
  // zeros.
  template <int kPieces, int kAccs, class Stage>
  static __device__ __forceinline__ void multiply(float (&acc)[kPieces][kAccs], Stage& stage,
                                                  const Piece<Stage> (&pieces)[kPieces], int k) {
    constexpr int kCount = Stage::kSpans * kPieces;
    // If the registers allow it, the next weights are expanded while the tensor cores multiply.
    constexpr bool kExpandsAhead = kAccs * (kPieces + 1) <= 36;
    // For lack of registers, many rows are multiplied in two parts.
    constexpr int kFirstAccs = kAccs > 24 ? kAccs / 2 : kAccs;
    constexpr bool kReadsAhead = kAccs * kPieces + kFirstAccs * 3 / 2 + 16 * kExpandsAhead <= 48;
    Expanded expanded[2];
    const auto expand = [&](int i) {
      if (i < kCount) expanded[i % 2].fill(stage, pieces[i % kPieces], i / kPieces, k);
    };
    expand(0);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float* own = acc[i % kPieces];
      add_product<0, kFirstAccs, kReadsAhead>(own, expanded[i % 2], stage, i / kPieces, [&] {
        if (kExpandsAhead) expand(i + 1);
      });
      if constexpr (kFirstAccs < kAccs)
        add_product<kFirstAccs, kAccs - kFirstAccs, kReadsAhead>(own, expanded[i % 2], stage, i / kPieces,
                                                                 [] {});
      if (!kExpandsAhead) expand(i + 1);
    }
  }

  // Adds one span's product to kCount accumulators from acc[kFirst] on. `meanwhile` runs during the wgmmas.
  template <int kFirst, int kCount, bool kReadsAhead, class Stage, class Meanwhile>
  static __device__ __forceinline__ void add_product(float* acc, const Expanded& weights, Stage& stage,
                                                     int span, Meanwhile meanwhile) {
    constexpr int kFirstRow = 2 * kFirst;
    float sums[kCount];
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma::issue_fp8(sums, weights.steps[step], {stage.a[span] + kFirstRow * kSmemRowChunks, step},
                       step > 0);
    wgmma::commit_batch();
    meanwhile();
    if (!kReadsAhead) wgmma::wait<0>();
    const float2* row_factors =
        reinterpret_cast<const float2*>(stage.a_scales(span) + kFirstRow) + lane_index() % 4;
    float2 rows[kCount / 4];
#pragma unroll
    for (int i = 0; i < kCount / 4; ++i) rows[i] = row_factors[i * kRowMultiple / 2];
    if (kReadsAhead) wgmma::wait<0>();
    wgmma::pin(sums);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float row = i % 2 ? rows[i / 4].y : rows[i / 4].x;
      acc[kFirst + i] = __fmaf_rn(sums[i], weights.factors.of(row, i / 2 % 2), acc[kFirst + i]);
    }
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::narrow

int pk_narrow_gemm_sm90_four_bit(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan,
                                 void* stream) {
  using namespace prime_kernels::gemm::narrow;
  if (gemm->format == PK_MXFP4)
    return launch_gemm<FourBit<PK_MXFP4>, LongTiny, Small, Medium>(*gemm, *maps, plan, stream);
  return launch_gemm<FourBit<PK_ROUNDED_NVFP4>, LongTiny, Small, Medium>(*gemm, *maps, plan, stream);
}
