// Per-expert quantization in one launch. Thread block i first adds chunk i to its expert's maximum, then
// quantizes chunk i - lag, whose expert has been seen whole by then and, unless it is huge, is still in L2.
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
constexpr int kHeld = PK_QUANTIZE_BLOCKS_PER_THREAD;

using DeviceWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

// This thread's share of one chunk of one expert.
struct Chunk {
  int expert;
  int index;
  uint32_t expert_blocks;

  __device__ Chunk(const PkWeights& tensor, int chunk, int chunks_per_expert)
      : expert(chunk / chunks_per_expert),
        index(chunk % chunks_per_expert),
        expert_blocks(tensor.rows * (tensor.width / kBlock)) {}

  __device__ uint32_t block(int i) const { return (index * kHeld + i) * kThreads + threadIdx.x; }
  __device__ bool holds(int i) const { return block(i) < expert_blocks; }
  __device__ int64_t tensor_block(int i) const { return int64_t(expert) * expert_blocks + block(i); }

  template <bool kLastUse>
  __device__ __forceinline__ void load(const PkWeights& tensor, Block (&held)[kHeld]) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      held[i] = holds(i) ? Block::load<kLastUse>(tensor.bf16, tensor_block(i)) : Block{};
    }
  }
};

__device__ __forceinline__ void publish_maximum(const PkWeights& tensor, const Chunk& chunk,
                                                PkExpertMaximum& found) {
  __shared__ Maximum exchange[kWarps];
  Block held[kHeld];
  chunk.load<false>(tensor, held);
  Maximum maximum{};
#pragma unroll
  for (int i = 0; i < kHeld; ++i) maximum.include(held[i]);
  maximum.merge_lanes(kWarpSize);
  if (lane_index() == 0) exchange[threadIdx.x / kWarpSize] = maximum;
  __syncthreads();
  if (threadIdx.x != 0) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) maximum.merge(exchange[warp]);
  atomicMax(&found.largest_bits, __float_as_uint(maximum.largest()));
  if (maximum.has_nan()) atomicOr(&found.has_nan, 1);
  DeviceWord(found.chunks_seen).fetch_add(1, cuda::memory_order_release);
}

template <class Quantizer>
__device__ __forceinline__ void quantize_chunk(const PkWeights& tensor, const Chunk& chunk,
                                               int chunks_per_expert, PkExpertMaximum& found) {
  __shared__ float expert_largest;
  __shared__ bool expert_has_nan;
  Block held[kHeld];
  chunk.load<true>(tensor, held);
  // Not the thread that published, which may still be waiting on its release.
  if (threadIdx.x == kWarpSize) {
    while (DeviceWord(found.chunks_seen).load(cuda::memory_order_acquire) < chunks_per_expert) __nanosleep(64);
    expert_largest = __uint_as_float(DeviceWord(found.largest_bits).load(cuda::memory_order_relaxed));
    expert_has_nan = DeviceWord(found.has_nan).load(cuda::memory_order_relaxed);
  }
  __syncthreads();

  const Quantizer quantizer(expert_largest);
  const uint32_t blocks = tensor.width / kBlock;
  const int first_scale_row = chunk.expert * scale_layout::padded_rows(tensor.rows);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (!chunk.holds(i)) break;
    const QuantizedBlock quantized =
        quantizer.quantize(held[i], held[i].template largest_by<bf16x2::max_skipping_nan>());
    __stcs(static_cast<uint2*>(tensor.nvfp4.data) + chunk.tensor_block(i), quantized.codes);
    const int64_t row = scale_layout::row_offset(first_scale_row + chunk.block(i) / blocks, blocks);
    store_scale(tensor.nvfp4.block_scales + row, chunk.block(i) % blocks, blocks, quantized.scale);
  }
  if (chunk.index != 0) return;
  zero_padding_rows(tensor.nvfp4.block_scales, first_scale_row + tensor.rows, blocks);
  if (threadIdx.x == 0) tensor.nvfp4.global_scales[chunk.expert] = expert_has_nan ? nan_scale() : quantizer.global_scale();
}

template <class Quantizer>
__global__ __launch_bounds__(kThreads, 4) void quantize_weights(const PkWeights tensor, int chunks_per_expert,
                                                                int lag, PkExpertMaximum* maxima) {
  if (blockIdx.x < tensor.experts * chunks_per_expert) {
    const Chunk chunk(tensor, blockIdx.x, chunks_per_expert);
    publish_maximum(tensor, chunk, maxima[chunk.expert]);
  }
  if (blockIdx.x >= lag) {
    const Chunk chunk(tensor, blockIdx.x - lag, chunks_per_expert);
    quantize_chunk<Quantizer>(tensor, chunk, chunks_per_expert, maxima[chunk.expert]);
  }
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
  const LaunchShape shape{tensor->experts * chunks_per_expert + lag, kThreads};
  return with_quantizer<Role::kWeights>(recipe, [&](auto tag) {
    return launch<quantize_weights<typename decltype(tag)::Type>>(shape, stream, *tensor, chunks_per_expert, lag,
                                                                  maxima);
  });
}
