// The twin of native.cu: the same kernel, with its one new instruction emulated, so that Hopper can test it.
#include "gemm/emulation.cuh"
#include "gemm/sm120/kernel.cuh"

namespace prime_kernels::gemm::sm120 {
namespace {

using namespace fragments;

// One instruction's operands, as matrices.
struct Matrices {
  alignas(4) uint8_t a[16][kStepBytes], b[8][kStepBytes], a_scales[16][4], b_scales[8][4];
};

__device__ void put(uint8_t* bytes, uint32_t word) { *reinterpret_cast<uint32_t*>(bytes) = word; }

template <PkFormat kFormat>
__device__ __noinline__ float4 emulate(uint4 a, uint2 b, uint32_t a_scales, uint32_t b_scales) {
  __shared__ Matrices of_warps[kThreads / kWarpSize];
  Matrices& matrices = of_warps[threadIdx.x / kWarpSize];
  const int lane = lane_index();
  const uint32_t a_words[] = {a.x, a.y, a.z, a.w}, b_words[] = {b.x, b.y};
  for (int i = 0; i < 4; ++i) put(&matrices.a[a_row(lane, i)][a_byte(lane, i)], a_words[i]);
  for (int i = 0; i < 2; ++i) put(&matrices.b[b_column(lane)][b_byte(lane, i)], b_words[i]);
  if (gives_a_scales(lane)) put(matrices.a_scales[a_scale_row(lane)], a_scales);
  if (gives_b_scales(lane)) put(matrices.b_scales[b_scale_column(lane)], b_scales);
  __syncwarp();
  const auto product = [&](int index) {
    constexpr int kBlock = kBlockValues<kFormat>;
    const int row = sum_row(lane, index), column = sum_column(lane, index);
    double sum = 0;
#pragma unroll 1
    for (int block = 0; block < kStepValues<kFormat> / kBlock; ++block) {
      float codes = 0;
      for (int i = 0; i < kBlock; ++i) {
        codes += emulation::element<kFormat>(matrices.a[row] + block * kBlock / kCodesPerByte<kFormat>, i) *
                 emulation::element<kFormat>(matrices.b[column] + block * kBlock / kCodesPerByte<kFormat>, i);
      }
      sum += codes * emulation::scale<kFormat>(matrices.a_scales[row][block]) *
             emulation::scale<kFormat>(matrices.b_scales[column][block]);
    }
    return float(sum);
  };
  const float4 products{product(0), product(1), product(2), product(3)};
  __syncwarp();
  return products;
}

struct Emulated {
  template <PkFormat kFormat>
  static __device__ __forceinline__ void multiply(float (&sums)[4], const uint32_t* a, const uint32_t* b,
                                                  uint32_t a_scales, uint32_t b_scales) {
    const float4 products = emulate<kFormat>({a[0], a[1], a[2], a[3]}, {b[0], b[1]}, a_scales, b_scales);
    sums[0] += products.x, sums[1] += products.y, sums[2] += products.z, sums[3] += products.w;
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm120

int pk_gemm_sm120_emulated(const PkGemm* gemm, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm120;
  return launch_gemm<Emulated>(*gemm, grid, stream);
}
