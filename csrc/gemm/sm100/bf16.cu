// The BF16 GEMMs for sm_100 and sm_110, with the instructions and the order of torch's grouped GEMM. They
// have not run on the chip.
#include "gemm/sm100/grouped.cuh"

int pk_gemm_sm100_bf16(const PkGemm* gemm, PkSm100Plan plan, void* stream) {
  return prime_kernels::gemm::sm100::launch_product<PK_BF16, PK_FORWARD, PK_INPUT_GRADIENT,
                                                    PK_WEIGHT_GRADIENT>(*gemm, plan, stream);
}
