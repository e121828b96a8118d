// The epilogue of a dense layer. It adds the bias, applies an activation that has no gate, and writes the
// result in BF16 or NVFP4.
#pragma once

#include "gemm/sm90/epilogue.cuh"

namespace prime_kernels::gemm::sm90 {

class Pointwise : public FusedEpilogue {
 public:
  static constexpr PkEpilogueKind kName = PK_POINTWISE;

  __device__ Pointwise(const PkGemm& gemm, const Tile& tile, int consumer)
      : FusedEpilogue(gemm, tile, consumer) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      biases_[i] = epilogue_.bias ? moe::Vector::load(epilogue_.bias, moe::readable(epilogue_, column(i)))
                                  : moe::Vector{};
  }

  __device__ __forceinline__ void take(const Boxes& boxes, int first) const {
    const int rows = rows_ - first, row = row_ + first + min(smem_row(0), rows - 1);
    const uint32_t bound = quantizes() ? moe::BoundedRow::load_bound(epilogue_, row) : 0;
    moe::Vector values[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i)
      values[i] = moe::Vector::of(boxes[consumer_][swizzled(smem_row(i), chunk(i))]);
    moe::with_activation<PK_OF_DENSE>(epilogue_.activation, [&]<PkActivationKind kKind>() {
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        values[i] = moe::activate<kKind>(epilogue_, {values[i]}, {biases_[i]});
    });
    if (smem_row(0) >= rows || column(0) >= epilogue_.width) return;
    if (quantizes()) {
      const Sixteen blocks[] = {Sixteen::of(values[0].bits(), values[1].bits()),
                                Sixteen::of(values[2].bits(), values[3].bits())};
      return moe::BoundedRow(epilogue_, row, bound).write(column(0), blocks);
    }
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if (smem_row(i) < rows)
        values[i].store(epilogue_.out, int64_t(row + i * kPassRows) * epilogue_.width + column(0));
    }
  }

 private:
  static constexpr int kVectors = kBoxChunks / kWarpgroupSize, kPassRows = kBoxRows / kVectors;

  __device__ bool quantizes() const { return epilogue_.bounded.bounds; }

  // The row and the chunk of a box that hold this thread's vector i. For NVFP4, a thread takes two whole
  // blocks of one row, which it can quantize alone. For BF16, eight lanes write a row of the box together.
  __device__ int smem_row(int i) const {
    const int thread = thread_ % kWarpgroupSize;
    return quantizes() ? thread / 2 : i * kPassRows + thread / kSmemRowChunks;
  }
  __device__ int chunk(int i) const {
    return quantizes() ? thread_ % 2 * kVectors + i : FusedEpilogue::chunk();
  }
  __device__ int column(int i) const { return column_ + chunk(i) * kChunkValues; }

  moe::Vector biases_[kVectors];
};

}  // namespace prime_kernels::gemm::sm90
