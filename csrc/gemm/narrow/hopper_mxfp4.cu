// The narrow GEMM on Hopper's BF16 tensor cores, for MXFP4 weights.
#include "gemm/narrow/hopper.cuh"

int pk_narrow_gemm_sm90_mxfp4(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream) {
  using namespace prime_kernels::gemm;
  return narrow::launch_tabled<Mxfp4Scales>(*gemm, *maps, plan, stream);
}
