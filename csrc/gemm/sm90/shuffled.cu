// Hopper's wide GEMM for BF16 activations and NVFP4 weights in the shuffled layout of common/shuffled.cuh.
#include "common/shuffled.cuh"
#include "gemm/sm90/nvfp4.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

struct ShuffledDecoder {
  using Codec = nvfp4::Codec;
  using Scaling = Nvfp4DecodedScales;
  static constexpr int kStages = 5;

  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], const uint4 (&codes)[2], int half,
                                                uint32_t scales) {
    shuffled::decode_scaled((&half_of_row(codes, half).x)[lane_index() % 4], scales, pairs);
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_shuffled(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  return launch_nvfp4<ShuffledDecoder>(*gemm, *maps, grid, stream);
}
