// A BF16 GEMM for few rows a group and also few columns, such as the product with LoRA A in a rollout. It
// reads so little that only latency counts, and K may not be split, since that would change the bits. So a
// thread block takes just 16 rows by 16 columns, and all four of its warps load stages of 512 values of K.
// The first two warps multiply, and take eight rows each.
#include "common/launch.cuh"
#include "gemm/mma.cuh"
#include "gemm/narrow/tile.cuh"
#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::gemm::narrow::slim {
namespace {

constexpr int kSide = kPieceColumns, kThreads = kSide * kSmemRowChunks;
constexpr int kStages = 3, kBoxes = 8, kK = kBoxes * kSmemRowValues;

struct Stage {
  uint4 rows[kBoxes][kThreads], columns[kBoxes][kThreads];
};

__device__ __forceinline__ void multiply(float (&acc)[4], const Stage& stage, int boxes) {
  const LaneMatrix matrix = lane_matrix<true>();
#pragma unroll 4
  for (int box = 0; box < boxes; ++box) {
    uint32_t rows[kSteps / 2][4], columns[kSteps][4];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      load_matrices(columns[step],
                    stage.columns[box] + swizzled(8 * matrix.mn + matrix.row, 2 * step + matrix.k));
      if (step % 2 == 0)
        load_matrices(rows[step / 2], stage.rows[box] + swizzled(warp_index() * kRowMultiple + matrix.row,
                                                                 2 * step + lane_index() / 8));
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step)
      multiply_step(acc, columns[step], rows[step / 2] + step % 2 * 2);
  }
}

__global__ __launch_bounds__(kThreads) void slim_gemm(const __grid_constant__ PkGemm gemm) {
  extern __shared__ __align__(1024) uint4 shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);
  const int column_tiles = ceil_div(gemm.columns, kSide), first_column = blockIdx.x % column_tiles * kSide;
  const int smem_row = threadIdx.x / kSmemRowChunks, chunk = threadIdx.x % kSmemRowChunks;
  const auto weights_of = [&](int group) {
    const int column = min(first_column + smem_row, gemm.columns - 1);
    return static_cast<const uint16_t*>(gemm.b.data) + (int64_t(group) * gemm.columns + column) * gemm.k;
  };
  // With at least as many rows as groups, most groups have a tile. So guess that tile i belongs to group i,
  // and prefetch that group's weights before the offsets are known.
  const int guess = blockIdx.x / column_tiles;
  if (gemm.groups.rows >= gemm.groups.count && guess < gemm.groups.count && chunk == 0)
    prefetch_bytes(weights_of(guess), gemm.k * sizeof(uint16_t));
  pdl_wait();

  const Tile tile = RowTiles<kSide, false>(gemm).find(blockIdx.x / column_tiles);
  if (warp_index() == kThreads / kWarpSize - 1)
    fill_uncovered_rows<PK_FORWARD>(gemm, lane_index(), kWarpSize);
  if (tile.rows == 0) return;
  const int source = source_row(gemm.gather, tile.row + min(smem_row, tile.rows - 1));
  const uint16_t *weights = weights_of(tile.group),
                 *row = static_cast<const uint16_t*>(gemm.a.data) + int64_t(source) * gemm.k;
  // Rows past the tile's end are not loaded, since their results are never stored.
  const auto load = [&](int index) {
    Stage& stage = stages[index % kStages];
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      const int first = index * kK + box * kSmemRowValues, k = first + chunk * kChunkValues;
      if (first >= gemm.k) break;
      copy_or_zero(stage.columns[box] + swizzled(smem_row, chunk), weights + k, k < gemm.k);
      if (smem_row < tile.rows)
        copy_or_zero(stage.rows[box] + swizzled(smem_row, chunk), row + k, k < gemm.k);
    }
    commit_copies();
  };

  float acc[4] = {};
  const int first_row = warp_index() * kRowMultiple;
#pragma unroll 1
  for (int index = 0; index < kStages; ++index) load(index);
#pragma unroll 1
  for (int index = 0; index < ceil_div(gemm.k, kK); ++index) {
    wait_for_copies_but<kStages - 1>();
    __syncthreads();
    if (first_row < tile.rows)
      multiply(acc, stages[index % kStages], min(ceil_div(gemm.k - index * kK, kSmemRowValues), kBoxes));
    __syncthreads();
    load(index + kStages);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int out_row = first_row + 2 * (lane_index() % 4) + i % 2,
              column = first_column + lane_index() / 4 + i / 2 * 8;
    if (out_row < tile.rows && column < gemm.columns)
      static_cast<uint16_t*>(gemm.out)[int64_t(tile.row + out_row) * gemm.columns + column] =
          bf16x2::pack(acc[i], 0.f);
  }
}

}  // namespace
}  // namespace prime_kernels::gemm::narrow::slim

int pk_slim_gemm(const PkGemm* gemm, int32_t grid, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::gemm::narrow::slim;
  return launch<slim_gemm, kStages * sizeof(Stage)>({.grid = dim3(grid), .threads = kThreads, .pdl = true},
                                                    stream, *gemm);
}
