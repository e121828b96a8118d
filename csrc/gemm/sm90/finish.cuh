// What becomes of a tile's result, a box of 64 x 64 BF16 values from each multiplier at a time.
//
//   kTeamSize   the multipliers that read one another's boxes
//   place       may move the multipliers' columns
//   fill        writes the rows of its outputs that no tile covers
//   prefetch    runs in the loader, with the number of stages still to load
//   take        uses the pieces' first box, which `stage` transposes into shared memory, for TMA if asked
#pragma once

#include "gemm/sm90/tiling.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::gemm::sm90 {

// A box is 4 pieces of 16 rows, and a lane holds 4 BF16 pairs of each. Pair i is of two rows, in column
// 8 (i % 2) + lane / 4 of the warp's 16.
constexpr int kBoxPieces = kBoxLines / 16;
using Pieces = uint32_t[kRows / 16][4];
using Boxes = uint4[kMultipliers][kBoxChunks];

__device__ __forceinline__ bool is_store_issuer() { return threadIdx.x % kWarpgroupSize == 0; }

// Writes the result as it is.
class Store {
 public:
  static constexpr PkFinish kName = PK_STORE;
  static constexpr int kTeamSize = 1;
  static constexpr bool kIsHeavy = false;

  static __device__ void place(const PkGemm&, Tile&) {}
  static __device__ void fill(const PkGemm&, const UncoveredRows&) {}
  static __device__ void prefetch(const PkGemm&, const Tile&, int) {}
  static __device__ bool has_work(const PkGemm&, const Tile&, int) { return true; }

  __device__ Store(const PkGemm& gemm, const PkGemmMaps& maps, const Tile& tile, int multiplier)
      : gemm_(gemm), maps_(maps), tile_(tile), multiplier_(multiplier) {}

  template <class Stage>
  __device__ __forceinline__ void take(Pieces&, int first, Stage stage) const {
    store(stage(true), maps_.out, first);
  }

 protected:
  __device__ __forceinline__ void store(const Boxes& boxes, const PkTensorMap& map, int first) const {
    if (!is_store_issuer()) return;
    tma::store(boxes[multiplier_], map,
               tma::ragged(tile_.column_of(multiplier_), tile_.out_row + first, tile_.rows - first));
  }

  // Eight lanes share a line of a box.
  static __device__ int chunk() { return threadIdx.x % kLineChunks; }

  const PkGemm& gemm_;
  const PkGemmMaps& maps_;
  const Tile& tile_;
  int multiplier_;
};

// The kernel writes the sums from its registers, and makes no box.
struct KeepSums : Store {
  static constexpr PkFinish kName = PK_KEEP_SUMS;
};

// Under a gate, one multiplier takes 64 columns of the gate and the other the same 64 of the other half,
// whose width is a multiple of that. The result itself is stored only if it is wanted.
class Activate : public Store {
 public:
  static constexpr PkFinish kName = PK_ACTIVATE;
  static constexpr int kTeamSize = kMultipliers;
  static constexpr bool kIsHeavy = true;

  static __device__ void place(const PkGemm& gemm, Tile& tile) {
    if (!moe::is_gated(gemm.step.kind)) return;
    tile.column /= 2;
    tile.column_step = gemm.step.width;
  }

  static __device__ void fill(const PkGemm& gemm, const UncoveredRows& rows) {
    moe::fill_uncovered(gemm.step, rows);
  }

  static __device__ bool has_work(const PkGemm& gemm, const Tile& tile, int) {
    return uniform(tile.column) < gemm.step.width;
  }

  __device__ Activate(const PkGemm& gemm, const PkGemmMaps& maps, const Tile& tile, int multiplier)
      : Store(gemm, maps, tile, multiplier),
        column_(tile.column_of(moe::is_gated(gemm.step.kind) ? 0 : multiplier) + chunk() * kChunkValues),
        bias_(moe::GateAndUp::bias(gemm.step, tile.group, min(column_, gemm.step.width - kChunkValues))) {}

  template <class Stage>
  __device__ __forceinline__ void take(Pieces&, int first, Stage stage) const {
    const Boxes& boxes = stage(gemm_.out);
    if (gemm_.out) store(boxes, maps_.out, first);
    const PkActivationStep& step = gemm_.step;
    const int rows = column_ < step.width ? tile_.rows - first : 0, first_row = tile_.row + first;
    moe::with_activation<PK_OF_EXPERTS>(step.kind, [&]<PkActivationKind kKind>() {
      constexpr bool kGated = moe::is_gated(kKind);
      constexpr int kThreads = (kGated ? kMultipliers : 1) * kWarpgroupSize;
#pragma unroll
      for (int i = 0; i < kBoxLines; i += kThreads / kLineChunks) {
        const int line = i + threadIdx.x % kThreads / kLineChunks, index = swizzled(line, chunk());
        const moe::GateAndUp hidden{moe::Vector::of(boxes[kGated ? 0 : multiplier_][index]),
                                    moe::Vector::of(boxes[1][index])};
        const moe::Vector activated = moe::activate<kKind>(hidden, bias_);
        if (line < rows) activated.store(step.out, int64_t(first_row + line) * step.width + column_);
      }
    });
  }

 private:
  int column_;
  moe::GateAndUp bias_;
};

class Differentiate : public Store {
 public:
  static constexpr PkFinish kName = PK_DIFFERENTIATE;
  static constexpr bool kIsHeavy = true;

  static __device__ void fill(const PkGemm& gemm, const UncoveredRows& rows) {
    moe::fill_uncovered(gemm.step, rows);
  }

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

  static __device__ bool has_work(const PkGemm& gemm, const Tile& tile, int multiplier) {
    return uniform(tile.column_of(multiplier)) < gemm.step.width;
  }

  __device__ Differentiate(const PkGemm& gemm, const PkGemmMaps& maps, const Tile& tile, int multiplier)
      : Store(gemm, maps, tile, multiplier),
        column_(tile.column_of(multiplier) + chunk() * kChunkValues),
        bias_(moe::GateAndUp::bias(gemm.step, tile.group, readable_column())) {}

  template <class Stage>
  __device__ __forceinline__ void take(Pieces&, int first, Stage stage) const {
    moe::Saved saved[kLines];
#pragma unroll
    for (int i = 0; i < kLines; ++i) {
      saved[i] =
          moe::Saved::load(gemm_.step, tile_.row + min(first + line(i), tile_.rows - 1), readable_column());
    }
    const Boxes& boxes = stage(false);
    const int rows = column_ < gemm_.step.width ? tile_.rows - first : 0, first_row = tile_.row + first;
    moe::with_activation<PK_OF_EXPERTS>(gemm_.step.kind, [&]<PkActivationKind kKind>() {
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        const moe::Vector gradient = moe::Vector::of(boxes[multiplier_][swizzled(line(i), chunk())]);
        moe::differentiate<kKind>(gemm_.step, first_row + line(i), column_, line(i) < rows, gradient,
                                  saved[i], bias_);
      }
    });
  }

 private:
  static constexpr int kLines = kBoxChunks / kWarpgroupSize;

  static __device__ int line(int i) {
    return (i * kWarpgroupSize + threadIdx.x % kWarpgroupSize) / kLineChunks;
  }

  __device__ int readable_column() const { return min(column_, gemm_.step.width - kChunkValues); }

  int column_;
  moe::GateAndUp bias_;
};

}  // namespace prime_kernels::gemm::sm90
