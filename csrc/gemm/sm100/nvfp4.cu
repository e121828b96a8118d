// The NVFP4 GEMM for sm_100 and sm_110, on the FP4 tensor cores. It has not run on the chip.
#include "gemm/sm100/grouped.cuh"

int pk_gemm_sm100_nvfp4(const PkGemm* gemm, PkSm100Plan plan, void* stream) {
  return prime_kernels::gemm::sm100::launch_product<PK_NVFP4, PK_FORWARD>(*gemm, plan, stream);
}
