// Quantizes weights to NVFP4 in one launch. An expert's global scale depends on its amax, so every value is
// read twice. The experts are cut into chunks, and two thread blocks handle each chunk:
//
//   block 2i      scans chunk i, and merges the chunk's amax into its expert's
//   block 2i + 1  quantizes a chunk of the expert that holds chunk i - lag
//
// `lag` is at least one expert's chunks, so all scans of that expert have started by then. An expert's chunks
// are quantized from last to first, because the last ones scanned are the most likely to be in L2 still.
//
// A thread block waits only for blocks with lower indices. That cannot deadlock, because the hardware starts
// those blocks first. Single-pass prefix scans rely on the same behaviour.
#include <cuda/atomic>

#include "common/launch.cuh"
#include "common/shuffled.cuh"
#include "quantize/nvfp4_quantizers.cuh"

namespace prime_kernels::nvfp4 {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWarps = kThreads / kWarpSize;

using DeviceWord = cuda::atomic_ref<uint32_t, cuda::thread_scope_device>;

// This thread's share of one chunk. Chunks cover an expert's rows and blocks as they are padded in the scale
// layout. Writes smaller than a 32-byte sector would make L2 the bottleneck, so the shares are chosen to fill
// sectors of scales. A thread holds the same block of kHeld rows that are 32 apart, and eight threads hold
// four blocks of two neighbouring rows. The 32 scales of those eight threads are one sector.
struct Chunk {
  static constexpr int kRowStride = scale_layout::kTileRows / kHeld, kPairs = kRowStride / 2;
  static_assert(kHeld == 4 && scale_layout::kTileBlocks == 4);

  int expert, index, row, block;

  __device__ Chunk(const PkWeights& tensor, int expert, int index) : expert(expert), index(index) {
    const uint32_t tiles = ceil_div(tensor.width / kBlock, scale_layout::kTileBlocks);
    const uint32_t sector = index * (kThreads / 8) + threadIdx.x / 8, pair = sector / tiles;
    row = pair / kPairs * scale_layout::kTileRows + pair % kPairs * 2 + threadIdx.x / 4 % 2;
    block = sector % tiles * 4 + threadIdx.x % 4;
  }

  // A thread that is past the expert's last row or block loads that last one again, which changes no amax.
  template <bool kLastUse>
  __device__ __forceinline__ void load(const PkWeights& tensor, HeldBlocks& held) const {
    const int blocks = tensor.width / kBlock, gate_rows = tensor.up ? tensor.rows / 2 : tensor.rows;
    const int64_t start = int64_t(expert) * gate_rows * blocks + min(block, blocks - 1);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      const int expert_row = min(row + i * kRowStride, tensor.rows - 1);
      const bool is_up = expert_row >= gate_rows;
      held.blocks[i] = Block::load<kLastUse>(static_cast<const Block*>(is_up ? tensor.up : tensor.bf16) +
                                             start + (is_up ? expert_row - gate_rows : expert_row) * blocks);
    }
  }
};

// Transposes 4 x 4 bytes among four lanes: byte i of lane j's word becomes byte j of lane i's word.
__device__ __forceinline__ uint32_t transpose_bytes(uint32_t word) {
  word = __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 1), threadIdx.x & 1 ? 0x3715 : 0x6240);
  return __byte_perm(word, __shfl_xor_sync(kWholeWarp, word, 2), threadIdx.x & 2 ? 0x3276 : 0x5410);
}

// Converts to the shuffled layout (see common/shuffled.cuh). Two neighbouring lanes hold the two blocks of a
// run of 32 codes, and each lane returns its half of the shuffled run.
__device__ __forceinline__ uint2 shuffle_with_neighbor(uint2 block) {
  // The first half takes the lower two bytes of each standard word, and the second half the upper two.
  const bool is_second = threadIdx.x % 2;
  const uint32_t lower = __byte_perm(block.x, block.y, 0x5410), upper = __byte_perm(block.x, block.y, 0x7632);
  const uint32_t other = __shfl_xor_sync(3u << (lane_index() & -2), is_second ? lower : upper, 1);
  const uint32_t first = is_second ? other : lower, second = is_second ? upper : other;
  const uint4 run{first, first >> 16, second, second >> 16};
  return {shuffled::shuffle(run, 0), shuffled::shuffle(run, 1)};
}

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
                                               Maximum maximum, const PkRecipe& recipe) {
  const Quantizer quantizer(maximum, recipe);
  if (chunk.index == 0 && threadIdx.x == 0)
    tensor.packed.global_scales[chunk.expert] = maximum.has_nan() ? nan_scale() : quantizer.global_scale();
  const int blocks = tensor.width / kBlock, padded_rows = scale_layout::padded_rows(tensor.rows);
  uint2* codes = static_cast<uint2*>(tensor.packed.data) +
                 (int64_t(chunk.expert) * tensor.rows + chunk.row) * blocks + chunk.block;
  uint32_t scales = 0;
  held.find_largest_skipping_nan();
  held.quantize(quantizer, chunk.block < blocks ? ceil_div(tensor.rows - chunk.row, Chunk::kRowStride) : 0,
                [&](int i, QuantizedBlock quantized) {
                  __stcs(codes + i * Chunk::kRowStride * blocks,
                         tensor.shuffles ? shuffle_with_neighbor(quantized.codes) : quantized.codes);
                  scales |= quantized.scale << 8 * i;
                });
  scales = transpose_bytes(scales);
  if (chunk.row >= padded_rows) return;
  const int64_t sector = scale_layout::row_offset(chunk.expert * padded_rows + chunk.row, blocks) +
                         scale_layout::block_offset(chunk.block & -4);
  reinterpret_cast<uint32_t*>(tensor.packed.block_scales + sector)[threadIdx.x % 4] = scales;
}

