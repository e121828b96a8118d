// The narrow GEMM on Hopper, for NVFP4 weights in the shuffled layout.
#include "gemm/narrow/hopper.cuh"

int pk_narrow_gemm_sm90_shuffled(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan,
                                 void* stream) {
  using namespace prime_kernels::gemm::narrow;
  return launch_gemm<Decoding<ShuffledDecoder, Hopper>, Deep, LongTiny, Small, Tall>(*gemm, *maps, plan,
                                                                                     stream);
}
