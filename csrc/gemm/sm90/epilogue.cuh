// The epilogues of the wide kernel in kernel.cuh. The kernel rounds each tile to BF16 in shared memory, and
// stores the tile if the GEMM has an `out`. A FusedEpilogue then computes further outputs from the rounded
// tile. An Epilogue supplies:
//
//   place       may change which columns the consumers take
//   has_work    whether a consumer has any column within the output's width. If the first consumer has none,
//               the second must have none either
//   fill        writes the rows of the epilogue's outputs that no tile covers
//   prefetch    runs in the producer after each stage, and is told how many stages are left to load
//   kTeamSize   how many consumers read one another's boxes, and so must synchronize before `take`
//   take        processes 64 rows of the tile, from row `first` on
//
// An Epilogue that sets kTakesTiles has `take_tile` in place of `take`, and gets the whole tile at once. It
// may keep state in its `Shared`, which lies in shared memory.
#pragma once

#include "gemm/sm90/result.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::gemm::sm90 {

// The plain epilogue, which only stores the result. The others inherit its defaults.
struct Store {
  static constexpr PkEpilogueKind kName = PK_STORE;
  static constexpr bool kTakesTiles = false;

  struct Shared {
    __device__ void init() {}
  };

  static __device__ void place(const PkGemm&, Tile&) {}
  static __device__ bool has_work(const PkGemm&, const Tile&, int) { return true; }
  static __device__ void fill(const PkGemm&, const UncoveredRows&) {}
  static __device__ void prefetch(const PkGemm&, const Tile&, int) {}
};

// With this epilogue the kernel writes the accumulators to `gemm.partials` in FP32, straight from registers.
// No result passes through shared memory.
struct StorePartials : Store {
  static constexpr PkEpilogueKind kName = PK_STORE_PARTIALS;
};

class FusedEpilogue : public Store {
 public:
  static constexpr int kTeamSize = 1;

  static __device__ bool has_work(const PkGemm& gemm, const Tile& tile, int consumer) {
    return tile.column_of(consumer) < gemm.epilogue.width;
  }

  static __device__ void fill(const PkGemm& gemm, const UncoveredRows& rows) {
    moe::fill_uncovered(gemm.epilogue, rows);
  }

 protected:
  __device__ FusedEpilogue(const PkGemm& gemm, const Tile& tile, int consumer)
      : epilogue_(gemm.epilogue),
        thread_(consumer * kWarpgroupSize + fresh_thread_index() % kWarpgroupSize),
        consumer_(consumer),
        row_(tile.row),
        rows_(tile.rows),
        column_(tile.column_of(consumer)) {}

  // This thread's chunk of a row. Eight neighbouring lanes share each row of a box.
  __device__ int chunk() const { return thread_ % kSmemRowChunks; }

  const PkEpilogue& epilogue_;
  uint32_t thread_;
  int consumer_, row_, rows_, column_;
};

// Adds the bias and applies the experts' activation. If the activation is gated, one consumer takes 64
// columns of the gate projection and the other takes the same 64 of the up projection, so the width must be a
// multiple of 64.
class Activate : public FusedEpilogue {
 public:
  static constexpr PkEpilogueKind kName = PK_ACTIVATE;
  static constexpr int kTeamSize = kConsumers;

  static __device__ void place(const PkGemm& gemm, Tile& tile) {
    if (!moe::is_gated(gemm.epilogue.activation)) return;
    tile.column /= 2;
    tile.column_stride = gemm.epilogue.width;
  }

  static __device__ bool has_work(const PkGemm& gemm, const Tile& tile, int) {
    return FusedEpilogue::has_work(gemm, tile, 0);
  }

  __device__ Activate(const PkGemm& gemm, const Tile& tile, int consumer)
      : FusedEpilogue(gemm, tile, consumer) {
    column_ = (moe::is_gated(epilogue_.activation) ? tile.column : column_) + chunk() * kChunkValues;
    bias_ = moe::GateAndUp::bias(epilogue_, tile.group, moe::readable(epilogue_, column_));
  }

