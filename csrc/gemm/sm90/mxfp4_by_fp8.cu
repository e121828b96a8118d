// Hopper's wide GEMM for FP8 activations and MXFP4 weights.
#include "gemm/sm90/four_bit.cuh"

int pk_gemm_sm90_mxfp4_by_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  return prime_kernels::gemm::sm90::launch_four_bit<PK_MXFP4>(*gemm, *maps, grid, stream);
}
