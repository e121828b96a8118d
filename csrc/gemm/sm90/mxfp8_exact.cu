// MXFP8 on the BF16 tensor cores. The left operand is BF16 already.
#include "common/mxfp8.cuh"
#include "gemm/sm90/decoding.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

struct Mxfp8Decoder {
  using Codec = mxfp8::Codec;
  using Epilogue = Unscaled;
  static constexpr int kStages = 4;

  // The swizzle flips a chunk's index by that of its pair of rows.
  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], const uint4 (&codes)[4], int half,
                                                uint32_t scale) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4& chunk = codes[(2 * half + i / 2) ^ (lane_index() / 8)];
      pairs[i] =
          Codec::decode_pair(reinterpret_cast<const uint16_t*>(&chunk)[i % 2 * 4 + lane_index() % 4], scale);
    }
  }
};

template <PkProduct kProduct>
using Exact = Decoding<kProduct, Mxfp8Decoder>;

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_mxfp8_exact(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  if (gemm->product == PK_FORWARD)
    return launch_gemm<Exact<PK_FORWARD>, Store, Activate>(*gemm, *maps, grid, stream);
  return launch_gemm<Exact<PK_TRANSPOSED_WEIGHT_GRADIENT>, Store>(*gemm, *maps, grid, stream);
}
