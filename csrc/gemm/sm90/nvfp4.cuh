// NVFP4 weights by BF16 activations, with the codes in either layout.
#pragma once

#include "gemm/sm90/decoding.cuh"

namespace prime_kernels::gemm::sm90 {

// The swizzle swaps the halves of every other run of four rows.
__device__ __forceinline__ const uint4& half_of_row(const uint4 (&codes)[2], int half) {
  return codes[half ^ (lane_index() / 16)];
}

// Gives up a stage, for a result that the epilogue can read while the ring goes round. That does not pay for
// Activate.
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
