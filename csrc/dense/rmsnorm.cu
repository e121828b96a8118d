// Adds a residual, applies RMSNorm and quantizes, all in one pass. A few threads share a row and hold it in
// registers. src/cpu/rmsnorm.rs adds the squares in the same order, and so gives the same bits.
#include "abi/dense.h"
#include "common/launch.cuh"
#include "common/uncovered.cuh"
#include "quantize/mxfp8_blocks.cuh"
#include "quantize/nvfp4_quantizers.cuh"

namespace prime_kernels::dense {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWarps = kThreads / kWarpSize;
using nvfp4::HeldBlocks;
using nvfp4::kHeld;

// A thread's share of a row. The row has `parts` parts of sixteen values, and the thread takes parts `first`,
// `first + threads` and so on. A thread past the last row reads that row again, and writes nothing.
struct Share {
  int row, first, threads, parts;
  bool writes;

  __device__ int part(int i) const { return first + i * threads; }
  __device__ bool has(int i) const { return part(i) < parts; }
  __device__ int64_t index(int i) const { return int64_t(row) * parts + part(i); }

  // Loads the thread's parts. A part past the end of the row is all zeros.
  __device__ __forceinline__ void load(Sixteen (&held)[kHeld], const void* tensor) const {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      held[i] = has(i) ? Sixteen::load<true>(static_cast<const Sixteen*>(tensor) + index(i)) : Sixteen{};
  }
};

__device__ __forceinline__ float sum_over_row(float sum, int threads) {
  __shared__ float exchange[kWarps];
  const auto among_lanes = [&](int lanes) {
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      if (distance < lanes) sum = __fadd_rn(sum, __shfl_xor_sync(kWholeWarp, sum, distance));
    }
  };
  among_lanes(threads);
  if (threads <= kWarpSize) return sum;
  const int warp = threadIdx.x / kWarpSize, warps = threads / kWarpSize;
  if (lane_index() == 0) exchange[warp] = sum;
  __syncthreads();
  sum = exchange[warp ^ (lane_index() & (warps - 1))];
  among_lanes(warps);
  return sum;
}

__device__ __forceinline__ void add_residual(const PkRmsNorm& job, const Share& share,
                                             Sixteen (&held)[kHeld]) {
  Sixteen residual[kHeld];
  share.load(residual, job.residual);
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    uint32_t (&pairs)[8] = held[i].pairs;
#pragma unroll
    for (int j = 0; j < 8; ++j) pairs[j] = bf16x2::add(pairs[j], residual[i].pairs[j]);
    if (!share.writes || !share.has(i)) continue;
    uint4* target = static_cast<uint4*>(job.sum) + 2 * share.index(i);
    target[0] = {pairs[0], pairs[1], pairs[2], pairs[3]};
    target[1] = {pairs[4], pairs[5], pairs[6], pairs[7]};
  }
}

__device__ __forceinline__ void normalize(const PkRmsNorm& job, const Share& share, Sixteen (&held)[kHeld]) {
  float squares = 0.f;
#pragma unroll
  for (const Sixteen& values : held) {
    float part_sum = 0.f;
#pragma unroll
    for (int j = 0; j < Sixteen::kValues; ++j) part_sum = __fmaf_rn(values[j], values[j], part_sum);
    squares = __fadd_rn(squares, part_sum);
  }
  const float mean = __fmul_rn(sum_over_row(squares, share.threads), job.inverse_width);
  const float factor = __frcp_rn(__fsqrt_rn(__fadd_rn(mean, job.epsilon)));
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    if (!share.has(i)) break;
    const Sixteen weight = Sixteen::load(static_cast<const Sixteen*>(job.weight) + share.part(i)),
                  values = held[i].opaque();
    const auto scaled = [&](int j) { return __fmul_rn(__fmul_rn(values[j], factor), weight[j]); };
#pragma unroll
    for (int j = 0; j < Sixteen::kValues; j += 2)
      held[i].pairs[j / 2] = bf16x2::pack(scaled(j), scaled(j + 1));
  }
}

template <class Quantizer>
struct ToNvfp4 {
  static constexpr int kBlock = nvfp4::kBlock, kOccupancy = std::max(Quantizer::kOccupancy - 1, 2);

