// MXFP8 on the BF16 tensor cores. A is BF16 already.
#include "common/mxfp8.cuh"
#include "gemm/sm90/decoding.cuh"

int pk_gemm_sm90_mxfp8_exact(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::gemm::sm90;
  using Decoder = ByteDecoder<mxfp8::Codec, gemm::Unscaled>;
  switch (gemm->product) {
    case PK_FORWARD:
      return launch_gemm<Decoding<PK_FORWARD, Decoder>, Store, Activate, Pointwise>(*gemm, *maps, grid,
                                                                                    stream);
    case PK_TRANSPOSED_WEIGHT_GRADIENT:
      return launch_gemm<Decoding<PK_TRANSPOSED_WEIGHT_GRADIENT, Decoder>, Store>(*gemm, *maps, grid, stream);
    default:
      return cudaErrorInvalidValue;
  }
}
