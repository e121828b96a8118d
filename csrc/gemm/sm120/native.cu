// sm_120's GEMM for NVFP4, MXFP8 and MXFP4, with the real block-scaled mma.sync. It has run in an
// interpreter, not on the chip.
#include "gemm/sm120/block_scaled.cuh"

namespace prime_kernels::gemm::sm120 {
namespace {

struct Native {
  template <PkFormat kFormat>
  static __device__ __forceinline__ void multiply(float* acc, const uint32_t* a, const uint32_t* b,
                                                  uint32_t a_scales, uint32_t b_scales) {
#define PK_MMA(qualifiers)                                                                         \
  asm("mma.sync.aligned." qualifiers                                                               \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(a_scales), "r"(b_scales))
    if constexpr (kFormat == PK_NVFP4) {
      PK_MMA("m16n8k64.row.col.kind::mxf4nvf4.block_scale.scale_vec::4X.f32.e2m1.e2m1.f32.ue4m3");
    } else if constexpr (kFormat == PK_MXFP4) {
      PK_MMA("m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e2m1.e4m3.f32.ue8m0");
    } else {
      PK_MMA("m16n8k32.row.col.kind::mxf8f6f4.block_scale.scale_vec::1X.f32.e4m3.e4m3.f32.ue8m0");
    }
#undef PK_MMA
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm120

int pk_gemm_sm120(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm120;
  return launch_block_scaled<Native>(*gemm, *maps, grid, stream);
}
