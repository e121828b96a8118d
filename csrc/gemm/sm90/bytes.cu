// Hopper's wide GEMM for a B with one code in a byte (MXFP8 or plain FP8), on the BF16 tensor cores. Unlike
// the FP8 tensor cores, these accumulate in FP32. A must be BF16 already.
#include "common/byte_codecs.cuh"
#include "gemm/sm90/decoding.cuh"

int pk_gemm_sm90_bytes(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::gemm::sm90;
  if (gemm->format == PK_MXFP8 && gemm->product == PK_TRANSPOSED_WEIGHT_GRADIENT) {
    using Format = Decoding<PK_TRANSPOSED_WEIGHT_GRADIENT, ByteDecoder<mxfp8::Codec>>;
    return launch_gemm<Format, Store, StorePartials>(*gemm, *maps, grid, stream);
  }
  if (gemm->product != PK_FORWARD) return cudaErrorInvalidValue;
  return with_byte_codec(gemm->format, [&]<class Codec>() {
    using Format = Decoding<PK_FORWARD, ByteDecoder<Codec>>;
    if constexpr (Codec::kBlock > 0) {
      return launch_gemm<Format, Store, Activate, Pointwise>(*gemm, *maps, grid, stream);
    } else {
      return launch_gemm<Format, Store, StorePartials>(*gemm, *maps, grid, stream);
    }
  });
}
