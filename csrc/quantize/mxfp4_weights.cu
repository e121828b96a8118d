// Quantizes weights to MXFP4. As for MXFP8, a thread block takes a square of 128 x 128 values at a time (see
// mxfp8_square.cuh), and each lane holds one block. src/format/mxfp4.rs does the same on the CPU.
#include "common/launch.cuh"
#include "common/mxfp4.cuh"
#include "quantize/shared_square.cuh"

namespace prime_kernels::mxfp4 {
namespace {

using namespace mxfp8;

// Returns the smallest scale that brings an amax, given as FP32 bits, within E2M1's largest value of 6.
__device__ __forceinline__ uint32_t scale_for(uint32_t bits) {
  if (bits >= 0x7F800000u) return e8m0::kNan;
  // 6 is 1.5 * 2^2. The addition carries into the exponent if the significand is above 1.5.
  return max((bits + 0x3FFFFFu) >> 23, 2u) - 2;
}

__device__ __forceinline__ uint4 encode(const Block& block, uint32_t scale) {
  if (scale == e8m0::kNan) return {};
  const float factor = e8m0::encode_factor(scale);
  float values[kBlock];
#pragma unroll
  for (int i = 0; i < kBlockPairs; ++i) {
    values[2 * i] = __fmul_rn(bf16x2::low(block.pairs[i]), factor);
    values[2 * i + 1] = __fmul_rn(bf16x2::high(block.pairs[i]), factor);
  }
  return {e2m1::encode(values), e2m1::encode(values + 8), e2m1::encode(values + 16),
          e2m1::encode(values + 24)};
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void quantize_weights(
    const __grid_constant__ PkMxfp8Operand tensor) {
  __shared__ Square square;
  if (tensor.only_if && !*tensor.only_if) return;
  for_each_square(tensor, [&](const Place& at, bool) {
    square.load(tensor, at.band, at.column);
    const int blocks = tensor.width / kBlock, block = at.column / kBlock + own_block();
#pragma unroll 1
    for (int row = threadIdx.x / kSpanBlocks; row < kSide; row += kThreads / kSpanBlocks) {
      // The square is zero past the matrix's edges, which gives the padding scales of zero.
      const Block values = square.read(row, false);
      const uint32_t scale =
          scale_for(__float_as_uint(bf16x2::largest_magnitude<bf16x2::Nan::kKeep>(values.pairs)));
      at.along_rows(tensor).store_scale(row, scale);
      if (row < at.band.rows && block < blocks)
        static_cast<uint4*>(tensor.along_rows.data)[int64_t(at.band.first_row + row) * blocks + block] =
            encode(values, scale);
    }
  });
}

}  // namespace
}  // namespace prime_kernels::mxfp4

int pk_quantize_mxfp4_weights(const PkMxfp8Operand* tensor, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return launch<mxfp4::quantize_weights>({grid, mxfp8::kThreads}, stream, *tensor);
}
