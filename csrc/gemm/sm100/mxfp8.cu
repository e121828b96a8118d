// The MXFP8 GEMMs for sm_100 and sm_110, on the block-scaled FP8 tensor cores. They have not run on the chip.
#include "gemm/sm100/grouped.cuh"

int pk_gemm_sm100_mxfp8(const PkGemm* gemm, PkSm100Plan plan, void* stream) {
  return prime_kernels::gemm::sm100::launch_product<PK_MXFP8, PK_FORWARD, PK_TRANSPOSED_WEIGHT_GRADIENT>(
      *gemm, plan, stream);
}
