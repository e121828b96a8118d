// Loads an operand whose rows are gathered. Hopper's TMA cannot gather, so the producer warps copy the rows
// with cp.async. Each warp takes 32 rows at a time.
#pragma once

#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kEveryRow = kWarpSize;

__device__ __forceinline__ Gathered gathered_operand(const PkGemm& gemm) {
  return !gemm.gather.sources ? Gathered::kNone : gemm.gathers_b ? Gathered::kB : Gathered::kA;
}

// The bytes of a stage that TMA does not load: a gathered operand, and A's boxes past the tile's end.
template <class Format>
__device__ __forceinline__ int skipped_bytes(const Tile& tile, Gathered gathered) {
  const int rows =
      gathered == Gathered::kA ? Format::kTileRows : (Format::kTileRows - tile.rows) & -Format::kABoxRows;
  return kSmemRowBytes * (rows + (gathered == Gathered::kB ? kColumns : 0));
}

// The source indices of eight consecutive rows. Eight lanes copy those rows together, one chunk each, and
// every lane holds all eight indices, because the producers have few cycles to spend on each copy.
using SourceRows = uint32_t[kSmemRowChunks];

// Fills 32 rows of each of kBoxes boxes, from byte `first_byte` of their source rows on. Rows from `count` on
// become zeros, and so do bytes from `end_byte` on. A whole warp calls this.
template <int kBoxes>
__device__ __forceinline__ void gather_rows(uint4* smem_rows, int count, const void* data, uint32_t row_bytes,
                                            int first_byte, int end_byte, const SourceRows& rows) {
  const int first_row = lane_index() & -kSmemRowChunks,
            byte = first_byte + lane_index() % kSmemRowChunks * sizeof(uint4);
  const char* column = static_cast<const char*>(data) + byte;
  uint32_t target = shared_address(smem_rows + first_row * kSmemRowChunks + lane_index() % kSmemRowChunks);
  hide_origin(column, target);
#pragma unroll
  for (int i = 0; i < kSmemRowChunks; ++i) {
    const char* start = column + uint64_t(rows[i]) * row_bytes;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      copy_or_zero((target ^ i * sizeof(uint4)) + (box * kBoxRows + i) * kSmemRowBytes,
                   start + box * kSmemRowBytes,
                   (count == kEveryRow || i < count - first_row) && byte < end_byte - box * kSmemRowBytes);
    }
  }
}

// The source index of each of a tile's rows, in shared memory.
struct alignas(16) Sources {
  uint32_t rows[kRows];
};

// Gathers A for a forward product or an input gradient, where each row of a stage is one of the tile's rows.
// kWarps warps share the work, and each warp has its own RowGatherer.
template <class Format, int kWarps>
class RowGatherer {
 public:
  // Copies the source indices to shared memory. If `load` read them from global memory, each read would wait
  // for all the cp.async copies before it.
  __device__ RowGatherer(const PkGemm& gemm, const Tile& tile, int warp, Sources& sources)
      : gemm_(gemm), sources_(sources), rows_(uniform(tile.rows)), own_(warp * kWarpSize) {
    if (!gemm.gather.sources) return;
#pragma unroll
    for (int first = 0; first < Format::kTileRows; first += kStride) {
      // Rows past the tile's end repeat the last one. Their results are never stored.
      const int row = first + own_ + lane_index();
      sources.rows[row] = source_row(gemm.gather, tile.row + min(row, rows_ - 1));
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load(typename Format::Stage& stage, int index) {
    const int row_bytes = Format::kK > kSmemRowBytes ? gemm_.k / 2 : gemm_.k * (kSmemRowBytes / Format::kK);
    // Runs of 32 rows that lie wholly past the tile's end are not loaded. With swapped operands, wgmma's N
    // ends before them, and otherwise their results are never stored.
#pragma unroll 1
    for (int row = own_; row < rows_; row += kStride) {
      const uint4* indices =
          reinterpret_cast<const uint4*>(sources_.rows + row + (lane_index() & -kSmemRowChunks));
      const uint4 a = indices[0], b = indices[1];
      gather_rows<1>(reinterpret_cast<uint4*>(stage.a) + row * kSmemRowChunks, kEveryRow, gemm_.a.data,
                     row_bytes, index * kSmemRowBytes, row_bytes, {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w});
      if (const int byte = (index + kAhead) * kSmemRowBytes; byte < row_bytes) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const char*>(gemm_.a.data) + byte +
                                                      uint64_t(sources_.rows[row + lane_index()]) *
                                                          uint32_t(row_bytes)));
      }
    }
  }

 private:
  static constexpr int kStride = kWarps * kWarpSize;
  // The ring is too short to hide the latency of scattered rows, so each row is prefetched into L2 this many
  // stages before it is copied.
  static constexpr int kAhead = 3;

  const PkGemm& gemm_;
  const Sources& sources_;
  int rows_, own_;
};

