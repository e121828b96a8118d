// A square of 128 x 128 BF16 values in shared memory. A lane can read a block of it along a row or a column.
#pragma once

#include "common/mxfp4.cuh"
#include "common/nvfp4.cuh"
#include "quantize/mxfp8_square.cuh"

namespace prime_kernels::mxfp8 {

constexpr int kChunkValues = 8;

// Returns the BF16 values of eight E2M1 codes, given the values of the eight codes that have no sign bit.
// This takes fewer instructions than dequantizing each code, and instruction issue bounds the kernel.
__device__ __forceinline__ uint4 look_up(uint32_t codes, uint4 magnitudes) {
  // Picks the low or the high bytes of four magnitudes. Unlike __byte_perm, prmt does not mask `indices`
  // first.
  const auto picked = [&](uint32_t bytes, uint32_t indices) {
    uint32_t result;
    asm("prmt.b32 %0, %1, %2, %3;"
        : "=r"(result)
        : "r"(__byte_perm(magnitudes.x, magnitudes.y, bytes)),
          "r"(__byte_perm(magnitudes.z, magnitudes.w, bytes)), "r"(indices));
    return result;
  };
  uint32_t pairs[4];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t indices = (codes & 0x77777777u) >> 16 * half;
    const uint32_t signs = __byte_perm(codes << 4, codes, half ? 0x7362 : 0x5140) & 0x80808080u;
    const uint32_t low = picked(0x6420, indices), high = picked(0x7531, indices) ^ signs;
    pairs[2 * half] = __byte_perm(low, high, 0x5140), pairs[2 * half + 1] = __byte_perm(low, high, 0x7362);
  }
  return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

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

  // Loads the square from four-bit weights, dequantized to BF16. A thread takes 32 values at a time.
  template <PkFormat kFormat>
  __device__ __forceinline__ void dequantize(const PkMxfp8Operand& tensor, const Band& band, int column) {
    constexpr int kPartValues = 2 * nvfp4::kBlock, kParts = kSide / kPartValues,
                  kPasses = kSide * kParts / kThreads;
    const PkOperand& source = tensor.packed;
    const int part = threadIdx.x % kParts;
    column += part * kPartValues;
    uint4 codes[kPasses] = {};
    uint32_t scales[kPasses] = {};
    float global_scales[kPasses] = {};
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int row = (i * kThreads + threadIdx.x) / kParts, position = band.position + row;
      if (row >= band.live_rows || column >= tensor.width) continue;
      codes[i] = __ldg(static_cast<const uint4*>(source.data) +
                       (int64_t(band.first_row + row) * tensor.width + column) / kPartValues);
      const int scale_row = band.matrix * scale_layout::padded_rows(tensor.groups.rows) + position;
      constexpr int kSourceBlock = kFormat == PK_MXFP4 ? kBlock : nvfp4::kBlock;
      const uint8_t* bytes = source.block_scales +
                             scale_layout::row_offset(scale_row, tensor.width / kSourceBlock) +
                             scale_layout::block_offset(column / kSourceBlock);
      if constexpr (kFormat == PK_MXFP4) {
        scales[i] = __ldg(bytes);
      } else {
        scales[i] = __ldg(reinterpret_cast<const uint16_t*>(bytes));
        global_scales[i] = nvfp4::weight_global_scale(source, band.matrix, position, tensor.groups.rows);
      }
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const uint32_t words[] = {codes[i].x, codes[i].y, codes[i].z, codes[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const uint32_t scale = scales[i] >> j / 2 * 8 & 0xFF;
        uint4& chunk = chunks_[index((i * kThreads + threadIdx.x) / kParts, 4 * part + j)];
        if constexpr (kFormat == PK_MXFP4) {
          chunk = mxfp4::Codec::decode_word(words[j], mxfp4::Codec::decode_scales(scales[i]));
        } else {
          // Both words of a block get the same magnitudes, which the compiler then computes only once.
          constexpr uint32_t kUnsignedCodes = 0x76543210u;
          chunk = look_up(words[j],
                          kFormat == PK_NVFP4
                              ? nvfp4::dequantize_word(kUnsignedCodes, scale, global_scales[i])
                              : nvfp4::dequantize_rounded_word(kUnsignedCodes, scale, global_scales[i]));
        }
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ Block read(int row, bool is_column) {
    const auto at = [&](int smem_row, int chunk) { return chunks_ + smem_row * kSpanChunks + chunk; };
    Block block;
    is_column ? block.read_column(row, at) : block.read_row(row, at);
    return block;
  }

  __device__ __forceinline__ void write(int row, const Block& block) {
    block.write_row(row, [&](int smem_row, int chunk) { return chunks_ + smem_row * kSpanChunks + chunk; });
  }

 private:
  static __device__ int index(int row, int chunk) { return row * kSpanChunks + swizzled_chunk(row, chunk); }

  uint4 chunks_[kSide * kSpanChunks];
};

}  // namespace prime_kernels::mxfp8
