// Per-expert quantization in one launch. Thread block 2 i adds chunk i to its expert's maximum. Block 2 i + 1
// quantizes a chunk of the expert that chunk i - lag is in, which has been seen whole by then. It takes those
// chunks last to first, since the last ones are still in L2 if any are.
//
// A block waits only for blocks of lower index, which the hardware starts first: the guarantee that
// single-pass scans rest on.
#include <cuda/atomic>

#include "common/launch.cuh"
#include "quantize/nvfp4_recipe.cuh"

namespace prime_kernels::nvfp4 {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWarps = kThreads / kWarpSize;

using DeviceWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

// This thread's share of one chunk of one expert: kHeld blocks, kThreads apart.
struct Chunk {
  int expert;
  int index;
  int first_block;
  int expert_blocks;

  __device__ Chunk(const PkWeights& tensor, int expert, int index)
      : expert(expert),
        index(index),
        first_block(index * kHeld * kThreads + threadIdx.x),
        expert_blocks(tensor.rows * (tensor.width / kBlock)) {}

  __device__ int64_t expert_start() const { return int64_t(expert) * expert_blocks; }

  // Past the expert's end a thread repeats the last block, which changes no maximum.
  template <bool kLastUse>
  __device__ __forceinline__ void load(const PkWeights& tensor, HeldBlocks& held) const {
    const int gate_blocks = tensor.up ? expert_blocks / 2 : expert_blocks;
    const int64_t start = int64_t(expert) * gate_blocks;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int block = min(first_block + i * kThreads, expert_blocks - 1);
      const bool is_up = block >= gate_blocks;
      held.blocks[i] = Block::load<kLastUse>(static_cast<const Block*>(is_up ? tensor.up : tensor.bf16) +
                                             start + (is_up ? block - gate_blocks : block));
    }
  }
};

__device__ __forceinline__ void scan_chunk(const PkWeights& tensor, const Chunk& chunk,
                                           PkExpertMaximum& found) {
  __shared__ Maximum of_warps[kWarps];
  HeldBlocks held;
  chunk.load<false>(tensor, held);
  Maximum maximum{};
  maximum.include(held);
  maximum.merge_lanes(kWarpSize);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = maximum;
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll
  for (const Maximum& of_warp : of_warps) maximum.merge(of_warp);
  atomicMax(&found.largest_bits, __float_as_uint(maximum.largest()));
  if (maximum.has_nan()) atomicOr(&found.has_nan, 1);
  DeviceWord(found.chunks_seen).fetch_add(1, cuda::memory_order_release);
}

__device__ __forceinline__ Maximum wait_for(PkExpertMaximum& found, int chunks_per_expert) {
  while (DeviceWord(found.chunks_seen).load(cuda::memory_order_acquire) < chunks_per_expert) __nanosleep(64);
  return {DeviceWord(found.largest_bits).load(cuda::memory_order_relaxed) |
          DeviceWord(found.has_nan).load(cuda::memory_order_relaxed)};
}

template <class Quantizer>
__device__ __forceinline__ void quantize_chunk(const PkWeights& tensor, const Chunk& chunk, HeldBlocks& held,
                                               Maximum maximum) {
  const Quantizer quantizer(maximum);
  if (chunk.index == 0 && threadIdx.x == 0)
    tensor.packed.global_scales[chunk.expert] = maximum.has_nan() ? nan_scale() : quantizer.global_scale();
  const uint32_t blocks = tensor.width / kBlock;
  const int first_scale_row = chunk.expert * scale_layout::padded_rows(tensor.rows);
  uint2* codes = static_cast<uint2*>(tensor.packed.data) + chunk.expert_start() + chunk.first_block;
  uint32_t row = first_scale_row + chunk.first_block / blocks, block = chunk.first_block % blocks;
  held.find_largest_skipping_nan();
  held.quantize(quantizer, ceil_div(chunk.expert_blocks - chunk.first_block, kThreads),
                [&](int i, QuantizedBlock quantized) {
                  __stcs(codes + i * kThreads, quantized.codes);
                  uint8_t* scales = tensor.packed.block_scales + scale_layout::row_offset(row, blocks);
                  scales[scale_layout::block_offset(block)] = quantized.scale;
                  if (block == 0) zero_padding_blocks(scales, blocks);
                  row += kThreads / blocks, block += kThreads % blocks;
                  if (block >= blocks) ++row, block -= blocks;
                });
  if (chunk.index == 0) zero_padding_rows(tensor.packed.block_scales, first_scale_row + tensor.rows, blocks);
}

template <class Quantizer>
__global__ __launch_bounds__(kThreads, Quantizer::kOccupancy) void quantize_weights(const PkWeights tensor,
                                                                                    int chunks_per_expert,
                                                                                    int lag,
                                                                                    PkExpertMaximum* maxima) {
  const bool quantizes = blockIdx.x % 2;
  const uint32_t turn = blockIdx.x / 2 - (quantizes ? lag : 0);
  if (turn >= tensor.experts * chunks_per_expert) return;
  const int expert = turn / chunks_per_expert, index = turn % chunks_per_expert;
  if (!quantizes) return scan_chunk(tensor, {tensor, expert, index}, maxima[expert]);

  __shared__ Maximum maximum;
  const Chunk chunk(tensor, expert, chunks_per_expert - 1 - index);
  HeldBlocks held;
  chunk.load<true>(tensor, held);
  if (threadIdx.x == 0) maximum = wait_for(maxima[expert], chunks_per_expert);
  __syncthreads();
  quantize_chunk<Quantizer>(tensor, chunk, held, maximum);
}

}  // namespace
}  // namespace prime_kernels::nvfp4

int pk_quantize_nvfp4_weights(const PkWeights* tensor, PkRecipe recipe, int32_t chunks_per_expert,
                              int32_t lag, PkExpertMaximum* maxima, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::nvfp4;
  const size_t bytes = tensor->experts * sizeof(PkExpertMaximum);
  if (const cudaError_t status = cudaMemsetAsync(maxima, 0, bytes, static_cast<cudaStream_t>(stream))) {
    return status;
  }
  const LaunchShape shape{2 * (tensor->experts * chunks_per_expert + lag), kThreads};
  return with_quantizer<Role::kWeights>(recipe, [&](auto tag) {
    return launch<quantize_weights<typename decltype(tag)::Type>>(shape, stream, *tensor, chunks_per_expert,
                                                                  lag, maxima);
  });
}
