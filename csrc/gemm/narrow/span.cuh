// Shared code for the narrow Formats whose stage is one span, or 128 values of K. Such a Format sums each
// span's products separately, multiplies the sum by its row's and its column's factor, and adds it to the
// accumulators.
#pragma once

#include "common/fp8_block.cuh"
#include "gemm/narrow/decoding.cuh"

namespace prime_kernels::gemm::narrow {

// Returns the span's scale word for each of the lane's two columns: four MXFP8 scale bytes, or block FP8's
// FP32 scale.
template <class Stage>
__device__ __forceinline__ uint2 column_scales(const Stage& stage, Piece<Stage> piece) {
  const auto word = [&](int lower) { return *reinterpret_cast<const uint32_t*>(piece.scales(stage, lower)); };
  return {word(0), word(1)};
}

// Adds span * row factor * column factor to `acc`. The stage must hold an FP32 factor for each row of A.
template <int kAccs, class Stage>
__device__ __forceinline__ void add_span(float (&acc)[kAccs], const float (&span)[kAccs], Stage& stage,
                                         float2 columns) {
#pragma unroll
  for (int i = 0; i < kAccs; ++i) {
    const float2 rows =
        reinterpret_cast<const float2*>(stage.a_scales() + i / 4 * kRowMultiple)[lane_index() % 4];
    acc[i] =
        __fmaf_rn(span[i], __fmul_rn(i % 2 ? rows.y : rows.x, i / 2 % 2 ? columns.y : columns.x), acc[i]);
  }
}

// The Format for block FP8 weights on the BF16 tensor cores. A code times an FP32 scale is not exact in BF16,
// so the tensor cores multiply the unscaled codes, and the scales are applied to each span's sum. A arrives
// in BF16. If A was block FP8 too, those BF16 values are its unscaled codes, and its scales come separately.
template <class GpuType>
struct ExactFp8Block {
  static constexpr int kWeightBits = 8, kABits = 16, kBlock = mxfp8::kBlock;
  static constexpr bool kHasAScales = true, kPrepares = false;
  using Lookup = NoLookup;
  using Scaling = Unscaled;
  using Gpu = GpuType;

  template <int kPieces, int kAccs, class Stage>
  static __device__ __forceinline__ void multiply(float (&acc)[kPieces][kAccs], Stage& stage,
                                                  const Piece<Stage> (&pieces)[kPieces], int k) {
    float spans[kPieces][kAccs] = {};
    Decoding<ByteDecoder<fp8::Codec<PK_E4M3>>, Gpu>::multiply(spans, stage, pieces, k);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const uint2 scales = column_scales(stage, pieces[i]);
      add_span(acc[i], spans[i], stage, {__uint_as_float(scales.x), __uint_as_float(scales.y)});
    }
  }
};

}  // namespace prime_kernels::gemm::narrow
