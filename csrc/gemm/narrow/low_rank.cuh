// Adds a PkLowRank's product to a narrow tile's rounded result, in shared memory. The weights' side is the
// tensor cores' register operand, as in the mainloop, so this needs few registers.
#pragma once

#include "gemm/low_rank.cuh"
#include "gemm/narrow/tile.cuh"

namespace prime_kernels::gemm::narrow {

template <class Shape>
class LowRank {
 public:
  __device__ LowRank(const PkGemm& gemm, const Tile& tile) : gemm_(gemm), tile_(tile) {}

  // The producer calls this as it starts a tile, so that the epilogue does not wait for memory.
  __device__ __forceinline__ void prefetch() const {
    const int first = tile_.column_of(lane_index()),
              columns = min(gemm_.columns - first, Shape::kHalfColumns);
    if (lane_index() < kHalves && columns > 0)
      prefetch_bytes(outer_row(first), columns * pairs() * sizeof(uint32_t));
  }

  // All consumers call this. A warp looks up 32 rows' adapters at a time, and takes each adapter in turn.
  template <class Result>
  __device__ __forceinline__ void add_to(Result& result) const {
    const int rows = uniform(tile_.rows);
#pragma unroll 1
    for (int first = 0; first < rows; first += kWarpSize) {
      const int row = first + lane_index();
      const int own = row < rows ? adapter_of(gemm_.low_rank.adapters, tile_.row + row) : kNoAdapter;
#pragma unroll 1
      for (uint32_t pending = __ballot_sync(kWholeWarp, own != kNoAdapter); pending;) {
        const int adapter = __shfl_sync(kWholeWarp, own, __ffs(pending) - 1);
        uint32_t taking = __ballot_sync(kWholeWarp, own == adapter);
        pending &= ~taking;
#pragma unroll 1
        for (int eight = first; taking; eight += kRowMultiple, taking >>= kRowMultiple) {
          if (taking & 0xFF) add_rows(result, adapter, eight, taking);
        }
      }
    }
  }

 private:
  __device__ int pairs() const { return gemm_.low_rank.rank / 2; }

  __device__ const uint32_t* outer_row(int column) const {
    return static_cast<const uint32_t*>(gemm_.low_rank.outer) +
           (int64_t(tile_.group) * gemm_.columns + column) * pairs();
  }

  // Takes eight rows from `first` on, in this warp's columns. `taking` has a bit for each that uses
  // `adapter`.
  template <class Result>
  __device__ __forceinline__ void add_rows(Result& result, int adapter, int first, uint32_t taking) const {
    const int quad = lane_index() / 4, lane = lane_index() % 4;
    const int first_column = warp_index() * Shape::kPieces * kPieceColumns + quad;
    // The deep tile has more warps than pieces.
    if (Shape::kIsDeep && warp_index() >= Shape::kTeamWarps) return;
    const int own_pairs = pairs() / gemm_.low_rank.adapters.count, start = max(adapter, 0) * own_pairs + lane;
    const uint32_t* inner = static_cast<const uint32_t*>(gemm_.low_rank.inner) +
                            int64_t(tile_.row + min(first + quad, tile_.rows - 1)) * pairs() + start;
    float acc[Shape::kPieces][4] = {};
#pragma unroll 1
    for (int done = 0; done < own_pairs; done += kStepK / 2) {
      const uint32_t rows[] = {__ldg(inner + done), __ldg(inner + done + 4)};
      uint32_t columns[Shape::kPieces][4];
#pragma unroll
      for (int i = 0; i < 4 * Shape::kPieces; ++i) {
        const int column = Shape::column_in(tile_, first_column + i / 4 * kPieceColumns + i % 2 * 8);
        columns[i / 4][i % 4] =
            __ldg(outer_row(min(column, gemm_.columns - 1)) + start + done + i / 2 % 2 * 4);
      }
#pragma unroll
      for (int piece = 0; piece < Shape::kPieces; ++piece) multiply_step(acc[piece], columns[piece], rows);
    }
#pragma unroll
    for (int i = 0; i < 4 * Shape::kPieces; ++i) {
      const int row = 2 * lane + i % 2;
      if (!(taking >> row & 1)) continue;
      uint16_t& value = reinterpret_cast<uint16_t*>(result[first + row])[first_column + i / 2 * 8];
      value = adapter == kWrongAdapter ? ~0u : bf16x2::add(value, bf16x2::pack(acc[i / 4][i % 4], 0.f));
    }
  }

  const PkGemm& gemm_;
  const Tile& tile_;
};

}  // namespace prime_kernels::gemm::narrow
