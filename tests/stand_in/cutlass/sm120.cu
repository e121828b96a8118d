// CUTLASS's reference GEMMs for sm_120, which have run only in the interpreter here. All of them use the
// tile of CUTLASS's example 79a.
#include "gemm.cuh"

// CUTLASS's builder for sm_120 passes an unsigned block size to `cute::Int`. GCC 12 leaves it unsigned and
// nvcc does not, so the host would launch a kernel of another type than the one that was compiled.
namespace cutlass::gemm::collective::detail::blockscaled {

template <class Element>
struct WithSignedSize : blockscaled_type<void, Element> {
  static constexpr int SfVectorSize = blockscaled_type<void, Element>::SfVectorSize;
};
template <>
struct blockscaled_type<KernelScheduleAuto, Nvfp4> : WithSignedSize<Nvfp4> {};
template <>
struct blockscaled_type<KernelScheduleAuto, Mxfp4> : WithSignedSize<Mxfp4> {};
template <>
struct blockscaled_type<KernelScheduleAuto, Mxfp8> : WithSignedSize<Mxfp8> {};

}  // namespace cutlass::gemm::collective::detail::blockscaled

using namespace cute;

extern "C" int cutlass_sm120_nvfp4(const Problem* problem) {
  return multiply<cutlass::arch::Sm120, Nvfp4, Nvfp4, Shape<_128, _128, _128>, Shape<_1, _1, _1>>(*problem);
}

extern "C" int cutlass_sm120_mxfp8(const Problem* problem) {
  return multiply<cutlass::arch::Sm120, Mxfp8, Mxfp8, Shape<_128, _128, _128>, Shape<_1, _1, _1>>(*problem);
}

extern "C" int cutlass_sm120_mxfp4_by_mxfp8(const Problem* problem) {
  return multiply<cutlass::arch::Sm120, Mxfp4, Mxfp8, Shape<_128, _128, _128>, Shape<_1, _1, _1>>(*problem);
}