  __device__ __forceinline__ void take(const Boxes& boxes, int first) const {
    const int rows = column_ < epilogue_.width ? rows_ - first : 0;
    moe::with_activation<PK_OF_EXPERTS>(epilogue_.activation, [&]<PkActivationKind kKind>() {
      constexpr bool kGated = moe::is_gated(kKind);
      constexpr int kThreads = (kGated ? kConsumers : 1) * kWarpgroupSize;
#pragma unroll
      for (int i = 0; i < kBoxRows; i += kThreads / kSmemRowChunks) {
        const int smem_row = i + thread_ % kThreads / kSmemRowChunks, index = swizzled(smem_row, chunk());
        const moe::GateAndUp hidden{moe::Vector::of(boxes[kGated ? 0 : consumer_][index]),
                                    moe::Vector::of(boxes[1][index])};
        const moe::Vector activated = moe::activate<kKind>(epilogue_, hidden, bias_);
        if (smem_row < rows)
          activated.store(epilogue_.out, int64_t(row_ + first + smem_row) * epilogue_.width + column_);
      }
    });
  }

 private:
  moe::GateAndUp bias_;
};

// The activation's backward pass. It reads the GEMM's result as the gradient of the activation's output, and
// writes what abi/epilogue.h lists for PK_DIFFERENTIATE.
class Differentiate : public FusedEpilogue {
 public:
  static constexpr PkEpilogueKind kName = PK_DIFFERENTIATE;

  // Prefetches into L2 the saved tensors that `take` will read. The producer calls this after each stage, and
  // each of a tile's last kRows / 32 calls prefetches 32 rows.
  static __device__ __forceinline__ void prefetch(const PkGemm& gemm, const Tile& tile, int stages_left) {
    const PkEpilogue& epilogue = gemm.epilogue;
    const int row = kRows - (stages_left + 1) * kWarpSize + lane_index();
    if (row < 0 || row >= tile.rows) return;
    const auto prefetch_row = [&](const void* tensor, int width, int column) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const uint16_t*>(tensor) +
                                                    int64_t(tile.row + row) * width + column));
    };
#pragma unroll 1
    for (int column = tile.column; column < min(tile.column + kColumns, epilogue.width);
         column += kSmemRowValues) {
      prefetch_row(epilogue.hidden, moe::hidden_width(epilogue), column);
      if (moe::is_gated(epilogue.activation))
        prefetch_row(epilogue.hidden, moe::hidden_width(epilogue), epilogue.width + column);
      if (epilogue.used) prefetch_row(epilogue.used, epilogue.width, column);
    }
  }

  __device__ Differentiate(const PkGemm& gemm, const Tile& tile, int consumer)
      : FusedEpilogue(gemm, tile, consumer) {
    column_ += chunk() * kChunkValues, group_ = tile.group;
    fetch(0);
  }

  __device__ __forceinline__ void take(const Boxes& boxes, int first) {
    const int rows = column_ < epilogue_.width ? rows_ - first : 0;
    moe::with_activation<PK_OF_EXPERTS>(epilogue_.activation, [&]<PkActivationKind kKind>() {
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        const moe::Vector gradient = moe::Vector::of(boxes[consumer_][swizzled(smem_row(i), chunk())]);
        // The bias is read again for each row, because no registers are free to keep it in.
        const moe::GateAndUp bias =
            moe::GateAndUp::bias(epilogue_, group_, moe::readable(epilogue_, column_));
        moe::differentiate<kKind>(epilogue_, row_ + first + smem_row(i), column_, smem_row(i) < rows,
                                  gradient, saved_[i], bias);
      }
    });
    if (first + kBoxRows < rows_) fetch(first + kBoxRows);
  }

 private:
  static constexpr int kOwnRows = kBoxChunks / kWarpgroupSize;

  __device__ int smem_row(int i) const {
    return (i * kWarpgroupSize + thread_ % kWarpgroupSize) / kSmemRowChunks;
  }

  // Starts the loads of the saved tensors for all of this thread's rows of a box. If they were loaded row by
  // row, each use would wait for the load just before it.
  __device__ __forceinline__ void fetch(int first) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i)
      saved_[i] = moe::Saved::load(epilogue_, row_ + min(first + smem_row(i), rows_ - 1),
                                   moe::readable(epilogue_, column_));
  }

  int group_;
  moe::Saved saved_[kOwnRows];
};

}  // namespace prime_kernels::gemm::sm90