// Gathers either operand of a weight gradient. There K runs over the group's rows, so each stage has 64 new
// rows to gather, and needs new source indices.
template <class Format, int kWarps>
class KGatherer {
 public:
  __device__ KGatherer(const PkGemm& gemm, const Tile& tile, int warp, Sources&)
      : gemm_(gemm), tile_(tile), first_row_(warp * kWarpSize) {
    if (!gemm.gather.sources) return;
#pragma unroll
    for (int i = 0; i < kAhead; ++i) fetch(i);
  }

  __device__ __forceinline__ void load(typename Format::Stage& stage, int index) {
    constexpr int kBytes = sizeof(uint16_t);
    const int count = tile_.k - index * kStageK - first_row_;
    SourceRows rows;
#pragma unroll
    for (int i = 0; i < kSmemRowChunks; ++i)
      rows[i] = __shfl_sync(kWholeWarp, clamped(gemm_.gather, fetched_[0]), i, kSmemRowChunks);
    fetch(index + kAhead);
    if (gemm_.gathers_b) {
      gather_rows<kColumns / kBoxRows>(stage.b[0] + first_row_ * kSmemRowChunks, count, gemm_.b.data,
                                       gemm_.columns * kBytes, tile_.column * kBytes, gemm_.columns * kBytes,
                                       rows);
    } else {
      gather_rows<Format::kTileRows / kBoxRows>(stage.a[0] + first_row_ * kSmemRowChunks, count, gemm_.a.data,
                                                gemm_.rows_per_group * kBytes, tile_.row * kBytes,
                                                (tile_.row + tile_.rows) * kBytes, rows);
    }
  }

 private:
  static_assert(kWarps * kWarpSize == kStageK);
  // The source indices are read this many stages ahead, because a read of global memory waits for all the
  // cp.async copies before it.
  static constexpr int kAhead = 2;

  __device__ __forceinline__ void fetch(int index) {
    const int row = index * kStageK + first_row_ + lane_index();
#pragma unroll
    for (int i = 1; i < kAhead; ++i) fetched_[i - 1] = fetched_[i];
    fetched_[kAhead - 1] = row < tile_.k ? __ldg(gemm_.gather.sources + tile_.k_begin + row) : 0;
  }

  const PkGemm& gemm_;
  const Tile& tile_;
  int first_row_;
  int fetched_[kAhead] = {};
};

// A transposed weight gradient gathers nothing. Its operands were quantized along their columns, and the
// quantizer has already gathered them.
struct NoGatherer {
  __device__ NoGatherer(const PkGemm&, const Tile&, int, Sources&) {}

  template <class Stage>
  __device__ void load(Stage&, int) {}
};

template <class Format, int kWarps>
using Gatherer =
    std::conditional_t<Format::kProduct == PK_TRANSPOSED_WEIGHT_GRADIENT, NoGatherer,
                       std::conditional_t<Format::kProduct == PK_WEIGHT_GRADIENT, KGatherer<Format, kWarps>,
                                          RowGatherer<Format, kWarps>>>;

}  // namespace prime_kernels::gemm::sm90
