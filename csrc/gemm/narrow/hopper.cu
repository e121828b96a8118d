// Launches the narrow GEMM on Hopper's BF16 tensor cores, and lists the Shapes that each format is compiled
// for.
#include "gemm/narrow/hopper.cuh"

int pk_narrow_gemm_sm90(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream) {
  using namespace prime_kernels::gemm::narrow;
  return with_decoder(gemm->format, [&]<class Decoder>() {
    using Format = Decoding<Decoder, Hopper>;
    if constexpr (Decoder::kWeightBits == 4) {
      return launch_tabled<prime_kernels::gemm::Nvfp4Scales>(*gemm, *maps, plan, stream);
    } else if constexpr (Decoder::kWeightBits < 16) {
      return launch_gemm<Format, Deep, Tiny, Small, Medium>(*gemm, *maps, plan, stream);
    } else {
      return launch_gemm<Format, Tiny, Small, Medium, Tall>(*gemm, *maps, plan, stream);
    }
  });
}
