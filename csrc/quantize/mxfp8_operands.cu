// MXFP8 GEMM operands. A thread block reads 128 x 128 values once, into shared memory, and quantizes them
// along their rows, their columns or both. Either way they own one whole tile of scales, padding included.
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "quantize/mxfp8_blocks.cuh"

namespace prime_kernels::mxfp8 {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kSide = kSpan;
constexpr int kChunkValues = 8;
constexpr int kRowChunks = kSide / kChunkValues;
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
    const int chunk = threadIdx.x % kRowChunks, rows = band.live_rows;
    column += chunk * kChunkValues;
    const int half = tensor.up ? tensor.groups.rows / 2 : 0,
              first_up = tensor.up ? half - band.position : kSide;
    const int first_row = band.first_row - band.matrix * half;
    // All source indices are read before the first cp.async, which would delay any later read.
    int sources[kSide * kRowChunks / kThreads];
#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kRowChunks) {
      const int row = first + threadIdx.x / kRowChunks, own = first_row + row - (row >= first_up ? half : 0);
      sources[first * kRowChunks / kThreads] = row < rows ? source_row(tensor.gather, own) : 0;
    }
#pragma unroll
    for (int first = 0; first < kSide; first += kThreads / kRowChunks) {
      const int row = first + threadIdx.x / kRowChunks;
      const int64_t source = sources[first * kRowChunks / kThreads];
      copy_or_zero(&chunks_[index(row, chunk)],
                   static_cast<const uint16_t*>(row >= first_up ? tensor.up : tensor.bf16) +
                       source * tensor.width + column,
                   row < rows && column < tensor.width);
    }
    wait_for_copies();
    __syncthreads();
  }

  __device__ __forceinline__ Sixteen of_row(int row, int part) const {
    return Sixteen::of(chunks_[index(row, 2 * part)], chunks_[index(row, 2 * part + 1)]);
  }

  __device__ __forceinline__ Sixteen of_column(int column, int part) const {
    const uint16_t* first =
        reinterpret_cast<const uint16_t*>(&chunks_[index(part * Sixteen::kValues, column / kChunkValues)]) +
        column % kChunkValues;
    Sixteen values;
#pragma unroll
    for (int i = 0; i < Sixteen::kValues; i += 2) {
      values.pairs[i / 2] = __byte_perm(first[i * kSide], first[(i + 1) * kSide], 0x5410);
    }
    return values;
  }

 private:
  // This swizzle avoids bank conflicts both along rows and along columns.
  static __device__ int index(int row, int chunk) {
    return row * kRowChunks + (chunk ^ chunk / 8 ^ row / Sixteen::kValues);
  }

  uint4 chunks_[kSide * kRowChunks];
};

// Where the square goes, in one of the two forms.
struct Target {
  uint8_t* codes;
  uint8_t* scales;
  int pitch;
  int rows;         // to write
  int length;       // to write, of each row
  int live_length;  // the rest is padding
};

template <class Read>
__device__ __forceinline__ void quantize_rows(const Target& target, const PkMxfp8Recipe& recipe, bool valid,
                                              Read read) {
  const int part = threadIdx.x % kSpanLanes, first_value = part * Sixteen::kValues;
  const int block = part / kBlockLanes;
#pragma unroll 2
  for (int out_row = threadIdx.x / kSpanLanes; out_row < kSide; out_row += kThreads / kSpanLanes) {
    uint32_t codes[4];
    uint32_t scale = quantize(codes, read(out_row, part).pairs, recipe);
    if (out_row < target.rows && first_value < target.length) {
      *reinterpret_cast<uint4*>(target.codes + int64_t(out_row) * target.pitch + first_value) = {
          codes[0], codes[1], codes[2], codes[3]};
    }
    if (block * kBlock >= target.live_length) scale = 0;
    if (part % kBlockLanes == 0) {
      target.scales[int(scale_layout::row_offset(out_row, kSpanBlocks)) + block] = valid ? scale : e8m0::kNan;
    }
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

__global__ __launch_bounds__(kThreads,
                             4) void quantize_operand(const __grid_constant__ PkMxfp8Operand tensor,
                                                      const __grid_constant__ PkMxfp8Recipe recipe) {
  __shared__ Square square;
  __shared__ GroupTable table;
  const bool grouped = tensor.groups.ends != nullptr;
  if (grouped) table.build(tensor.groups);
  const bool valid = !grouped || table.valid();
  const uint32_t across = ceil_div(tensor.width, kSide), squares = tensor.scale_rows / kSide * across;

  for (uint32_t index = blockIdx.x; index < squares; index += gridDim.x) {
    const int scale_row = index / across * kSide, column = index % across * kSide,
              columns = tensor.width - column;
    const Band band = grouped ? band_of_activations(tensor.groups, table, scale_row)
                              : band_of_weights(tensor.groups.rows, scale_row);
    square.load(tensor, band, column);
    if (const PkOperand& out = tensor.along_rows; out.block_scales) {
      const int pitch = ceil_div(tensor.width, kBlock) * kBlock;
      const Target target{static_cast<uint8_t*>(out.data) + int64_t(band.first_row) * pitch + column,
                          out.block_scales + int64_t(index) * scale_layout::kTileBytes,
                          pitch,
                          band.rows,
                          pitch - column,
                          columns};
      quantize_rows(target, recipe, valid,
                    [](int out_row, int part) { return square.of_row(out_row, part); });
    }
    if (const PkOperand& out = tensor.along_columns; out.block_scales) {
      const int pitch = tensor.transposed_width;
      const int64_t scale_tile =
          int64_t(band.matrix * across + column / kSide) * ceil_div(pitch, kSide) + band.position / kSide;
      const Target target{static_cast<uint8_t*>(out.data) +
                              int64_t(band.matrix * tensor.width + column) * pitch + band.position,
                          out.block_scales + scale_tile * scale_layout::kTileBytes,
                          pitch,
                          columns,
                          pitch - band.position,
                          band.live_rows};
      quantize_rows(target, recipe, valid,
                    [](int out_row, int part) { return square.of_column(out_row, part); });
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
