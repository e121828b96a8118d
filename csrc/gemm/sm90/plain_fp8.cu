// FP8 with no block scales, on the BF16 tensor cores, which accumulate in FP32. A is BF16 already.
#include "common/fp8.cuh"
#include "gemm/sm90/decoding.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

template <PkFormat kFormat>
constexpr auto kLaunch =
    launch_gemm<Decoding<PK_FORWARD, ByteDecoder<fp8::Codec<kFormat>, Fp8Scales>>, Store, StorePartials>;

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  return (gemm->format == PK_E4M3 ? kLaunch<PK_E4M3> : kLaunch<PK_E5M2>)(*gemm, *maps, grid, stream);
}
