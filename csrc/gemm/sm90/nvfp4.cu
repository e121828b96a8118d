// NVFP4 weights by BF16 activations.
#include "gemm/nvfp4_decoding.cuh"
#include "gemm/sm90/decoding.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

struct Nvfp4Decoder {
  using Codec = Nvfp4Scales;
  using Scaling = Nvfp4DecodedScales;
  static constexpr int kStages = 5;

  // The swizzle swaps the halves of every other run of four rows.
  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], const uint4 (&codes)[2], int half,
                                                uint32_t scales) {
    PermutingDecoder::decode(pairs, codes[half ^ (lane_index() / 16)], scales);
  }
};

// Gives up a stage, for a result that the epilogue can read while the ring goes round. That does not pay for
// Activate.
struct Overlapped : Decoding<PK_FORWARD, Nvfp4Decoder> {
  static constexpr int kStages = 4, kResultBoxes = kRows / kBoxRows, kRegisters = 184;
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_nvfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  if (gemm->epilogue.kind == PK_POINTWISE)
    return launch_gemm<Overlapped, Pointwise>(*gemm, *maps, grid, stream);
  return launch_gemm<Decoding<PK_FORWARD, Nvfp4Decoder>, Store, Activate>(*gemm, *maps, grid, stream);
}
