// MXFP8 GEMM operands. A thread block reads a square once, into shared memory, and quantizes it along its
// rows, its columns or both.
#include "common/launch.cuh"
#include "common/nvfp4.cuh"
#include "quantize/mxfp8_square.cuh"

namespace prime_kernels::mxfp8 {
namespace {

constexpr int kChunkValues = 8;

class Square {
 public:
  // What lies past the live rows and the width becomes zero.
  __device__ __forceinline__ void load(const PkMxfp8Operand& tensor, const Band& band, int column) {
    const int chunk = threadIdx.x % kSpanChunks, rows = band.live_rows;
    column += chunk * kChunkValues;
    const int half = tensor.up ? tensor.groups.rows / 2 : 0,
              first_up = tensor.up ? half - band.position : kSide;
    const int first_row = band.first_row - band.matrix * half;
    // All source indices are read before the first is used, and before the first cp.async.
    int sources[kSide * kSpanChunks / kThreads];
#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kSpanChunks) {
      const int row = first + threadIdx.x / kSpanChunks;
      int& source = sources[first * kSpanChunks / kThreads];
      source = row < rows ? first_row + row - (row >= first_up ? half : 0) : 0;
      if (tensor.gather.sources && row < rows) source = __ldg(tensor.gather.sources + source);
    }
    if (tensor.gather.sources) {
#pragma unroll
      for (int& source : sources) source = clamped(tensor.gather, source);
    }
#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kSpanChunks) {
      const int row = first + threadIdx.x / kSpanChunks;
      const int64_t source = sources[first * kSpanChunks / kThreads];
      copy_or_zero(&chunks_[index(row, chunk)],
                   static_cast<const uint16_t*>(row >= first_up ? tensor.up : tensor.bf16) +
                       source * tensor.width + column,
                   row < rows && column < tensor.width);
    }
    wait_for_copies();
    __syncthreads();
  }

  // The same from NVFP4 weights, whose values are rounded to BF16 first. A thread takes two blocks at a time.
  __device__ __forceinline__ void dequantize(const PkMxfp8Operand& tensor, const Band& band, int column) {
    constexpr int kPartValues = 2 * nvfp4::kBlock, kParts = kSide / kPartValues,
                  kPasses = kSide * kParts / kThreads;
    const PkOperand& source = tensor.nvfp4;
    const int part = threadIdx.x % kParts;
    column += part * kPartValues;
    uint4 codes[kPasses] = {};
    uint32_t scales[kPasses] = {};
    float global_scales[kPasses] = {};
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = (i * kThreads + threadIdx.x) / kParts, own = band.position + row;
      if (row >= band.live_rows || column >= tensor.width) continue;
      codes[i] = __ldg(static_cast<const uint4*>(source.data) +
                       (int64_t(band.first_row + row) * tensor.width + column) / kPartValues);
      const int scale_row = band.matrix * scale_layout::padded_rows(tensor.groups.rows) + own;
      scales[i] = __ldg(reinterpret_cast<const uint16_t*>(
          source.block_scales + scale_layout::row_offset(scale_row, tensor.width / nvfp4::kBlock) +
          scale_layout::block_offset(column / nvfp4::kBlock)));
      global_scales[i] = nvfp4::weight_global_scale(source, band.matrix, own, tensor.groups.rows);
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t words[] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        chunks_[index((i * kThreads + threadIdx.x) / kParts, 4 * part + j)] =
            nvfp4::dequantize_word(words[j], scales[i] >> j / 2 * 8 & 0xFF, global_scales[i]);
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ Block read(int row, bool is_column) {
    const auto at = [&](int own_row, int chunk) { return chunks_ + own_row * kSpanChunks + chunk; };
    Block block;
    is_column ? block.read_column(row, at) : block.read_row(row, at);
    return block;
  }

 private:
  static __device__ int index(int row, int chunk) { return row * kSpanChunks + swizzled_chunk(row, chunk); }

  uint4 chunks_[kSide * kSpanChunks];
};

template <bool kIsColumn>
__device__ __forceinline__ void quantize_rows(Square& square, const Target& target,
                                              const PkMxfp8Recipe& recipe, bool valid, bool in_slabs) {
  write_square(target, valid, [&](int row, bool live, auto slab_top) {
    const BlockQuantizer quantizer(square.read(row, kIsColumn), recipe.inf_is_nan);
    return in_slabs && recipe.rebase != PK_REBASE_NEVER
               ? quantizer.in_slab(slab_top(quantizer.scale()), live, recipe.rebase)
               : quantizer.in_span(recipe.rebase);
  });
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void quantize_operand(
    const __grid_constant__ PkMxfp8Operand tensor, const __grid_constant__ PkMxfp8Recipe recipe) {
  __shared__ Square square;
  if (tensor.only_if && !*tensor.only_if) return;
  for_each_square(tensor, [&](const Place& at, bool valid) {
    tensor.nvfp4.data ? square.dequantize(tensor, at.band, at.column)
                      : square.load(tensor, at.band, at.column);
    // A row of activations must not depend on its neighbours.
    if (tensor.along_rows.block_scales)
      quantize_rows<false>(square, at.along_rows(tensor), recipe, valid, tensor.are_weights);
    if (tensor.along_columns.block_scales)
      quantize_rows<true>(square, at.along_columns(tensor), recipe, valid, true);
  });
}

}  // namespace
}  // namespace prime_kernels::mxfp8

int pk_quantize_mxfp8_operand(const PkMxfp8Operand* tensor, PkMxfp8Recipe recipe, int32_t grid,
                              void* stream) {
  using namespace prime_kernels;
  return launch<mxfp8::quantize_operand>({grid, mxfp8::kThreads}, stream, *tensor, recipe);
}
