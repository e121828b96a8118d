// Per-token quantization. A few threads share a row and hold it in registers, so memory is read once.
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "quantize/nvfp4_recipe.cuh"

namespace prime_kernels::nvfp4 {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kHeld = PK_QUANTIZE_BLOCKS_PER_THREAD;

// `exchange` must not be the array that the previous call used.
__device__ __forceinline__ void merge_row(Maximum& maximum, int threads_per_row, Maximum (&exchange)[kWarps]) {
  maximum.merge_lanes(threads_per_row);
  if (threads_per_row <= kWarpSize) return;
  const int warp = threadIdx.x / kWarpSize, warps_per_row = threads_per_row / kWarpSize;
  if (lane_index() == 0) exchange[warp] = maximum;
  __syncthreads();
  maximum = exchange[warp ^ (lane_index() & (warps_per_row - 1))];
  maximum.merge_lanes(warps_per_row);
}

__device__ void zero_scale_padding(const PkActivations& tensor, const GroupTable& table) {
  const int blocks = tensor.width / kBlock;
  for (int group = blockIdx.x; group < tensor.groups.count; group += gridDim.x) {
    zero_padding_rows(tensor.nvfp4.block_scales, table.first_scale_row(group) + table.size(group), blocks);
  }
  const int64_t first = scale_layout::row_offset(table.used_scale_rows(), blocks) / sizeof(uint4);
  const int64_t end = scale_layout::row_offset(tensor.scale_rows, blocks) / sizeof(uint4);
  for (int64_t i = first + blockIdx.x * kThreads + threadIdx.x; i < end; i += gridDim.x * kThreads) {
    reinterpret_cast<uint4*>(tensor.nvfp4.block_scales)[i] = {};
  }
}

template <class Quantizer, int kOccupancy>
__global__ __launch_bounds__(kThreads, kOccupancy) void quantize_activations(const PkActivations tensor, bool inf_is_nan,
                                                                 int log2_threads_per_row) {
  __shared__ GroupTable table;
  __shared__ Maximum exchange[2][kWarps];
  table.build(tensor.groups);
  zero_scale_padding(tensor, table);

  const int blocks = tensor.width / kBlock;
  const int threads_per_row = 1 << log2_threads_per_row;
  const int rows_per_pass = kThreads >> log2_threads_per_row;
  const int first_block = threadIdx.x & (threads_per_row - 1);
  const int span = kHeld * threads_per_row;
  const int last_span = (blocks - 1) & -span;

  int parity = 0;
  for (uint32_t first_row = blockIdx.x * rows_per_pass; first_row < tensor.groups.rows;
       first_row += gridDim.x * rows_per_pass, parity ^= 1) {
    const int row = first_row + (threadIdx.x >> log2_threads_per_row);
    const bool live = row < table.live_rows();
    const int64_t row_start = int64_t(row) * blocks;
    uint2* codes = static_cast<uint2*>(tensor.nvfp4.data) + row_start;

    Block held[kHeld];
    float largest[kHeld];
    Maximum maximum{};
    const auto load_span = [&](int start) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int block = start + first_block + i * threads_per_row;
        held[i] = live && block < blocks ? Block::load(tensor.bf16, row_start + block) : Block{};
      }
#pragma unroll
      for (int i = 0; i < kHeld; ++i) largest[i] = maximum.include(held[i]);
    };
    // Only a row too long for the registers has more than one span. Its later spans are read twice.
    int start = last_span;
    do load_span(start);
    while ((start -= span) >= 0);
    merge_row(maximum, threads_per_row, exchange[parity]);

    if (!live) {
      if (row >= tensor.groups.rows) continue;
      for (int block = first_block; block < blocks; block += threads_per_row) codes[block] = {};
      if (first_block == 0) tensor.nvfp4.global_scales[row] = table.valid() ? 0.f : nan_scale();
      continue;
    }

    const Quantizer quantizer(maximum.largest());
    if (first_block == 0) {
      const bool poisoned = maximum.has_nan() || (inf_is_nan && isinf(maximum.largest()));
      tensor.nvfp4.global_scales[row] = poisoned ? nan_scale() : quantizer.global_scale();
    }
    uint8_t* scales = tensor.nvfp4.block_scales + scale_layout::row_offset(table.scale_row(row), blocks);
    for (start = 0;; load_span(start += span)) {
#pragma unroll
      for (int i = 0; i < kHeld; ++i) {
        const int block = start + first_block + i * threads_per_row;
        if (block >= blocks) break;
        const QuantizedBlock quantized = quantizer.quantize(held[i], largest[i]);
        codes[block] = quantized.codes;
        store_scale(scales, block, blocks, quantized.scale);
      }
      if (start == last_span) break;
    }
  }
}

}  // namespace
}  // namespace prime_kernels::nvfp4

#include <cstdlib>
int pk_quantize_nvfp4_activations(const PkActivations* tensor, PkRecipe recipe, int32_t log2_threads_per_row,
                                  int32_t grid, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::nvfp4;
  return with_quantizer<Role::kActivations>(recipe, [&](auto tag) {
    const char* v = getenv("PK_QOCC");
    if (v && *v == '4') return launch<quantize_activations<typename decltype(tag)::Type, 4>>({grid, kThreads}, stream, *tensor,
                                                                      recipe.inf_is_nan, log2_threads_per_row);
    return launch<quantize_activations<typename decltype(tag)::Type, 3>>({grid, kThreads}, stream, *tensor,
                                                                      recipe.inf_is_nan, log2_threads_per_row);
  });
}
