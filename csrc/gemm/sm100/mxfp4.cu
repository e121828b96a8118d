// The GEMM of MXFP4 weights by MXFP8 activations for sm_100 and sm_110, on the block-scaled FP8 tensor cores.
// It has not run on the chip.
//
// TMA spreads the weights' codes out in shared memory. For that, K must be a multiple of 128 and the codes
// must start at a multiple of 32 bytes. src/cuda/gemm/cutlass.rs sees to both.
#include "gemm/sm100/grouped.cuh"

int pk_gemm_sm100_mxfp4(const PkGemm* gemm, PkSm100Plan plan, void* stream) {
  return prime_kernels::gemm::sm100::launch_product<PK_MXFP4, PK_FORWARD>(*gemm, plan, stream);
}
