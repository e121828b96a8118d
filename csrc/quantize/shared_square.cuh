// A square of 128 x 128 BF16 values in shared memory. A lane can read a block of it along a row or a column.
#pragma once

#include "quantize/mxfp8_square.cuh"

namespace prime_kernels::mxfp8 {

constexpr int kChunkValues = 8;

class Square {
 public:
  // Loads the square from BF16. Values past the live rows or the width become zero. The whole thread block
  // must call this.
  __device__ __forceinline__ void load(const PkMxfp8Operand& tensor, const Band& band, int column) {
    const int chunk = threadIdx.x % kSpanChunks, rows = band.live_rows;
    column += chunk * kChunkValues;
    const int half = tensor.up ? tensor.groups.rows / 2 : 0,
              first_up = tensor.up ? half - band.position : kSide;
    const int first_row = band.first_row - band.matrix * half;
    // All gather indices are loaded before any is used and before the first cp.async, so that the loads
    // overlap.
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

  // Returns the address of a chunk, which the caller has swizzled.
  __device__ uint4* at(int row, int chunk) { return chunks_ + row * kSpanChunks + chunk; }

  __device__ __forceinline__ Block read(int row, bool is_column) {
    const auto address = [&](int smem_row, int chunk) { return at(smem_row, chunk); };
    Block block;
    is_column ? block.read_column(row, address) : block.read_row(row, address);
    return block;
  }

  __device__ __forceinline__ void write(int row, const Block& block) {
    block.write_row(row, [&](int smem_row, int chunk) { return at(smem_row, chunk); });
  }

 private:
  static __device__ int index(int row, int chunk) { return row * kSpanChunks + swizzled_chunk(row, chunk); }

  uint4 chunks_[kSide * kSpanChunks];
};

}  // namespace prime_kernels::mxfp8
