// Adds LoRA's product (a PkLowRank) to a narrow tile's rounded result, in shared memory. Each row may use a
// different adapter. The operands are swapped as in the mainloop, with LoRA B in the place of the weights, so
// this needs few registers.
#pragma once

#include "gemm/low_rank.cuh"
#include "gemm/narrow/tile.cuh"

namespace prime_kernels::gemm::narrow {

template <class Shape>
class LowRank {
 public:
  // The adapter of each of a tile's rows.
  using Adapters = int16_t[Shape::kRows];

  __device__ LowRank(const PkGemm& gemm, const Tile& tile) : gemm_(gemm), tile_(tile) {}

  // Prefetches the tile's part of LoRA B into L2, and looks up each row's adapter. The producer calls this
  // before it posts the tile, so that the epilogue waits for only one round of reads, which hit L2.
  __device__ __forceinline__ void prepare(Adapters& adapters) const {
    const int first = tile_.column_of(lane_index()),
              columns = min(gemm_.columns - first, Shape::kHalfColumns);
    if (lane_index() < kHalves && columns > 0)
      prefetch_bytes(outer_row(first), columns * pairs() * sizeof(uint32_t));
#pragma unroll 1
    for (int row = lane_index(); row < tile_.rows; row += kWarpSize)
      adapters[row] = adapter_of(gemm_.low_rank.adapters, tile_.row + row);
    __syncwarp();
  }

  // All consumer warps call this. A warp updates its own columns, 32 rows at a time, with one pass for each
  // adapter that those rows use.
  template <class Result>
  __device__ __forceinline__ void add_to(Result& result, const Adapters& adapters) const {
    // The deep tile (see tile.cuh) has more warps than pieces, so only its first team of warps does this
    // work.
    if (Shape::kIsDeep && warp_index() >= Shape::kTeamWarps) return;
    const int rows = uniform(tile_.rows);
#pragma unroll 1
    for (int first = 0; first < rows; first += kWarpSize) {
      const int row_adapter = first + lane_index() < rows ? adapters[first + lane_index()] : kNoAdapter;
#pragma unroll 1
      for (uint32_t pending = __ballot_sync(kWholeWarp, row_adapter != kNoAdapter); pending;) {
        const int adapter = __shfl_sync(kWholeWarp, row_adapter, __ffs(pending) - 1);
        const uint32_t taking = __ballot_sync(kWholeWarp, row_adapter == adapter);
        add_rows(result, adapter, first, taking);
        pending &= ~taking;
      }
    }
  }

 private:
  __device__ int pairs() const { return gemm_.low_rank.rank / 2; }

  __device__ const uint32_t* outer_row(int column) const {
    return static_cast<const uint32_t*>(gemm_.low_rank.outer) +
           (int64_t(tile_.group) * gemm_.columns + column) * pairs();
  }

  // Adds one adapter's product. Bit i of `taking` is set if row `first + i` uses `adapter`. For
  // kWrongAdapter, those rows become NaN.
  template <class Result>
  __device__ __forceinline__ void add_rows(Result& result, int adapter, int first, uint32_t taking) const {
    constexpr int kEights = std::min(Shape::kRows, kWarpSize) / kRowMultiple, kPieces = Shape::kPieces;
    const uint32_t thread = fresh_thread_index();
    const int quad = thread % kWarpSize / 4, lane = thread % 4;
    const int first_column = thread / kWarpSize * kPieces * kPieceColumns + quad;
    const int adapter_pairs = pairs() / gemm_.low_rank.adapters.count,
              start = max(adapter, 0) * adapter_pairs + lane;
    const uint32_t* inner = static_cast<const uint32_t*>(gemm_.low_rank.inner) + int64_t(tile_.row) * pairs();
    float acc[kEights][kPieces][4] = {};
#pragma unroll 1
    for (int done = 0; done < adapter_pairs; done += kStepK / 2) {
      const int pair = start + done;
      uint32_t rows[kEights][2], columns[kPieces][4];
#pragma unroll
      for (int i = 0; i < 2 * kEights; ++i) {
        const int row = min(first + i / 2 * kRowMultiple + quad, tile_.rows - 1);
        rows[i / 2][i % 2] = __ldg(inner + row * pairs() + pair + i % 2 * 4);
      }
#pragma unroll
      for (int i = 0; i < 4 * kPieces; ++i) {
        const int column = Shape::column_in(tile_, first_column + i / 4 * kPieceColumns + i % 2 * 8);
        columns[i / 4][i % 4] = __ldg(outer_row(min(column, gemm_.columns - 1)) + pair + i / 2 % 2 * 4);
      }
#pragma unroll
      for (int i = 0; i < kEights * kPieces; ++i)
        multiply_step(acc[i / kPieces][i % kPieces], columns[i % kPieces], rows[i / kPieces]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      const int row = i / 2 * kRowMultiple + 2 * lane + i % 2;
      if (!(taking >> row & 1)) continue;
      uint16_t* values = reinterpret_cast<uint16_t*>(result[first + row]) + first_column;
#pragma unroll
      for (int j = 0; j < 2 * kPieces; ++j) {
        const uint32_t product = bf16x2::pack(acc[i / 2][j / 2][j % 2 * 2 + i % 2], 0.f);
        values[8 * j] = adapter == kWrongAdapter ? ~0u : bf16x2::add(values[8 * j], product);
      }
    }
  }

  const PkGemm& gemm_;
  const Tile& tile_;
};

}  // namespace prime_kernels::gemm::narrow
