// The narrow GEMM for plain FP8, which has no block scales, on Hopper's FP8 tensor cores. It has the
// arithmetic of sm90/plain_fp8.cu: each stage's 128 values of K are summed separately, and then added to FP32
// accumulators.
#include "gemm/fp8_pairs.cuh"
#include "gemm/narrow/hopper.cuh"

namespace prime_kernels::gemm::narrow {
namespace {

template <PkFormat kA, PkFormat kB>
struct PlainFp8 {
  static constexpr int kWeightBits = 8, kABits = 8, kBlock = 0;
  static constexpr bool kHasAScales = false, kPrepares = false;
  using Lookup = NoLookup;
  using Scaling = Fp8Scales;
  using Gpu = Hopper;

  template <int kAccs, class Stage>
  static __device__ __forceinline__ void multiply(float (&acc)[1][kAccs], const Stage& stage,
                                                  const Piece<Stage> (&pieces)[1], int) {
    Fragment codes[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) pieces[0].load(codes[step], stage, step);
    float span[kAccs];
    wgmma::pin(codes);
    wgmma::begin_batch();
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      wgmma::issue_fp8<kB, kA>(span, codes[step], {stage.a[0], step}, step > 0);
    wgmma::commit_batch();
    wgmma::wait<0>();
    wgmma::pin(span);
#pragma unroll
    for (int i = 0; i < kAccs; ++i) acc[0][i] = __fadd_rn(acc[0][i], span[i]);
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::narrow

int pk_narrow_gemm_sm90_plain_fp8(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan,
                                  void* stream) {
  using namespace prime_kernels::gemm;
  using namespace prime_kernels::gemm::narrow;
  return with_fp8_pair(*gemm, [&]<PkFormat kA, PkFormat kB>() {
    return launch_gemm<PlainFp8<kA, kB>, Tiny, Medium>(*gemm, *maps, plan, stream);
  });
}
