// The Finish of a dense layer: the bias and an activation with no gate, in BF16 or in NVFP4.
#pragma once

#include "gemm/sm90/finish.cuh"

namespace prime_kernels::gemm::sm90 {

class Pointwise : public Step {
 public:
  static constexpr PkFinish kName = PK_POINTWISE;

  __device__ Pointwise(const PkGemm& gemm, const Tile& tile, int multiplier) : Step(gemm, tile, multiplier) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      biases_[i] =
          step_.bias ? moe::Vector::load(step_.bias, moe::readable(step_, column(i))) : moe::Vector{};
  }

  __device__ __forceinline__ void take(const Boxes& boxes, int first) const {
    const int rows = rows_ - first, row = row_ + first + min(line(0), rows - 1);
    const uint32_t bound = quantizes() ? moe::BoundedRow::load_bound(step_, row) : 0;
    moe::Vector values[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      values[i] = moe::Vector::of(boxes[multiplier_][swizzled(line(i), chunk(i))]);
    moe::with_activation<PK_OF_DENSE>(step_.kind, [&]<PkActivationKind kKind>() {
#pragma unroll
      for (int i = 0; i < kVectors; ++i) values[i] = moe::activate<kKind>({values[i]}, {biases_[i]});
    });
    if (line(0) >= rows || column(0) >= step_.width) return;
    if (quantizes()) {
      const Sixteen blocks[] = {Sixteen::of(values[0].bits(), values[1].bits()),
                                Sixteen::of(values[2].bits(), values[3].bits())};
      return moe::BoundedRow(step_, row, bound).write(column(0), blocks);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (line(i) < rows) values[i].store(step_.out, int64_t(row + i * kPassLines) * step_.width + column(0));
    }
  }

 private:
  static constexpr int kVectors = kBoxChunks / kWarpgroupSize, kPassLines = kBoxLines / kVectors;

  __device__ bool quantizes() const { return step_.bounded.bounds; }

  // A thread quantizes two blocks of one line. In BF16, eight lanes write a whole line together.
  __device__ int line(int i) const {
    const int thread = thread_ % kWarpgroupSize;
    return quantizes() ? thread / 2 : i * kPassLines + thread / kLineChunks;
  }
  __device__ int chunk(int i) const { return quantizes() ? thread_ % 2 * kVectors + i : Step::chunk(); }
  __device__ int column(int i) const { return column_ + chunk(i) * kChunkValues; }

  moe::Vector biases_[kVectors];
};

}  // namespace prime_kernels::gemm::sm90
