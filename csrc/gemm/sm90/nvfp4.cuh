// The parts of Hopper's wide GEMM for BF16 activations and four-bit weights that NVFP4 (nvfp4.cu), shuffled
// NVFP4 (shuffled.cu) and MXFP4 (mxfp4.cu) share.
#pragma once

#include "gemm/nvfp4_decoding.cuh"
#include "gemm/sm90/decoding.cuh"

namespace prime_kernels::gemm::sm90 {

// Returns one half of a row of codes. The 32-byte swizzle swaps the two halves in every other run of four
// rows.
__device__ __forceinline__ const uint4& half_of_row(const uint4 (&codes)[2], int half) {
  return codes[half ^ (lane_index() / 16)];
}

// The Decoder for the standard layout.
template <class CodecType>
struct StandardDecoder {
  using Codec = CodecType;
  using Scaling = typename Codec::Scaling;
  static constexpr int kStages = 5;

  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], const uint4 (&codes)[2], int half,
                                                uint32_t scales) {
    PermutingDecoder::decode(pairs, half_of_row(codes, half), scales);
#pragma unroll
    for (uint32_t& pair : pairs) pair = Codec::finish(pair);
  }
};

// A Format with one stage fewer, which makes room for the whole result, so that a fourth warpgroup can run
// the epilogue during the next mainloop. Only Pointwise uses it: for Activate the lost stage costs more than
// the overlap gains.
template <class Decoder>
struct Overlapped : Decoding<PK_FORWARD, Decoder> {
  static constexpr int kStages = 4, kResultBoxes = kRows / kBoxRows, kRegisters = 184;
};

template <class Decoder>
cudaError_t launch_nvfp4(const PkGemm& gemm, const PkGemmMaps& maps, int grid, void* stream) {
  if (gemm.epilogue.kind == PK_POINTWISE)
    return launch_gemm<Overlapped<Decoder>, Pointwise>(gemm, maps, grid, stream);
  return launch_gemm<Decoding<PK_FORWARD, Decoder>, Store, Activate>(gemm, maps, grid, stream);
}

}  // namespace prime_kernels::gemm::sm90
