// Adds LoRA's low-rank product to a GEMM's stored result, for the GEMM kernels that do not fuse it.
#include "gemm/low_rank.cuh"
#include "gemm/scheduler.cuh"

namespace prime_kernels::gemm {
namespace {

constexpr int kRows = PK_LOW_RANK_TILE_ROWS, kColumns = PK_LOW_RANK_TILE_COLUMNS;
constexpr int kThreads = kColumns / kLowRankColumns * kWarpSize;

__global__ __launch_bounds__(kThreads) void add_low_rank_rows(const __grid_constant__ PkGemm gemm) {
  const PkAdapters& adapters = gemm.low_rank.adapters;
  const Tile tile = TileScheduler<PK_FORWARD, kRows, kLowRankRows, kColumns>(gemm).find(blockIdx.x);
  const int column = tile.column + warp_index() * kLowRankColumns, rank = gemm.low_rank.rank / adapters.count;
  if (column >= gemm.columns) return;
#pragma unroll 1
  for (int first = 0; first < tile.rows; first += kLowRankRows) {
    const int first_row = tile.row + first, rows = tile.rows - first;
    uint4* out = static_cast<uint4*>(gemm.out) + (int64_t(first_row) * gemm.columns + column) / kChunkValues;
    const auto chunk_at = [&](int row, int chunk) -> uint4& {
      return out[row * (gemm.columns / kChunkValues) + chunk];
    };
    // A warp takes 64 rows at a time, so each lane looks up the adapters of two rows.
    const int low = lane_index() < rows ? adapter_of(adapters, first_row + lane_index()) : kNoAdapter;
    const int high_row = kWarpSize + lane_index();
    const int high = high_row < rows ? adapter_of(adapters, first_row + high_row) : kNoAdapter;
    const auto rows_of = [&](int adapter) {
      return uint64_t(__ballot_sync(kWholeWarp, high == adapter)) << kWarpSize |
             __ballot_sync(kWholeWarp, low == adapter);
    };
#pragma unroll 1
    for (int adapter = 0; adapter < adapters.count; ++adapter) {
      if (const uint64_t taking = rows_of(adapter))
        add_low_rank(gemm, tile.group, first_row, rows, column, {adapter * rank, rank, taking}, chunk_at);
    }
    // A row whose adapter id is invalid is filled with NaN.
    const bool has_chunk = lane_index() * kChunkValues < min(kLowRankColumns, gemm.columns - column);
    for (uint64_t wrong = rows_of(kWrongAdapter); wrong && has_chunk; wrong &= wrong - 1)
      chunk_at(__ffsll(wrong) - 1, lane_index()) = {~0u, ~0u, ~0u, ~0u};
  }
}

}  // namespace
}  // namespace prime_kernels::gemm

int pk_add_low_rank(const PkGemm* gemm, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return launch<gemm::add_low_rank_rows>({grid, gemm::kThreads}, stream, *gemm);
}
