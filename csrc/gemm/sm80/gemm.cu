// The portable GEMM: mma.sync on BF16, with B decoded on its way into shared memory.
#include "common/byte_codecs.cuh"
#include "common/launch.cuh"
#include "gemm/sm80/loaders.cuh"
#include "gemm/warp_tile.cuh"

namespace prime_kernels::gemm::sm80 {
namespace {

using namespace warp_tile;

struct Stage {
  uint4 a[kRows * kSmemRowChunks];
  uint4 b[kColumns * kSmemRowChunks];
};

__device__ __forceinline__ void multiply(float (&acc)[2 * kFragments][4], const BoxFragment& a,
                                         const BoxFragment (&b)[kFragments]) {
#pragma unroll
  for (int j = 0; j < 2 * kFragments; ++j) multiply_step(acc[j], a.pairs, b[j / 2].pairs + j % 2 * 2);
}

// A is BF16, and `Loader` loads B.
template <PkProduct kProduct, template <int, int, Major> class Loader, class Scaling>
__global__ __launch_bounds__(kThreads) void grouped_gemm(const __grid_constant__ PkGemm gemm) {
  extern __shared__ __align__(128) uint4 shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);

  fill_uncovered_rows<kProduct>(gemm, threadIdx.x, kThreads);
  const Tile tile = TileScheduler<kProduct, kRows, kRows, kColumns>(gemm).find(blockIdx.x);
  if (tile.rows == 0) return;
  // The tile waits in shared memory for the epilogue, since the mainloop has no registers to spare.
  __shared__ Tile kept_tile;
  if (threadIdx.x == 0) kept_tile = tile;

  Bf16Loader<kRows, kThreads, kAMajor<kProduct>> a_loader(gemm.a, a_window<kProduct>(gemm, tile));
  Loader<kColumns, kThreads, kBMajor<kProduct>> b_loader(gemm.b, b_window<kProduct>(gemm, tile));
  const auto load = [&](int stage, int step) {
    a_loader.load(stages[stage % 2].a, step);
    b_loader.load(stages[stage % 2].b, step);
  };

  const int warp = warp_index();
  const int row_box = warp % (kRows / kWarpSide), column_box = warp / (kRows / kWarpSide);
  BoxFragment a[kFragments], b[2][kFragments];
  const auto load_fragments = [&](int stage, int step, int i) {
    a[i].load<kAMajor<kProduct>, true>(stages[stage % 2].a + row_box * kBoxChunks, i, step);
    b[step % 2][i].load<kBMajor<kProduct>, false>(stages[stage % 2].b + column_box * kBoxChunks, i, step);
  };
  const auto wait_for_stage = [&] {
    wait_for_copies();
    __syncthreads();
  };

#pragma unroll
  for (int step = 0; step < kSteps; ++step) load(0, step);
  wait_for_stage();
#pragma unroll
  for (int i = 0; i < kFragments; ++i) load_fragments(0, 0, i);
  Accumulators acc = {};
#pragma unroll 1
  for (int stage = 0; stage < ceil_div(tile.k, kStageK); ++stage) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool last = step + 1 == kSteps;
      last ? wait_for_stage() : load(stage + 1, step);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        multiply(acc[i], a[i], b[step % 2]);
        load_fragments(stage + last, (step + 1) % kSteps, i);
      }
    }
  }
  __syncthreads();
  const int row = row_box * kWarpSide, column = column_box * kWarpSide;
  if constexpr (std::is_same_v<Scaling, Fp8Scales> || kIsWeightGradient<kProduct>) {
    if (gemm.partials) return store<Scaling, PK_STORE_PARTIALS>(gemm, kept_tile, row, column, acc, nullptr);
  }
  store<Scaling>(gemm, kept_tile, row, column, acc, shared + warp * kBoxChunks);
}

template <template <int, int, Major> class Loader, class Scaling, PkProduct... kProducts>
cudaError_t launch_product(const PkGemm& gemm, int grid, void* stream) {
  return dispatch<kProducts...>(gemm.product, [&]<PkProduct kProduct>() {
    return launch<grouped_gemm<kProduct, Loader, Scaling>, 2 * sizeof(Stage)>({grid, kThreads}, stream, gemm);
  });
}

}  // namespace
}  // namespace prime_kernels::gemm::sm80

int pk_gemm_sm80(const PkGemm* gemm, int32_t grid, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::gemm;
  using namespace prime_kernels::gemm::sm80;
  if (gemm->format == PK_BF16)
    return launch_product<Bf16Loader, Unscaled, PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT>(
        *gemm, grid, stream);
  if (gemm->format == PK_NVFP4)
    return launch_product<Packed<nvfp4::Codec>::Loader, Nvfp4DecodedScales, PK_FORWARD>(*gemm, grid, stream);
  if (gemm->format == PK_MXFP8 && gemm->product == PK_TRANSPOSED_WEIGHT_GRADIENT)
    return launch_product<Packed<mxfp8::Codec>::Loader, Unscaled, PK_TRANSPOSED_WEIGHT_GRADIENT>(*gemm, grid,
                                                                                                 stream);
  return with_byte_codec(gemm->format, [&]<class Codec>() {
    return launch_product<Packed<Codec>::template Loader, ByteScaling<Codec>, PK_FORWARD>(*gemm, grid,
                                                                                          stream);
  });
}
