// Makes an MXFP8 operand's form along columns from its form along rows, for Hopper's FP8 tensor cores. Scales
// are powers of two, so a value keeps its mantissa and is not rounded a second time, unless it is so small
// under its new scale that it becomes subnormal. A square is held in shared memory as FP16, because one
// instruction converts between E4M3 and FP16 in either direction.
#include "common/launch.cuh"
#include "quantize/mxfp8_square.cuh"

namespace prime_kernels::mxfp8 {
namespace {

// In shared memory, the values are scaled so that the square's largest scale becomes 2^kHeadroom. This is the
// largest power of two that keeps the code 448 finite in FP16.
constexpr int kHeadroom = 7;
constexpr int kLargestExponent = 15;

__device__ __forceinline__ __half2 half_pair(uint32_t bits) { return reinterpret_cast<const __half2&>(bits); }

__device__ __forceinline__ __half2 power_of_two(int exponent) {
  return __float2half2_rn(__uint_as_float(max(exponent + 127, 0) << 23));
}

class HalfSquare {
 public:
  // Loads a square, and returns its largest scale byte, ignoring NaN. Values past the live rows or the width
  // become zero.
  __device__ __forceinline__ int load(const PkMxfp8Operand& tensor, const Place& at) {
    constexpr int kPassRows = kThreads / kSpanBlocks, kPasses = kSide / kPassRows;
    const int column = at.column + own_block() * kBlock, first = threadIdx.x / kSpanBlocks;
    int sources[kPasses];
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = first + i * kPassRows;
      const bool live = row < at.band.live_rows && column < tensor.width;
      sources[i] = live ? source_row(tensor.gather, at.band.first_row + row) : -1;
    }
    uint4 codes[kPasses][2] = {};
    uint32_t scales[kPasses] = {};
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (sources[i] < 0) continue;
      const auto* source = reinterpret_cast<const uint4*>(
          static_cast<const uint8_t*>(tensor.along_rows.data) + int64_t(sources[i]) * tensor.width + column);
      codes[i][0] = __ldg(source), codes[i][1] = __ldg(source + 1);
      const int scale_row = tensor.gather.sources ? sources[i] : at.band.position + first + i * kPassRows;
      scales[i] =
          __ldg(tensor.along_rows.block_scales + scale_layout::row_offset(scale_row, tensor.width / kBlock) +
                scale_layout::block_offset(column / kBlock));
    }
    const int top = largest(scales);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const __half2 factor =
          scales[i] == e8m0::kNan ? half_pair(bf16x2::kNan) : power_of_two(kHeadroom + int(scales[i]) - top);
      Block block;
#pragma unroll
      for (int j = 0; j < kBlockPairs; ++j) {
        const uint32_t word = (&codes[i][j / 8].x)[j / 2 % 4];
        const __half2 pair = __hmul2_rn(e4m3::to_half_pair(word >> j % 2 * 16), factor);
        block.pairs[j] = reinterpret_cast<const uint32_t&>(pair);
      }
      block.write_row(first + i * kPassRows, [&](int row, int chunk) { return &chunks_[row][chunk]; });
    }
    __syncthreads();
    return top;
  }

  __device__ __forceinline__ Block read_column(int column) {
    Block block;
    block.read_column(column, [&](int row, int chunk) { return &chunks_[row][chunk]; });
    return block;
  }

 private:
  template <int kCount>
  __device__ __forceinline__ int largest(const uint32_t (&scales)[kCount]) {
    uint32_t top = 0;
#pragma unroll
    for (uint32_t scale : scales) top = max(top, scale == e8m0::kNan ? 0 : scale);
    top = __reduce_max_sync(kWholeWarp, top);
    if (lane_index() == 0) tops_[threadIdx.x / kWarpSize] = top;
    __syncthreads();
    return __reduce_max_sync(kWholeWarp, tops_[lane_index() % (kThreads / kWarpSize)]);
  }

  uint4 chunks_[kSide][kSpanChunks];
  uint32_t tops_[kThreads / kWarpSize];
};

// Quantizes a lane's block of a column. All four blocks of the span get one scale. That scale is the slab's
// largest if the span's own is within a factor of 2^kSlabReach of it, and otherwise the span's own.
template <class FindSlabTop>
__device__ __forceinline__ BlockCodes encode(const Block& block, int square_top, FindSlabTop slab_top) {
  __half2 most = __habs2(half_pair(block.pairs[0]));
#pragma unroll
  for (int i = 1; i < kBlockPairs; ++i) most = __hmax2_nan(most, __habs2(half_pair(block.pairs[i])));
  const uint32_t largest =
      largest_among_lanes<kSpanBlocks>(__float_as_uint(fabsf(__half2float(__hmax_nan(most.x, most.y)))));
  const int relative = e8m0::for_largest(largest), unit = square_top - kHeadroom;
  // `relative` is the span's scale for the FP16 values as they are, and `unit` is the scale byte that turns
  // those values into the real ones. The relative scale is kept to at least 2^-kLargestExponent. A smaller
  // one would preserve no more of the FP16 values, and its reciprocal, `factor`, would overflow FP16.
  const int span_scale =
      relative == e8m0::kNan ? e8m0::kNan : max(unit + max(relative - 127, -kLargestExponent), 0);
  const int top = slab_top(span_scale);
  BlockCodes result{
      .scale = uint32_t(largest == 0 || top - span_scale <= kSlabReach ? max(top, span_scale) : span_scale)};
  const __half2 factor = power_of_two(unit - int(result.scale));
#pragma unroll
  for (int i = 0; i < kBlockPairs; i += 2) {
    result.words[i / 2] =
        BlockCodes::joined(e4m3::encode_half_pair(__hmul2_rn(half_pair(block.pairs[i]), factor)),
                           e4m3::encode_half_pair(__hmul2_rn(half_pair(block.pairs[i + 1]), factor)));
  }
  return result;
}

__global__ __launch_bounds__(kThreads, 5) void transpose_rows(const __grid_constant__ PkMxfp8Operand tensor) {
  __shared__ HalfSquare square;
  for_each_square(tensor, [&](const Place& at, bool valid) {
    const int top = square.load(tensor, at);
    write_square(at.along_columns(tensor), valid, [&](int column, bool, auto slab_top) {
      return encode(square.read_column(column), top, slab_top);
    });
  });
}

}  // namespace
}  // namespace prime_kernels::mxfp8

int pk_transpose_mxfp8_rows(const PkMxfp8Operand* tensor, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return launch<mxfp8::transpose_rows>({grid, mxfp8::kThreads}, stream, *tensor);
}
