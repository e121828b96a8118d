// The Finish of a dense layer. With no gate, a lane needs no other's values, so it adds the bias and
// activates in its registers. The result itself is stored only if it is wanted.
#pragma once

#include "gemm/sm90/finish.cuh"

namespace prime_kernels::gemm::sm90 {

class Pointwise : public Store {
 public:
  static constexpr PkFinish kName = PK_POINTWISE;
  static constexpr bool kIsHeavy = true;

  static __device__ void fill(const PkGemm& gemm, const UncoveredRows& rows) {
    moe::fill_uncovered(gemm.step, rows);
  }

  static __device__ bool has_work(const PkGemm& gemm, const Tile& tile, int multiplier) {
    return uniform(tile.column_of(multiplier)) < gemm.columns;
  }

  __device__ Pointwise(const PkGemm& gemm, const PkGemmMaps& maps, const Tile& tile, int multiplier)
      : Store(gemm, maps, tile, multiplier) {
    const int column =
        tile.column_of(multiplier) + threadIdx.x % kWarpgroupSize / kWarpSize * 16 + lane_index() / 4;
    const auto* bias = static_cast<const uint16_t*>(gemm.step.bias);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      biases_[i] = bias && column + 8 * i < gemm.columns ? __ldg(bias + column + 8 * i) : 0;
  }

  template <class Stage>
  __device__ __forceinline__ void take(Pieces& pieces, int first, Stage stage) const {
    const PkActivationStep& step = gemm_.step;
    if (gemm_.out) store(stage(true), maps_.out, first);
    // A thread quantizes two blocks of one row.
    const int line = threadIdx.x % kWarpgroupSize / 2, row = tile_.row + min(first + line, tile_.rows - 1);
    const uint32_t bound = step.bounded.bounds ? moe::BoundedRow::load_bound(step, row) : 0;
    moe::with_activation<PK_OF_DENSE>(step.kind, [&]<PkActivationKind kKind>() {
#pragma unroll
      for (int i = 0; i < 4 * kBoxPieces; ++i) activate<kKind>(pieces[i / 4][i % 4], biases_[i % 2]);
    });
    const Boxes& boxes = stage(!step.bounded.bounds);
    if (!step.bounded.bounds) return store(boxes, maps_.activated, first);

    // `stage` counts on a store from each buffer.
    if (gemm_.out && is_store_issuer()) tma::commit_stores();
    const int chunk = threadIdx.x % 2 * 4, column = tile_.column_of(multiplier_) + chunk * kChunkValues;
    if (first + line >= tile_.rows || column >= step.width) return;
    Sixteen blocks[2];
#pragma unroll
    for (int i = 0; i < 2; ++i)
      blocks[i] = Sixteen::of(boxes[multiplier_][swizzled(line, chunk + 2 * i)],
                              boxes[multiplier_][swizzled(line, chunk + 2 * i + 1)]);
    moe::BoundedRow(step, row, bound).write(column, blocks);
  }

 private:
  template <PkActivationKind kKind>
  static __device__ __forceinline__ void activate(uint32_t& pair, uint32_t bias) {
    const auto activated = [&](float hidden) {
      return moe::evaluate<kKind>(__fadd_rn(hidden, bf16x2::low(bias)), 0.f).value;
    };
    // FP32 holds a sum of two BF16 values so well that rounding twice is rounding once.
    pair = kKind == PK_IDENTITY ? bf16x2::add(pair, bf16x2::broadcast(bias, 0))
                                : bf16x2::pack(activated(bf16x2::low(pair)), activated(bf16x2::high(pair)));
  }

  uint32_t biases_[2];
};

}  // namespace prime_kernels::gemm::sm90
