// For the Formats whose stage is one span. Each sums the span's products apart, and then adds that sum times
// the scales of its row and its column.
#pragma once

#include "common/fp8_block.cuh"
#include "gemm/narrow/decoding.cuh"

namespace prime_kernels::gemm::narrow {

// The scale word of each of a lane's two columns.
template <class Stage>
__device__ __forceinline__ uint2 column_scales(const Stage& stage, Piece<Stage> piece) {
  const auto word = [&](int lower) { return *reinterpret_cast<const uint32_t*>(piece.scales(stage, lower)); };
  return {word(0), word(1)};
}

// The stage holds an FP32 factor for each row of A.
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

// Block FP8 weights on the BF16 tensor cores. A code times an FP32 scale is not exact in BF16, so the cores
// get the bare codes. A is in BF16. If it was block FP8, it is the bare codes too, and it has kept its
// scales.
template <class GpuType>
struct ExactFp8Block {
  static constexpr int kWeightBits = 8, kABits = 16, kBlock = mxfp8::kBlock;
  static constexpr bool kHasAScales = true, kPrepares = false, kHasTable = false;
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
