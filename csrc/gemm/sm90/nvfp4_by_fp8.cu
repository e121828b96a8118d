// Hopper's wide GEMM for FP8 activations and NVFP4 weights, which it rounds to E4M3.
#include <cstdlib>
#include "gemm/sm90/four_bit.cuh"

int pk_gemm_sm90_nvfp4_by_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  const char* variant = getenv("PK_VARIANT");
  if (variant && *variant == '2')
    return launch_gemm<FourBit<PK_ROUNDED_NVFP4, 2>, Store>(*gemm, *maps, grid, stream);
  if (variant && *variant == '0')
    return launch_gemm<FourBit<PK_ROUNDED_NVFP4, 0>, Store>(*gemm, *maps, grid, stream);
  if (variant && *variant == '3')
    return launch_gemm<FourBit<PK_ROUNDED_NVFP4, 3>, Store>(*gemm, *maps, grid, stream);
  return launch_four_bit<PK_ROUNDED_NVFP4>(*gemm, *maps, grid, stream);
}
