// sm_120's GEMM for two BF16 operands, on mma.sync. It has not run on the chip, but it uses no instruction
// that Hopper lacks, so the tests run the same code on Hopper.
#include "gemm/sm120/warp_tile.cuh"
#include "gemm/sm90/bf16_loading.cuh"

namespace prime_kernels::gemm::sm120 {
namespace {

struct Bf16Tiling : WarpTiling {
  static constexpr int kK = kStageK, kStages = 3;
};

template <PkProduct kProduct>
struct Bf16 : sm90::Bf16Loading<kProduct, Bf16Tiling> {
  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[2][kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int first_piece, int first_row) {
    for_each_stage<kStageK>(feed, tile.k, [&](const auto& stage, int) {
      StepFragments<kProduct, kAccs / 8> fragments[2];
      fragments[0].load(stage, 0, consumer, first_piece, first_row);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        if (step + 1 < kSteps)
          fragments[(step + 1) % 2].load(stage, step + 1, consumer, first_piece, first_row);
        const auto& current = fragments[step % 2];
#pragma unroll
        for (int i = 0; i < kAccs / 4; ++i) {
#pragma unroll
          for (int piece = 0; piece < 2; ++piece)
            multiply_step(acc[piece] + 4 * i, current.pieces[piece].pairs,
                          current.units[i / 2].pairs + i % 2 * 2);
        }
      }
    });
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm120

int pk_gemm_sm120_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  using prime_kernels::gemm::sm120::Bf16;
  switch (gemm->product) {
    case PK_FORWARD:
      return launch_gemm<Bf16<PK_FORWARD>, Store, Activate, Pointwise>(*gemm, *maps, grid, stream);
    case PK_INPUT_GRADIENT:
      return launch_gemm<Bf16<PK_INPUT_GRADIENT>, Store, Differentiate>(*gemm, *maps, grid, stream);
    case PK_WEIGHT_GRADIENT:
      return launch_gemm<Bf16<PK_WEIGHT_GRADIENT>, Store>(*gemm, *maps, grid, stream);
    default:
      return cudaErrorInvalidValue;
  }
}