  static __device__ __forceinline__ void write(const PkRmsNorm& job, const Share& share, HeldBlocks& held) {
    const PkOperand& out = job.out;
    __shared__ nvfp4::Maximum exchange[kWarps];
    nvfp4::Maximum maximum{};
    maximum.include(held);
    nvfp4::merge_row(maximum, share.threads, exchange);
    if (!share.writes) return;
    const Quantizer quantizer(maximum, job.recipe);
    uint8_t* scales = out.block_scales + scale_layout::row_offset(share.row, share.parts);
    if (share.first == 0) {
      out.global_scales[share.row] = maximum.poisons(true) ? nvfp4::nan_scale() : quantizer.global_scale();
      nvfp4::zero_padding_blocks(scales, share.parts);
    }
    held.quantize(quantizer, kHeld, [&](int i, nvfp4::QuantizedBlock quantized) {
      if (!share.has(i)) return;
      static_cast<uint2*>(out.data)[share.index(i)] = quantized.codes;
      scales[scale_layout::block_offset(share.part(i))] = quantized.scale;
    });
  }
};

struct ToMxfp8 {
  static constexpr int kBlock = mxfp8::kBlock, kOccupancy = 3;

  static __device__ __forceinline__ void write(const PkRmsNorm& job, const Share& share, HeldBlocks& held) {
    const PkOperand& out = job.out;
    const int blocks = share.parts / mxfp8::kBlockLanes;
    uint8_t* scales = out.block_scales + scale_layout::row_offset(share.row, blocks);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (i * share.threads >= share.parts) break;
      uint32_t codes[4];
      const uint32_t scale = mxfp8::quantize(codes, held.blocks[i].pairs, {PK_REBASE_LOSSLESS, true});
      const int block = share.part(i) / mxfp8::kBlockLanes;
      if (!share.writes || block >= scale_layout::padded_blocks(blocks)) continue;
      if (share.first % mxfp8::kBlockLanes == 0)
        scales[scale_layout::block_offset(block)] = share.has(i) ? scale : 0;
      if (share.has(i))
        static_cast<uint4*>(out.data)[share.index(i)] = {codes[0], codes[1], codes[2], codes[3]};
    }
  }
};

// For sm_120 (not run on the chip), ptxas uses more registers, so fewer thread blocks fit on an SM.
#if __CUDA_ARCH__ >= 1200
constexpr int kMostOccupancy = 2;
#else
constexpr int kMostOccupancy = 3;
#endif

template <class Target>
__global__ __launch_bounds__(kThreads, std::min(Target::kOccupancy, kMostOccupancy)) void rmsnorm_quantize(
    const __grid_constant__ PkRmsNorm job) {
  pdl_wait();
  zero_scale_rows_as_grid(job.out.block_scales, job.rows, job.scale_rows, job.width / Target::kBlock,
                          threadIdx.x, kThreads);
  const int threads = 1 << job.log2_threads_per_row,
            first_row = blockIdx.x * (kThreads >> job.log2_threads_per_row);
  if (first_row >= job.rows) return;
  const int row = first_row + (threadIdx.x >> job.log2_threads_per_row);
  const Share share{min(row, job.rows - 1), int(threadIdx.x) & (threads - 1), threads,
                    job.width / Sixteen::kValues, row < job.rows};
  HeldBlocks held;
  share.load(held.blocks, job.input);
  if (job.residual) add_residual(job, share, held.blocks);
  normalize(job, share, held.blocks);
  Target::write(job, share, held);
}

}  // namespace
}  // namespace prime_kernels::dense

int pk_rmsnorm_quantize(const PkRmsNorm* job, int32_t grid, void* stream) {
  using namespace prime_kernels;
  const LaunchShape shape{.grid = grid, .threads = dense::kThreads, .pdl = true};
  if (job->format == PK_MXFP8) return launch<dense::rmsnorm_quantize<dense::ToMxfp8>>(shape, stream, *job);
  return nvfp4::with_quantizer<nvfp4::Role::kActivations>(job->recipe, [&](auto tag) {
    return launch<dense::rmsnorm_quantize<dense::ToNvfp4<typename decltype(tag)::Type>>>(shape, stream, *job);
  });
}
