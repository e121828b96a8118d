// What becomes of a tile's result. The kernel stores it if the GEMM has an `out`, and a Step makes more of
// it.
//
//   place       may move the multipliers' columns
//   has_work    whether a multiplier has any real column; the second has none if the first has none
//   fill        writes the rows of its outputs that no tile covers
//   prefetch    runs in the loader, with the number of stages still to load
//   kTeamSize   the multipliers that read one another's boxes
//   take        works on the 64 rows from `first` on
#pragma once

#include "gemm/sm90/result.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::gemm::sm90 {

struct Store {
  static constexpr PkFinish kName = PK_STORE;

  static __device__ void place(const PkGemm&, Tile&) {}
  static __device__ bool has_work(const PkGemm&, const Tile&, int) { return true; }
  static __device__ void fill(const PkGemm&, const UncoveredRows&) {}
  static __device__ void prefetch(const PkGemm&, const Tile&, int) {}
};

// The kernel writes the sums from its registers, and makes no result.
struct KeepSums : Store {
  static constexpr PkFinish kName = PK_KEEP_SUMS;
};

class Step : public Store {
 public:
  static constexpr int kTeamSize = 1;

  static __device__ bool has_work(const PkGemm& gemm, const Tile& tile, int multiplier) {
    return tile.column_of(multiplier) < gemm.step.width;
  }

  static __device__ void fill(const PkGemm& gemm, const UncoveredRows& rows) {
    moe::fill_uncovered(gemm.step, rows);
  }

 protected:
  __device__ Step(const PkGemm& gemm, const Tile& tile, int multiplier)
      : step_(gemm.step),
        multiplier_(multiplier),
        row_(tile.row),
        rows_(tile.rows),
        column_(tile.column_of(multiplier)) {}

  // Eight lanes share a line of a box.
  __device__ int chunk() const { return thread_ % kLineChunks; }

  const PkActivationStep& step_;
  uint32_t thread_ = fresh_thread_index();
  int multiplier_, row_, rows_, column_;
};

// Under a gate, one multiplier takes 64 columns of the gate and the other the same 64 of the other half,
// whose width is a multiple of that.
class Activate : public Step {
 public:
  static constexpr PkFinish kName = PK_ACTIVATE;
  static constexpr int kTeamSize = kMultipliers;

  static __device__ void place(const PkGemm& gemm, Tile& tile) {
    if (!moe::is_gated(gemm.step.kind)) return;
    tile.column /= 2;
    tile.column_step = gemm.step.width;
  }

  static __device__ bool has_work(const PkGemm& gemm, const Tile& tile, int) {
    return Step::has_work(gemm, tile, 0);
  }

  __device__ Activate(const PkGemm& gemm, const Tile& tile, int multiplier) : Step(gemm, tile, multiplier) {
    column_ = (moe::is_gated(step_.kind) ? tile.column : column_) + chunk() * kChunkValues;
    bias_ = moe::GateAndUp::bias(step_, tile.group, moe::readable(step_, column_));
  }

  __device__ __forceinline__ void take(const Boxes& boxes, int first) const {
    const int rows = column_ < step_.width ? rows_ - first : 0;
    moe::with_activation<PK_OF_EXPERTS>(step_.kind, [&]<PkActivationKind kKind>() {
      constexpr bool kGated = moe::is_gated(kKind);
      constexpr int kThreads = (kGated ? kMultipliers : 1) * kWarpgroupSize;
#pragma unroll
      for (int i = 0; i < kBoxLines; i += kThreads / kLineChunks) {
        const int line = i + thread_ % kThreads / kLineChunks, index = swizzled(line, chunk());
        const moe::GateAndUp hidden{moe::Vector::of(boxes[kGated ? 0 : multiplier_][index]),
                                    moe::Vector::of(boxes[1][index])};
        const moe::Vector activated = moe::activate<kKind>(hidden, bias_);
        if (line < rows) activated.store(step_.out, int64_t(row_ + first + line) * step_.width + column_);
      }
    });
  }

 private:
  moe::GateAndUp bias_;
};

class Differentiate : public Step {
 public:
  static constexpr PkFinish kName = PK_DIFFERENTIATE;

  // Brings what `take` will read into L2: 32 rows with each of the last stages.
  static __device__ __forceinline__ void prefetch(const PkGemm& gemm, const Tile& tile, int stages_left) {
    const PkActivationStep& step = gemm.step;
    const int row = kRows - (stages_left + 1) * kWarpSize + lane_index();
    if (row < 0 || row >= tile.rows) return;
    const auto prefetch_line = [&](const void* tensor, int width, int column) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const uint16_t*>(tensor) +
                                                    int64_t(tile.row + row) * width + column));
    };
#pragma unroll 1
    for (int column = tile.column; column < min(tile.column + kColumns, step.width); column += kLineValues) {
      prefetch_line(step.hidden, moe::hidden_width(step), column);
      if (moe::is_gated(step.kind)) prefetch_line(step.hidden, moe::hidden_width(step), step.width + column);
      if (step.used) prefetch_line(step.used, step.width, column);
    }
  }

  __device__ Differentiate(const PkGemm& gemm, const Tile& tile, int multiplier)
      : Step(gemm, tile, multiplier) {
    column_ += chunk() * kChunkValues;
    bias_ = moe::GateAndUp::bias(step_, tile.group, moe::readable(step_, column_));
#pragma unroll
    for (int i = 0; i < kLines; ++i) fetch(0, i);
  }

  __device__ __forceinline__ void take(const Boxes& boxes, int first) {
    const int rows = column_ < step_.width ? rows_ - first : 0;
    moe::with_activation<PK_OF_EXPERTS>(step_.kind, [&]<PkActivationKind kKind>() {
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        const moe::Vector gradient = moe::Vector::of(boxes[multiplier_][swizzled(line(i), chunk())]);
        moe::differentiate<kKind>(step_, row_ + first + line(i), column_, line(i) < rows, gradient, saved_[i],
                                  bias_);
        if (first + kBoxLines < rows_) fetch(first + kBoxLines, i);
      }
    });
  }

 private:
  static constexpr int kLines = kBoxChunks / kWarpgroupSize;

  __device__ int line(int i) const { return (i * kWarpgroupSize + thread_ % kWarpgroupSize) / kLineChunks; }

  // A box ahead of its use.
  __device__ __forceinline__ void fetch(int first, int i) {
    saved_[i] =
        moe::Saved::load(step_, row_ + min(first + line(i), rows_ - 1), moe::readable(step_, column_));
  }

  moe::GateAndUp bias_;
  moe::Saved saved_[kLines];
};

}  // namespace prime_kernels::gemm::sm90
