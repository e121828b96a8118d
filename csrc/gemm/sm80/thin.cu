// The forward product in BF16 for at most 64 columns, such as the product with LoRA A. It is bound by reading
// the activations. So the warps divide a tile's rows among themselves, and several thread blocks share an SM.
#include "common/launch.cuh"
#include "gemm/sm80/operands.cuh"

namespace prime_kernels::gemm::sm80 {
namespace {

constexpr int kStages = 3, kWarpRows = kRows / (kThreads / kWarpSize);
constexpr int kRowChunks = kStageK / kChunkValues;

template <int kWidth>
struct ThinStage {
  typename RowsAlongK<kRows, kRowChunks>::Stage a;
  typename RowsAlongK<kWidth, kRowChunks>::Stage b;
};

template <int kWidth>
__global__ __launch_bounds__(kThreads) void thin_gemm(const __grid_constant__ PkGemm gemm) {
  extern __shared__ __align__(128) uint4 shared[];
  ThinStage<kWidth>* stages = reinterpret_cast<ThinStage<kWidth>*>(shared);
  fill_uncovered_rows<PK_FORWARD>(gemm, threadIdx.x, kThreads);
  const Tile tile = TileScheduler<PK_FORWARD, kRows, kWarpRows, kWidth>(gemm).find(blockIdx.x);
  if (tile.rows == 0) return;
  auto a = a_operand<kStageK, PK_FORWARD>(gemm, tile);
  RowsAlongK<kWidth, kRowChunks> b(gemm.b.data, 2ll * tile.group * gemm.columns * gemm.k, 2ll * gemm.k,
                                   2ll * gemm.k, [&](int column) { return min(column, gemm.columns - 1); });
  const auto load = [&](int index) {
    a.load(stages[index % kStages].a);
    b.load(stages[index % kStages].b);
    commit_copies();
  };

  const int first_row = threadIdx.x / kWarpSize * kWarpRows;
  float acc[kWarpRows / 16][kWidth / 8][4] = {};
#pragma unroll
  for (int index = 0; index < kStages - 1; ++index) load(index);
#pragma unroll 1
  for (int index = 0; index < ceil_div(gemm.k, kStageK); ++index) {
    wait_for_copies_but<kStages - 2>();
    __syncthreads();
    load(index + kStages - 1);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      Fragment rows[kWarpRows / 16], columns;
#pragma unroll
      for (int i = 0; i < kWarpRows / 16; ++i)
        a.template read<true>(rows[i], stages[index % kStages].a, first_row + 16 * i, step);
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        if (j % 2 == 0) b.template read<false>(columns, stages[index % kStages].b, 8 * j, step);
#pragma unroll
        for (int i = 0; i < kWarpRows / 16; ++i)
          multiply_step(acc[i][j], rows[i].pairs, columns.pairs + j % 2 * 2);
      }
    }
  }
  wait_for_copies();
#pragma unroll
  for (int i = 0; i < kWarpRows / 8; ++i) {
    const int row = first_row + 8 * i + lane_index() / 4;
    uint32_t* out =
        static_cast<uint32_t*>(gemm.out) + int64_t(tile.row + row) * (gemm.columns / 2) + lane_index() % 4;
#pragma unroll
    for (int j = 0; j < kWidth / 8; ++j) {
      const float* pair = acc[i / 2][j] + i % 2 * 2;
      if (row < tile.rows && 8 * j < gemm.columns) out[4 * j] = bf16x2::pack(pair[0], pair[1]);
    }
  }
}

template <int kWidth>
cudaError_t launch_thin(const PkGemm& gemm, int grid, void* stream) {
  return launch<thin_gemm<kWidth>, kStages * sizeof(ThinStage<kWidth>)>({grid, kThreads}, stream, gemm);
}

}  // namespace
}  // namespace prime_kernels::gemm::sm80

int pk_thin_gemm(const PkGemm* gemm, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm80;
  return (gemm->columns <= 16 ? launch_thin<16> : launch_thin<PK_THIN_COLUMNS>)(*gemm, grid, stream);
}
