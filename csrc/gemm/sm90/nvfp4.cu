// Hopper's wide GEMM for BF16 activations and NVFP4 weights in the standard layout.
#include "gemm/nvfp4_decoding.cuh"
#include "gemm/sm90/nvfp4.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

struct Nvfp4Decoder {
  using Codec = Nvfp4Scales;
  using Scaling = Nvfp4DecodedScales;
  static constexpr int kStages = 5;

  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], const uint4 (&codes)[2], int half,
                                                uint32_t scales) {
    PermutingDecoder::decode(pairs, half_of_row(codes, half), scales);
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_nvfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  return launch_nvfp4<Nvfp4Decoder>(*gemm, *maps, grid, stream);
}
