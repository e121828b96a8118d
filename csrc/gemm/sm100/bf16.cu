// BF16, by the instructions and in the order of torch's own grouped GEMM. It has not run on the chip.
#include "gemm/sm100/grouped.cuh"

int pk_gemm_sm100_bf16(const PkGemm* gemm, PkSm100Plan plan, void* stream) {
  return prime_kernels::gemm::sm100::launch_product<PK_BF16, PK_FORWARD, PK_INPUT_GRADIENT,
                                                    PK_WEIGHT_GRADIENT>(*gemm, plan, stream);
}
