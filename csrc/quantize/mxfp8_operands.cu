// MXFP8 GEMM operands. A thread block reads 128 x 128 values once, into shared memory, and quantizes them
// along their rows, their columns or both. Either way they own one whole tile of scales, padding included.
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "common/nvfp4.cuh"
#include "quantize/mxfp8_slabs.cuh"

namespace prime_kernels::mxfp8 {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kSide = kSpan;
constexpr int kChunkValues = 8;
static_assert(kSide == scale_layout::kTileRows);

// The rows of the source that one row of scale tiles stands for.
struct Band {
  int first_row;
  int rows;
  int live_rows;
  // The transposed form is a stack of matrices. Here the band starts at `position` in each row of `matrix`.
  int matrix;
  int position;
};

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

// Where the square goes, in one of the two forms.
struct Target : SpanTarget {
  int rows;         // to write
  int length;       // to write, of each row
  int live_length;  // the rest is padding
};

constexpr int kTeams = kThreads / kSlabThreads;

template <bool kIsColumn>
__device__ __forceinline__ void quantize_rows(Square& square, const Target& target,
                                              const PkMxfp8Recipe& recipe, bool valid, bool in_slabs) {
  __shared__ SlabTop tops[kTeams];
  const int team = warp_index() * kWarpSize / kSlabThreads;
#pragma unroll 1
  for (int turn = 0; turn < kSide / kSlabRows / kTeams; ++turn) {
    const int row = (turn * kThreads + threadIdx.x) / kSpanBlocks;
    const bool live = row < target.rows && own_block() * kBlock < target.live_length;
    const BlockQuantizer quantizer(square.read(row, kIsColumn), recipe.inf_is_nan);
    const BlockCodes codes =
        in_slabs && recipe.rebase != PK_REBASE_NEVER
            ? quantizer.in_slab(tops[team].find(quantizer.scale(), team, turn), live, recipe.rebase)
            : quantizer.in_span(recipe.rebase);
    target.store_codes(row, codes, row < target.rows ? target.length / kBlock : 0);
    target.store_scale(row, !valid ? e8m0::kNan : live ? codes.scale : 0);
  }
}

__device__ __forceinline__ Band band_of_activations(const PkGroups& groups, const GroupTable& table,
                                                    int scale_row) {
  if (scale_row < table.used_scale_rows()) {
    const RowRange rest = table.rest_of_group(scale_row);
    return {rest.begin, rest.size(), rest.size(), 0, scale_row};
  }
  // There are enough unused tiles of scales to also cover, and zero, the rows past the last group.
  const int first_row = table.live_rows() + scale_row - table.used_scale_rows();
  return {first_row, groups.rows - first_row, 0, 0, scale_row};
}

__device__ __forceinline__ Band band_of_weights(int rows, int scale_row) {
  const int expert = scale_row / scale_layout::padded_rows(rows),
            row = scale_row % scale_layout::padded_rows(rows);
  return {expert * rows + row, rows - row, rows - row, expert, row};
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void quantize_operand(
    const __grid_constant__ PkMxfp8Operand tensor, const __grid_constant__ PkMxfp8Recipe recipe) {
  __shared__ Square square;
  __shared__ GroupTable table;
  const bool grouped = tensor.groups.ends != nullptr;
  if (grouped) table.build(tensor.groups);
  const bool valid = !grouped || table.valid();
  const uint32_t across = ceil_div(tensor.width, kSide), down = tensor.scale_rows / kSide;

  for (uint32_t turn = blockIdx.x; turn < across * down; turn += gridDim.x) {
    // A gather goes down one span of the tokens at a time, which stays in L2 for all the copies of each.
    const uint32_t index = tensor.gather.sources ? turn % down * across + turn / down : turn;
    const int scale_row = index / across * kSide, column = index % across * kSide,
              columns = tensor.width - column;
    const Band band = grouped ? band_of_activations(tensor.groups, table, scale_row)
                              : band_of_weights(tensor.groups.rows, scale_row);
    tensor.nvfp4.data ? square.dequantize(tensor, band, column) : square.load(tensor, band, column);
    if (const PkOperand& out = tensor.along_rows; out.block_scales) {
      const int pitch = ceil_div(tensor.width, kBlock) * kBlock;
      const Target target{{static_cast<uint8_t*>(out.data) + int64_t(band.first_row) * pitch + column,
                           out.block_scales + int64_t(index) * scale_layout::kTileBytes, pitch},
                          band.rows,
                          pitch - column,
                          columns};
      // A row of activations must not depend on its neighbours.
      quantize_rows<false>(square, target, recipe, valid, tensor.are_weights);
    }
    if (const PkOperand& out = tensor.along_columns; out.block_scales) {
      const int pitch = tensor.transposed_width;
      const int64_t scale_tile =
          int64_t(band.matrix * across + column / kSide) * ceil_div(pitch, kSide) + band.position / kSide;
      const Target target{{static_cast<uint8_t*>(out.data) +
                               int64_t(band.matrix * tensor.width + column) * pitch + band.position,
                           out.block_scales + scale_tile * scale_layout::kTileBytes, pitch},
                          columns,
                          pitch - band.position,
                          band.live_rows};
      quantize_rows<true>(square, target, recipe, valid, true);
    }
    __syncthreads();
  }
}

}  // namespace
}  // namespace prime_kernels::mxfp8

int pk_quantize_mxfp8_operand(const PkMxfp8Operand* tensor, PkMxfp8Recipe recipe, int32_t grid,
                              void* stream) {
  using namespace prime_kernels;
  return launch<mxfp8::quantize_operand>({grid, mxfp8::kThreads}, stream, *tensor, recipe);
}