// Does the work that the comment at the top of this file gives to thread block number `block`.
template <class Quantizer>
__device__ __forceinline__ void take_turn(uint32_t block, const PkWeights& tensor, const PkRecipe& recipe,
                                          int chunks_per_expert, int lag, PkExpertMaximum* maxima) {
  const bool quantizes = block % 2;
  const uint32_t turn = block / 2 - (quantizes ? lag : 0);
  if (turn >= tensor.experts * chunks_per_expert) return;
  const int expert = turn / chunks_per_expert, index = turn % chunks_per_expert;
  if (!quantizes) return scan_chunk(tensor, {tensor, expert, index}, maxima[expert]);

  __shared__ Maximum maximum;
  const Chunk chunk(tensor, expert, chunks_per_expert - 1 - index);
  HeldBlocks held;
  chunk.load<true>(tensor, held);
  if (threadIdx.x == 0) maximum = wait_for(maxima[expert], chunks_per_expert);
  __syncthreads();
  quantize_chunk<Quantizer>(tensor, chunk, held, maximum, recipe);
}

template <class Quantizer>
constexpr int kOccupancy = Quantizer::kOccupancy;
#if __CUDA_ARCH__ >= 1000 && __CUDA_ARCH__ < 1200
// On sm_100 and sm_110 (not run on the chip), 4over6 gets two thread blocks on an SM. With three,
// `shuffle_with_neighbor` would make it spill registers.
template <PkArithmetic kArithmetic>
constexpr int kOccupancy<FourOverSixQuantizer<Role::kWeights, kArithmetic>> = 2;
#endif

template <class Quantizer>
__global__ __launch_bounds__(kThreads, kOccupancy<Quantizer>) void quantize_weights(
    const PkWeights tensor, const __grid_constant__ PkRecipe recipe, int chunks_per_expert, int lag,
    PkExpertMaximum* maxima) {
  take_turn<Quantizer>(blockIdx.x, tensor, recipe, chunks_per_expert, lag, maxima);
}

// The variant that refills a cache, and runs only if the flag at `only_if` is set. The flag is usually clear,
// and starting a thread block for each chunk only to exit would cost a tenth of a real pass. So a few thread
// blocks loop, and draw their turns from a counter, `maxima[tensor.experts].chunks_seen`. Turns are drawn in
// order, so a turn that waits for an expert's amax waits only for scans that have already started.
template <class Quantizer>
__global__ __launch_bounds__(kThreads, 2) void requantize_weights(const PkWeights tensor,
                                                                  const __grid_constant__ PkRecipe recipe,
                                                                  int chunks_per_expert, int lag,
                                                                  PkExpertMaximum* maxima) {
  __shared__ uint32_t drawn;
  if (!*tensor.only_if) return;
  while (true) {
    if (threadIdx.x == 0) drawn = atomicAdd(&maxima[tensor.experts].chunks_seen, 1);
    __syncthreads();
    if (drawn >= 2u * (tensor.experts * chunks_per_expert + lag)) return;
    take_turn<Quantizer>(drawn, tensor, recipe, chunks_per_expert, lag, maxima);
    __syncthreads();
  }
}

}  // namespace
}  // namespace prime_kernels::nvfp4

int pk_quantize_nvfp4_weights(const PkWeights* tensor, PkRecipe recipe, int32_t chunks_per_expert,
                              int32_t lag, int32_t grid, PkExpertMaximum* maxima, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::nvfp4;
  const size_t bytes = (tensor->experts + 1) * sizeof(PkExpertMaximum);
  if (const cudaError_t status = cudaMemsetAsync(maxima, 0, bytes, static_cast<cudaStream_t>(stream))) {
    return status;
  }
  return with_quantizer<Role::kWeights>(recipe, [&](auto tag) {
    using Quantizer = typename decltype(tag)::Type;
    if (tensor->only_if)
      return launch<requantize_weights<Quantizer>>({grid, kThreads}, stream, *tensor, recipe,
                                                   chunks_per_expert, lag, maxima);
    const LaunchShape shape{2 * (tensor->experts * chunks_per_expert + lag), kThreads};
    return launch<quantize_weights<Quantizer>>(shape, stream, *tensor, recipe, chunks_per_expert, lag,
                                               maxima);
  });
}
