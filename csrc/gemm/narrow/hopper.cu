// The narrow GEMM on Hopper's BF16 tensor cores.
#include "gemm/narrow/hopper.cuh"

int pk_narrow_gemm_sm90(const PkGemm* gemm, const PkOperandMaps* weights, PkNarrowPlan plan, void* stream) {
  using namespace prime_kernels::gemm::narrow;
  const auto run = gemm->format == PK_BF16 ? launch_gemm<Decoding<Bf16Decoder, Hopper>, Tiny, Small, Medium>
                   : gemm->format == PK_NVFP4
                       ? launch_gemm<Decoding<Nvfp4Decoder, Hopper>, Tiny, Small, Medium, Large>
                       : launch_gemm<Decoding<Mxfp8Decoder, Hopper>, Tiny, Small, Medium>;
  return run(*gemm, *weights, plan, stream);
}
