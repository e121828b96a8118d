// A low-rank product as a kernel of its own, after a GEMM that does not fuse it.
#include "gemm/low_rank.cuh"
#include "gemm/scheduler.cuh"

namespace prime_kernels::gemm {
namespace {

constexpr int kRows = PK_LOW_RANK_TILE_ROWS, kColumns = PK_LOW_RANK_TILE_COLUMNS;
constexpr int kThreads = kColumns / kLowRankColumns * kWarpSize;

__global__ __launch_bounds__(kThreads) void add_low_rank_rows(const __grid_constant__ PkGemm gemm) {
  const Tile tile = TileScheduler<PK_FORWARD, kRows, kLowRankRows, kColumns>(gemm).find(blockIdx.x);
  const int column = tile.column + warp_index() * kLowRankColumns;
  if (column >= gemm.columns) return;
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += kLowRankRows) {
    uint4* out =
        static_cast<uint4*>(gemm.out) + (int64_t(tile.row + first) * gemm.columns + column) / kChunkValues;
    add_low_rank(
        gemm, tile.group, tile.row + first, tile.rows - first, column,
        [&](int row, int chunk) -> uint4& { return out[row * (gemm.columns / kChunkValues) + chunk]; });
  }
}

}  // namespace
}  // namespace prime_kernels::gemm

int pk_add_low_rank(const PkGemm* gemm, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return launch<gemm::add_low_rank_rows>({grid, gemm::kThreads}, stream, *gemm);
}
