// Converts between MXFP8 with row-major scales and BF16, FP16 or FP32. A row is a whole number of blocks, so
// the kernels treat a tensor as one flat array. Four lanes share each block.
#include "abi/quantize.h"
#include "common/launch.cuh"
#include "common/mxfp8.cuh"
#include "common/values.cuh"
#include "common/warp.cuh"

namespace prime_kernels::mxfp8 {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWordValues = 8;
constexpr int kBlockWords = kBlock / kWordValues;
constexpr int kWordsPerThread = PK_MXFP8_RUN_VALUES / kWordValues / kThreads;

__device__ __forceinline__ int64_t word_index(int i) {
  return (int64_t(blockIdx.x) * kWordsPerThread + i) * kThreads + threadIdx.x;
}

template <PkFloat kType>
__global__ __launch_bounds__(kThreads) void quantize_rows(const PkMxfp8Rows tensor) {
  const int64_t words = tensor.blocks * kBlockWords;
  using Run = Values<kType, kWordValues>;
  Run held[kWordsPerThread];
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    held[i] = Run::load(tensor.values, min(word_index(i), words - 1) * kWordValues);
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    float x[kWordValues];
    // Magnitudes compare in the same order as their bits, with NaN above Inf. The shift drops the sign.
    uint32_t largest = 0;
#pragma unroll
    for (int j = 0; j < kWordValues; ++j) {
      x[j] = held[i][j];
      largest = max(largest, __float_as_uint(x[j]) << 1);
    }
    const uint32_t scale = e8m0::for_largest(largest_among_lanes<kBlockWords>(largest) >> 1);
    const float factor = e8m0::encode_factor(scale);
    const int64_t word = word_index(i);
    if (word >= words) continue;
    static_cast<uint2*>(tensor.codes)[word] = {e4m3::encode_scaled(x, factor),
                                               e4m3::encode_scaled(x + 4, factor)};
    if (word % kBlockWords == 0) tensor.scales[word / kBlockWords] = scale;
  }
}

template <PkFloat kType>
__global__ __launch_bounds__(kThreads) void dequantize_rows(const PkMxfp8Rows tensor) {
  const int64_t words = tensor.blocks * kBlockWords;
  uint2 codes[kWordsPerThread];
  uint32_t scales[kWordsPerThread];
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    const uint64_t word = min(word_index(i), words - 1);
    codes[i] = static_cast<const uint2*>(tensor.codes)[word];
    scales[i] = tensor.scales[word / kBlockWords];
  }
#pragma unroll
  for (int i = 0; i < kWordsPerThread; ++i) {
    const float scale = e8m0::decode(scales[i]);
    float values[kWordValues];
#pragma unroll
    for (int j = 0; j < kWordValues; j += 2) {
      const uint32_t pair = e4m3::to_bf16_pair((j < 4 ? codes[i].x : codes[i].y) >> j % 4 * 8);
      values[j] = __fmul_rn(bf16x2::low(pair), scale);
      values[j + 1] = __fmul_rn(bf16x2::high(pair), scale);
    }
    if (word_index(i) < words)
      Values<kType, kWordValues>::round(values).store(tensor.values, word_index(i) * kWordValues);
  }
}

}  // namespace
}  // namespace prime_kernels::mxfp8

int pk_quantize_mxfp8_rows(const PkMxfp8Rows* tensor, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return dispatch<PK_WIDE_FLOATS>(tensor->value_type, [&]<PkFloat kType>() {
    return launch<mxfp8::quantize_rows<kType>>({grid, mxfp8::kThreads}, stream, *tensor);
  });
}

int pk_dequantize_mxfp8_rows(const PkMxfp8Rows* tensor, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return dispatch<PK_WIDE_FLOATS>(tensor->value_type, [&]<PkFloat kType>() {
    return launch<mxfp8::dequantize_rows<kType>>({grid, mxfp8::kThreads}, stream, *tensor);
  });
}
