// Adds LoRA's product (a PkLowRank) to a GEMM's result, after both have been rounded to BF16. The product is
// the activations times LoRA A, which an earlier GEMM has computed, times LoRA B. The wide kernels that fuse
// the product use this code, and so does the separate pass in moe/add_low_rank.cu. narrow/low_rank.cuh sums
// in the same order, so the bits do not depend on which kernel ran.
#pragma once

#include "common/groups.cuh"
#include "gemm/mma.cuh"
#include "gemm/stage.cuh"
#include "prime_kernels/bf16x2.cuh"

namespace prime_kernels::gemm {

constexpr int kNoAdapter = -1, kWrongAdapter = -2;

// Returns the index of the adapter that `row` uses, kNoAdapter, or kWrongAdapter if its id is out of range.
__device__ __forceinline__ int adapter_of(const PkAdapters& adapters, int row) {
  if (!adapters.tokens) return 0;
  const int64_t id = id_of(adapters.ids, adapters.tokens[row]);
  return id >= kNoAdapter && id < adapters.count ? int(id) : kWrongAdapter;
}

// The part of the result that one warp handles in one call of `add_low_rank`.
constexpr int kLowRankRows = 64, kLowRankColumns = 32;

// Restricts `add_low_rank` to one adapter. The sum runs over `count` indices of the rank from `first` on, and
// is added only to those of the warp's rows whose bit is set in `rows`.
struct LowRankPart {
  int first;
  int count;
  uint64_t rows;
};

// A whole warp calls this for the part of the result that starts at `first_row` and `column`. `rows` is the
// number of valid rows from there on, and may exceed kLowRankRows. `column` may lie past the GEMM's last
// column. `chunk_at(row, chunk)` returns a reference to eight BF16 values of the result, where both indices
// count from the start of the warp's part.
template <class ChunkAt>
__device__ __forceinline__ void add_low_rank(const PkGemm& gemm, int group, int first_row, int rows,
                                             int column, LowRankPart part, ChunkAt chunk_at) {
  constexpr int kRowTiles = kLowRankRows / 16, kColumnTiles = kLowRankColumns / 8;
  const int quad = lane_index() / 4, lane = lane_index() % 4, rank_pairs = gemm.low_rank.rank / 2;
  const uint32_t* inner =
      static_cast<const uint32_t*>(gemm.low_rank.inner) + int64_t(first_row) * rank_pairs + lane;
  // The columns are permuted, so that MMA tile j computes pair j of each chunk of eight columns. After the
  // four tiles, each lane holds a whole chunk of a row, and can update it with one 16-byte access.
  const int b_column = min(column + quad / 2 * kChunkValues, gemm.columns - kChunkValues) + quad % 2;
  const uint32_t* outer = static_cast<const uint32_t*>(gemm.low_rank.outer) +
                          (int64_t(group) * gemm.columns + b_column) * rank_pairs + lane;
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
  // All chunks are read before any is written, because the compiler would not move a read above a write.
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
