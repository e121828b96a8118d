// CUTLASS's reference GEMMs for sm_100, which have run only in the interpreter here. NVFP4 uses pairs of
// thread blocks, in the cluster of CUTLASS's example 72a. The others use single thread blocks.
#include "gemm.cuh"

using namespace cute;

extern "C" int cutlass_sm100_nvfp4(const Problem* problem) {
  return multiply<cutlass::arch::Sm100, Nvfp4, Nvfp4, Shape<_256, _256, _256>, Shape<_2, _4, _1>>(*problem);
}

extern "C" int cutlass_sm100_mxfp8(const Problem* problem) {
  return multiply<cutlass::arch::Sm100, Mxfp8, Mxfp8, Shape<_128, _128, _128>, Shape<_1, _1, _1>>(*problem);
}

extern "C" int cutlass_sm100_mxfp4_by_mxfp8(const Problem* problem) {
  return multiply<cutlass::arch::Sm100, Mxfp4, Mxfp8, Shape<_128, _128, _128>, Shape<_1, _1, _1>>(*problem);
}
