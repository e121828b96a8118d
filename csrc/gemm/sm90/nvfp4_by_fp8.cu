// Hopper's wide GEMM for FP8 activations and NVFP4 weights, which it rounds to E4M3.
#include "gemm/sm90/four_bit.cuh"

int pk_gemm_sm90_nvfp4_by_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  return prime_kernels::gemm::sm90::launch_four_bit<PK_ROUNDED_NVFP4>(*gemm, *maps, grid, stream);
}
