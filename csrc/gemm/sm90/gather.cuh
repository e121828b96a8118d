// Loading an operand whose rows lie anywhere. Hopper's TMA cannot, so warps do it with cp.async, 32 lines at
// a time.
#pragma once

#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kEveryLine = kWarpSize;

__device__ __forceinline__ Gathered gathered_operand(const PkGemm& gemm) {
  return !gemm.gather.sources ? Gathered::kNone : gemm.gathers_right ? Gathered::kRight : Gathered::kLeft;
}

// What TMA does not bring of a stage.
template <class Format>
__device__ __forceinline__ int skipped_bytes(const Tile& tile, Gathered gathered) {
  const int rows = gathered == Gathered::kLeft ? kRows : (kRows - tile.rows) & -Format::kLeftBoxRows;
  return kLineBytes * (rows + (gathered == Gathered::kRight ? kColumns : 0));
}

// A warp has few cycles for each copy. So eight lanes take eight consecutive lines, and hold the rows of them
// all.
using LineRows = uint32_t[kLineChunks];

// Fills 32 lines of each of kBoxes boxes, from `first_byte` on in their rows. Lines from `count` on, and
// whatever lies past `end_byte`, become zeros.
template <int kBoxes>
__device__ __forceinline__ void gather_lines(uint4* lines, int count, const void* data, uint32_t row_bytes,
                                             int first_byte, int end_byte, const LineRows& rows) {
  const int first_line = lane_index() & -kLineChunks,
            byte = first_byte + lane_index() % kLineChunks * sizeof(uint4);
  const char* column = static_cast<const char*>(data) + byte;
  uint32_t target = shared_address(lines + first_line * kLineChunks + lane_index() % kLineChunks);
  hide_origin(column, target);
#pragma unroll
  for (int i = 0; i < kLineChunks; ++i) {
    const char* start = column + uint64_t(rows[i]) * row_bytes;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      copy_or_zero((target ^ i * sizeof(uint4)) + (box * kBoxLines + i) * kLineBytes,
                   start + box * kLineBytes,
                   (count == kEveryLine || i < count - first_line) && byte < end_byte - box * kLineBytes);
    }
  }
}

struct alignas(16) Sources {
  uint32_t rows[kRows];
};

// One of kWarps warps' share of a tile's gathering. Each line of a stage is one of the tile's rows.
template <class Format, int kWarps>
class RowGatherer {
 public:
  // `sources` is shared memory. A read of global memory would wait for all the copies before it.
  __device__ RowGatherer(const PkGemm& gemm, const Tile& tile, int warp, Sources& sources)
      : gemm_(gemm), sources_(sources), rows_(uniform(tile.rows)), own_(warp * kWarpSize) {
    if (!gemm.gather.sources) return;
#pragma unroll
    for (int first = 0; first < kRows; first += kStride) {
      // Lines past the end repeat the last one. Their sums are never stored.
      const int row = first + own_ + lane_index();
      sources.rows[row] = source_row(gemm.gather, tile.row + min(row, rows_ - 1));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load(typename Format::Stage& stage, int index) {
    const int row_bytes = gemm_.depth * (kLineBytes / Format::kDepth);
    // The tensor cores read no run of lines past the tile's end.
#pragma unroll 1
    for (int row = own_; row < rows_; row += kStride) {
      const uint4* own = reinterpret_cast<const uint4*>(sources_.rows + row + (lane_index() & -kLineChunks));
      const uint4 a = own[0], b = own[1];
      gather_lines<1>(reinterpret_cast<uint4*>(stage.left) + row * kLineChunks, kEveryLine, gemm_.left.data,
                      row_bytes, index * kLineBytes, row_bytes, {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w});
    }
  }

 private:
  static constexpr int kStride = kWarps * kWarpSize;

  const PkGemm& gemm_;
  const Sources& sources_;
  int rows_, own_;
};

// The same for a weight gradient, where each line of a stage is a row of the group, in either operand.
template <class Format, int kWarps>
class DepthGatherer {
 public:
  __device__ DepthGatherer(const PkGemm& gemm, const Tile& tile, int warp, Sources&)
      : gemm_(gemm), tile_(tile), first_line_(warp * kWarpSize) {
    if (!gemm.gather.sources) return;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(i);
  }

  __device__ __forceinline__ void load(typename Format::Stage& stage, int index) {
    constexpr int kBytes = sizeof(uint16_t);
    const int count = tile_.depth - index * kStageDepth - first_line_;
    LineRows rows;
#pragma unroll
    for (int i = 0; i < kLineChunks; ++i)
      rows[i] = __shfl_sync(kWholeWarp, clamped(gemm_.gather, fetched_[0]), i, kLineChunks);
    fetch(index + kAhead);
    if (gemm_.gathers_right) {
      gather_lines<kColumns / kBoxLines>(stage.right[0] + first_line_ * kLineChunks, count, gemm_.right.data,
                                         gemm_.columns * kBytes, tile_.column * kBytes,
                                         gemm_.columns * kBytes, rows);
    } else {
      gather_lines<kRows / kBoxLines>(stage.left[0] + first_line_ * kLineChunks, count, gemm_.left.data,
                                      gemm_.rows_per_group * kBytes, tile_.row * kBytes,
                                      (tile_.row + tile_.rows) * kBytes, rows);
    }
  }

 private:
  static_assert(kWarps * kWarpSize == kStageDepth);
  // A read of the sources waits for all the copies before it.
  static constexpr int kAhead = 2;

  __device__ __forceinline__ void fetch(int index) {
    const int row = index * kStageDepth + first_line_ + lane_index();
#pragma unroll
    for (int i = 1; i < kAhead; ++i) fetched_[i - 1] = fetched_[i];
    fetched_[kAhead - 1] = row < tile_.depth ? __ldg(gemm_.gather.sources + tile_.depth_begin + row) : 0;
  }

  const PkGemm& gemm_;
  const Tile& tile_;
  int first_line_;
  int fetched_[kAhead] = {};
};

// Operands that were quantized along their columns have been gathered by their quantizer.
struct NoGatherer {
  __device__ NoGatherer(const PkGemm&, const Tile&, int, Sources&) {}

  template <class Stage>
  __device__ void load(Stage&, int) {}
};

template <class Format, int kWarps>
using Gatherer =
    std::conditional_t<Format::kProduct == PK_TRANSPOSED_WEIGHT_GRADIENT, NoGatherer,
                       std::conditional_t<Format::kProduct == PK_WEIGHT_GRADIENT,
                                          DepthGatherer<Format, kWarps>, RowGatherer<Format, kWarps>>>;

}  // namespace prime_kernels::gemm::sm90
