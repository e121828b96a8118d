// Hopper's wide GEMM for two BF16 operands. wgmma reads both straight from the stages that TMA fills.
#include "gemm/box_fragment.cuh"
#include "gemm/sm90/bf16_loading.cuh"
#include "gemm/sm90/decoding.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

template <PkProduct kProduct>
struct Bf16 : Bf16Loading<kProduct, Bf16Tiling> {
  static constexpr int kStages = 4;

  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int) {
    const int k = uniform(tile.k);
    int previous = -1;
#pragma unroll 1
    for (int done = 0; done < k; done += kStageK) {
      const int slot = feed.take();
      wgmma::begin_batch();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma::issue(acc, wgmma::Descriptor<kBMajor<kProduct>>(feed[slot].b[consumer], step),
                     wgmma::Descriptor<kAMajor<kProduct>>(feed[slot].a[0], step));
      }
      wgmma::commit_batch();
      wgmma::wait<1>();
      if (previous >= 0) feed.free(previous);
      previous = slot;
    }
    wgmma::wait<0>();
    if (previous >= 0) feed.free(previous);
  }
};

// The input gradient with the activation's derivative as its epilogue. The ring has one stage fewer, which
// makes room for the whole result, so a fourth warpgroup can run the epilogue during the next mainloop.
//
// With four warpgroups a thread starts with too few registers for the widest wgmma, which is then cut in two
// (see wgmma::issue). Reading B from shared memory for both parts would cost a tenth of the speed, so B is
// loaded into registers once.
struct OverlappedGradient : Bf16<PK_INPUT_GRADIENT> {
  static constexpr int kStages = 3, kResultBoxes = kRows / kBoxRows, kRegisters = 176;

  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int warp) {
    decode_and_multiply(
        acc, feed, uniform(tile.k), [](const auto&, int) {},
        [&](auto& fragments, const auto& stage, int half) {
#pragma unroll
          for (int step = 0; step < 2; ++step) {
            BoxFragment fragment;
            fragment.load<kBMajor<kProduct>, true>(stage.b[consumer], warp, 2 * half + step);
            fragments[step] = fragment;
          }
        });
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  switch (gemm->product) {
    case PK_FORWARD:
      return launch_gemm<Bf16<PK_FORWARD>, Store, Activate, Pointwise>(*gemm, *maps, grid, stream);
    case PK_INPUT_GRADIENT:
      if (gemm->epilogue.kind == PK_DIFFERENTIATE)
        return launch_gemm<OverlappedGradient, Differentiate>(*gemm, *maps, grid, stream);
      return launch_gemm<Bf16<PK_INPUT_GRADIENT>, Store>(*gemm, *maps, grid, stream);
    case PK_WEIGHT_GRADIENT:
      return launch_gemm<Bf16<PK_WEIGHT_GRADIENT>, Store, StorePartials>(*gemm, *maps, grid, stream);
    default:
      return cudaErrorInvalidValue;
  }
}
