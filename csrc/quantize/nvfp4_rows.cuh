// Quantizes activations to NVFP4, with a global scale for each row. A few threads share a row and hold it in
// registers while they find its amax, so the row is read from memory only once.
#pragma once

#include "common/groups.cuh"
#include "quantize/nvfp4_quantizers.cuh"

namespace prime_kernels::nvfp4 {

constexpr int kRowThreads = PK_QUANTIZE_THREADS;

__device__ inline void zero_scale_padding(const PkActivations& tensor, const GroupTable& table) {
  const int blocks = tensor.width / kBlock;
  for (int group = blockIdx.x; group < tensor.groups.count; group += gridDim.x) {
    zero_padding_rows(tensor.packed.block_scales, table.first_scale_row(group) + table.size(group), blocks);
  }
  const int64_t first = scale_layout::row_offset(table.used_scale_rows(), blocks) / sizeof(uint4);
  const int64_t end = scale_layout::row_offset(tensor.scale_rows, blocks) / sizeof(uint4);
  for (int64_t i = first + blockIdx.x * kRowThreads + threadIdx.x; i < end; i += gridDim.x * kRowThreads) {
    reinterpret_cast<uint4*>(tensor.packed.block_scales)[i] = {};
  }
}

// Each thread block takes `rows_per_block` consecutive rows, so that its threads seldom have to look up a new
// group. kLongRows is for rows that do not fit in the registers of a thread block, which are read twice. If
// `gather` has sources, they say which rows of `tensor.bf16` to read.
template <class Quantizer, bool kLongRows>
__device__ __forceinline__ void quantize_rows(const PkActivations& tensor, const PkGather& gather,
                                              const PkRecipe& recipe, const GroupTable& table,
                                              int log2_threads_per_row, int rows_per_block) {
  __shared__ Maximum exchange[2][kRowThreads / kWarpSize];
  zero_scale_padding(tensor, table);

  const int blocks = tensor.width / kBlock;
  const int threads_per_row = 1 << log2_threads_per_row;
  const int first_block = threadIdx.x & (threads_per_row - 1);
  // The number of blocks that a row's threads hold at once. This is unrelated to a span of MXFP8.
  const int span = kHeld * threads_per_row;
  const int last_span = kLongRows ? (blocks - 1) & -span : 0;
  const int end_row = min((blockIdx.x + 1) * rows_per_block, tensor.groups.rows);

  const int step = kRowThreads >> log2_threads_per_row;
  int group = 0;
  for (int first_row = blockIdx.x * rows_per_block; first_row < end_row; first_row += step) {
    const int row = first_row + (threadIdx.x >> log2_threads_per_row);
    // A thread that is past the last row or the last block loads that last one again, which changes no amax.
    const Block* source =
        static_cast<const Block*>(tensor.bf16) + int64_t(source_row(gather, min(row, end_row - 1))) * blocks;

    // A slow quantizer such as 4over6, which has a small kUnroll, leaves memory idle while it computes. So
    // each thread prefetches one cache line (kHeld blocks) of the next rows. Unless kLongRows is set, that is
    // enough to prefetch the rows whole.
    if (Quantizer::kUnroll < kHeld && !gather.sources &&
        int(kHeld * threadIdx.x) < min(step, end_row - first_row - step) * blocks)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(
          static_cast<const Block*>(tensor.bf16) + int64_t(first_row + step) * blocks + kHeld * threadIdx.x));

    HeldBlocks held;
    Maximum maximum{};
    const auto load_span = [&](int start) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        held.blocks[i] = Block::load(source + min(start + first_block + i * threads_per_row, blocks - 1));
      }
      maximum.include(held);
    };
    int start = last_span;
    do load_span(start);
    while ((start -= span) >= 0);
    merge_row(maximum, threads_per_row, exchange[(first_row & step) != 0]);

    if (row >= end_row) continue;
    uint2* codes = static_cast<uint2*>(tensor.packed.data) + int64_t(row) * blocks;
    if (row >= table.live_rows()) {
#pragma unroll 1
      for (int block = first_block; block < blocks; block += threads_per_row) codes[block] = {};
      if (first_block == 0) tensor.packed.global_scales[row] = table.valid() ? 0.f : nan_scale();
      continue;
    }

    const Quantizer quantizer(maximum, recipe);
    uint8_t* scales =
        tensor.packed.block_scales + scale_layout::row_offset(table.scale_row(row, group), blocks);
    if (first_block == 0) {
      tensor.packed.global_scales[row] =
          maximum.poisons(recipe.inf_is_nan) ? nan_scale() : quantizer.global_scale();
      zero_padding_blocks(scales, blocks);
    }
    codes += first_block;
    scales += scale_layout::block_offset(first_block);
    for (start = 0;; load_span(start += span)) {
      const int count = (blocks - start - first_block + threads_per_row - 1) >> log2_threads_per_row;
      held.quantize(quantizer, count, [&](int, QuantizedBlock quantized) {
        *codes = quantized.codes;
        *scales = quantized.scale;
        codes += threads_per_row;
        // The thread's next block is `threads_per_row` blocks further, which is a multiple of four. A tile of
        // scales holds four blocks in 4 * kTileRows bytes, so the address advances by kTileRows for each
        // block.
        scales += threads_per_row * scale_layout::kTileRows;
      });
      if (start == last_span) break;
    }
  }
}

}  // namespace prime_kernels::nvfp4
