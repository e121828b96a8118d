// NVFP4 weights by BF16 activations.
#include "gemm/sm90/decoding.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

struct Nvfp4Decoder {
  using Codec = nvfp4::Codec;
  using Scaling = Nvfp4DecodedScales;
  static constexpr int kStages = 5;

  // A lane needs one byte from each word. The swizzle swaps the halves of every other run of four rows.
  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], const uint4 (&codes)[2], int half,
                                                uint32_t scales) {
    const uint32_t pick = 0x40 + 0x11 * (lane_index() % 4);
    const uint4 words = codes[half ^ (lane_index() / 16)];
    e2m1::decode(
        __byte_perm(__byte_perm(words.x, words.y, pick), __byte_perm(words.z, words.w, pick), 0x5410), pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = bf16x2::multiply(pairs[i], bf16x2::broadcast(scales, i / 2));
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
