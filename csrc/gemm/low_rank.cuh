// Adds a PkLowRank's product to a GEMM's rounded result. Every wide kernel does it by this code, and
// narrow/low_rank.cuh has the same sums, so the bits do not depend on which one ran.
#pragma once

#include "common/groups.cuh"
#include "gemm/mma.cuh"
#include "gemm/stage.cuh"
#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::gemm {

constexpr int kNoAdapter = -1, kWrongAdapter = -2;

__device__ __forceinline__ int adapter_of(const PkAdapters& adapters, int row) {
  if (!adapters.tokens) return 0;
  const int64_t id = id_of(adapters.ids, adapters.tokens[row]);
  return id >= kNoAdapter && id < adapters.count ? int(id) : kWrongAdapter;
}

// What one warp takes at a time.
constexpr int kLowRankRows = 64, kLowRankColumns = 32;

// The values of the rank that are summed, and the warp's rows that take the sum, a bit for each.
struct LowRankPart {
  int first;
  int count;
  uint64_t rows;
};

// `rows` may be more than the warp takes, and `column` past the last. `chunk_at(row, chunk)` gives eight
// values of the result, with both counted from the warp's first.
template <class ChunkAt>
__device__ __forceinline__ void add_low_rank(const PkGemm& gemm, int group, int first_row, int rows,
                                             int column, LowRankPart part, ChunkAt chunk_at) {
  constexpr int kRowTiles = kLowRankRows / 16, kColumnTiles = kLowRankColumns / 8;
  const int quad = lane_index() / 4, lane = lane_index() % 4, rank_pairs = gemm.low_rank.rank / 2;
  const uint32_t* inner =
      static_cast<const uint32_t*>(gemm.low_rank.inner) + int64_t(first_row) * rank_pairs + lane;
  // Tile j takes pair j of each chunk, which leaves each lane with a whole chunk of a row.
  const int own_column = min(column + quad / 2 * kChunkValues, gemm.columns - kChunkValues) + quad % 2;
  const uint32_t* outer = static_cast<const uint32_t*>(gemm.low_rank.outer) +
                          (int64_t(group) * gemm.columns + own_column) * rank_pairs + lane;
  float acc[kRowTiles][kColumnTiles][4] = {};
#pragma unroll 1
  for (int done = part.first / 2; done < (part.first + part.count) / 2; done += kStepK / 2) {
    uint32_t a[kRowTiles][4], b[kColumnTiles][2];
#pragma unroll
    for (int i = 0; i < 4 * kRowTiles; ++i)
      a[i / 4][i % 4] =
          __ldg(inner + min(i / 4 * 16 + i % 2 * 8 + quad, rows - 1) * rank_pairs + done + i / 2 % 2 * 4);
#pragma unroll
    for (int j = 0; j < 2 * kColumnTiles; ++j)
      b[j / 2][j % 2] = __ldg(outer + j / 2 * 2 * rank_pairs + done + j % 2 * 4);
#pragma unroll
    for (int i = 0; i < kRowTiles; ++i) {
#pragma unroll
      for (int j = 0; j < kColumnTiles; ++j) multiply_step(acc[i][j], a[i], b[j]);
    }
  }
  if (column + lane * kChunkValues >= gemm.columns) return;
  const auto takes = [&](int row) { return row < rows && (part.rows == ~0ull || part.rows >> row & 1); };
  // All reads go first: the compiler would not move one above a write.
  uint4 chunks[2 * kRowTiles];
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i)
    chunks[i] = takes(8 * i + quad) ? chunk_at(8 * i + quad, lane) : uint4{};
#pragma unroll
  for (int i = 0; i < 2 * kRowTiles; ++i) {
    const auto sum = [&](uint32_t pair, int j) {
      return bf16x2::add(pair, bf16x2::pack(acc[i / 2][j][i % 2 * 2], acc[i / 2][j][i % 2 * 2 + 1]));
    };
    if (takes(8 * i + quad))
      chunk_at(8 * i + quad, lane) = {sum(chunks[i].x, 0), sum(chunks[i].y, 1), sum(chunks[i].z, 2),
                                      sum(chunks[i].w, 3)};
  }
}

template <class ChunkAt>
__device__ __forceinline__ void add_low_rank(const PkGemm& gemm, int group, int first_row, int rows,
                                             int column, ChunkAt chunk_at) {
  add_low_rank(gemm, group, first_row, rows, column, {0, gemm.low_rank.rank, ~0ull}, chunk_at);
}

}  // namespace prime_kernels::gemm
