// A tile's result in shared memory, rounded to BF16. The consumers write the whole result at once, and the
// scheduler warp stores it by TMA while they run the next tile's mainloop. Only the first
// Format::kResultBoxes runs of 64 rows have shared memory of their own. The remaining rows borrow a stage of
// the ring, which the producers leave empty after each tile.
#pragma once

#include "gemm/low_rank.cuh"
#include "gemm/sm90/tiling.cuh"

namespace prime_kernels::gemm::sm90 {

// 64 rows of the result, as one box of 64 columns for each consumer.
using Boxes = uint4[kConsumers][kBoxChunks];

template <class Format>
class Result {
  using Stage = typename Format::Stage;
  static constexpr int kBoxes = Format::kTileRows / kBoxRows, kOwnBoxes = Format::kResultBoxes;
  static_assert((kBoxes - kOwnBoxes) * sizeof(Boxes) <= sizeof(Stage));

 public:
  using OwnBoxes = Boxes[kOwnBoxes];

  __device__ Result(OwnBoxes& own_boxes, Stage& stage)
      : own_(own_boxes), lent_(reinterpret_cast<Boxes*>(&stage)) {}

  __device__ __forceinline__ Boxes& boxes_of(uint32_t row) const {
    const int box = row / kBoxRows;
    return box < kOwnBoxes ? own_[box] : lent_[box - kOwnBoxes];
  }

  // Rounds and writes the `piece`th 16 columns of a consumer, from a product with swapped operands. stmatrix
  // transposes them back, 16 rows at a time. kStride and `first_row` are as in TileSlot::apply_scaling.
  template <int kStride = 16, int kAccs>
  __device__ __forceinline__ void write(const float (&acc)[kAccs], int consumer, int piece,
                                        int first_row = 0) const {
    const int lane = lane_index(),
              lane_chunk = swizzled(first_row + lane / 16 * 8 + lane % 8, 2 * piece + lane / 8 % 2);
#pragma unroll
    for (int first = 0; first < kAccs; first += 8) {
      const int row = first / 8 * kStride;
      const auto pair = [&](int i) { return bf16x2::pack(acc[first + 2 * i], acc[first + 2 * i + 1]); };
      asm volatile(
          "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
              shared_address(boxes_of(row)[consumer] + row % kBoxRows * kSmemRowChunks + lane_chunk)),
          "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
          : "memory");
    }
  }

  // Rounds and writes a warp's 16 rows of one box, from a product with unswapped operands.
  __device__ __forceinline__ void write_box(const float (&acc)[kColumns / 2], int box, int warp) const {
    const int lane = lane_index(), lane_chunk = swizzled(16 * warp + lane % 16, lane / 16);
    const uint4* first = boxes_of(box * kBoxRows)[0] + lane_chunk;
#pragma unroll
    for (int chunk = 0; chunk < kColumns / kChunkValues; chunk += 2) {
      const auto pair = [&](int i) {
        return bf16x2::pack(acc[4 * chunk + 2 * i], acc[4 * chunk + 2 * i + 1]);
      };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(
                       chunk_after(first, chunk / kSmemRowChunks * kBoxRows, chunk % kSmemRowChunks))),
                   "r"(pair(0)), "r"(pair(1)), "r"(pair(2)), "r"(pair(3))
                   : "memory");
    }
  }

  // Adds LoRA's product to the consumer's columns. The whole consumer warpgroup calls this after `write`, and
  // each of its warps takes one box.
  __device__ __forceinline__ void add_low_rank(const PkGemm& gemm, const Tile& tile, int consumer,
                                               int warp) const {
    static_assert(kBoxes <= kWarpgroupWarps && kBoxRows == kLowRankRows);
    // Waits for the whole warpgroup's writes. The epilogues pass `sync_warpgroups` the numbers below
    // kConsumers, so this uses the next ones.
    sync_warpgroups<1>(kConsumers + consumer);
    const int first = warp * kBoxRows;
    if (first >= tile.rows) return;
    uint4* box = boxes_of(first)[consumer];
#pragma unroll 1
    for (int column = 0; column < kConsumerColumns; column += kLowRankColumns) {
      gemm::add_low_rank(
          gemm, tile.group, tile.row + first, tile.rows - first, tile.column_of(consumer) + column,
          [&](int row, int chunk) -> uint4& { return box[swizzled(row, column / kChunkValues + chunk)]; });
    }
  }

  // Prefetches into L1 the start of each row that `add_low_rank` will read, because the tensor cores stand
  // idle while it runs. Both consumers call this before the mainloop.
  static __device__ __forceinline__ void prefetch_low_rank(const PkGemm& gemm, const Tile& tile,
                                                           int consumer) {
    const auto prefetch = [&](const void* matrix, int64_t row) {
      asm volatile(
          "prefetch.global.L1 [%0];" ::"l"(static_cast<const uint16_t*>(matrix) + row * gemm.low_rank.rank));
    };
    const int thread = fresh_thread_index() % kWarpgroupSize;
    prefetch(gemm.low_rank.inner, tile.row + min(consumer * kWarpgroupSize + thread, tile.rows - 1));
    prefetch(gemm.low_rank.outer,
             int64_t(tile.group) * gemm.columns +
                 min(tile.column_of(consumer) + thread % kConsumerColumns, gemm.columns - 1));
  }

  // Starts the TMA stores of the boxes of the first `consumers` consumers. A whole warp calls this function
  // and the two waits below.
  __device__ __forceinline__ void store(const PkTensorMap& map, const Tile& tile, int consumers) const {
    fence_for_async_readers();
    if (!is_elected()) return;
    // The boxes in the borrowed stage are stored first, so that the producers get that stage back sooner.
#pragma unroll 1
    for (int first = (kBoxes - 1) * kBoxRows; first >= 0; first -= kBoxRows) {
#pragma unroll
      for (int i = 0; i < kConsumers; ++i) {
        if (first < tile.rows && i < consumers)
          tma::store(boxes_of(first)[i], map,
                     tma::ragged(tile.column_of(i), tile.out_row + first, tile.rows - first));
      }
      tma::commit_stores();
    }
  }

  // These wait until the stores have read the borrowed stage, and until they have read the whole result.
  static __device__ __forceinline__ void wait_for_stage() { tma::wait_for_store_reads<kOwnBoxes>(); }
  static __device__ __forceinline__ void wait_for_all() { tma::wait_for_store_reads<0>(); }

 private:
  Boxes *own_, *lent_;
};

}  // namespace prime_kernels::gemm::sm90
