// Hopper's wide GEMM for BF16 activations and MXFP4 weights.
#include "gemm/sm90/nvfp4.cuh"

int pk_gemm_sm90_mxfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm;
  return sm90::launch_nvfp4<sm90::StandardDecoder<Mxfp4Scales>>(*gemm, *maps, grid, stream);
}
