// Hopper's wide GEMM for BF16 activations and NVFP4 weights in the standard layout.
#include "gemm/sm90/nvfp4.cuh"

int pk_gemm_sm90_nvfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm;
  return sm90::launch_nvfp4<sm90::StandardDecoder<Nvfp4Scales>>(*gemm, *maps, grid, stream);
}
