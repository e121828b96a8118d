// Quantizes a few rows straight into the form that their GEMM reads, which saves the launch that would decode
// them. Extra thread blocks of the same launch can sort the slots by expert. See PkRoundRows in
// abi/routing.h.
#include "common/fp8.cuh"
#include "common/fp8_block.cuh"
#include "common/interleaved.cuh"
#include "common/launch.cuh"
#include "moe/sort_few.cuh"
#include "quantize/mxfp8_blocks.cuh"
#include "quantize/nvfp4_quantizers.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kSpanLanes = mxfp8::kSpan / Sixteen::kValues;

// A thread's share of a row. The row has `count` parts of sixteen values, and the thread takes parts `first`,
// `first + threads` and so on. A thread past the last row reads that row again, and writes nothing.
struct Share {
  int row, first, threads, count;
  bool writes;

  __device__ int64_t index(int part) const { return int64_t(row) * count + part; }

  __device__ Sixteen load(const PkRoundRows& job, int part) const {
    return Sixteen::load(static_cast<const Sixteen*>(job.bf16) + index(part));
  }

  // Stores the FP32 scale of a span, if `part` is the span's first.
  __device__ void store_span_scale(const PkRoundRows& job, int part, uint32_t bits) const {
    if (part % kSpanLanes != 0) return;
    uint8_t* scales = job.out.block_scales + scale_layout::row_offset(row, job.width / mxfp8::kBlock);
    *reinterpret_cast<uint32_t*>(scales + part / kSpanLanes * scale_layout::kTileBytes) = bits;
  }

  template <class Codec>
  __device__ void decode(const PkRoundRows& job, int part, typename Codec::Word low,
                         typename Codec::Word high, uint32_t scale_byte) const {
    const uint32_t scale = bf16x2::broadcast(Codec::decode_scales(scale_byte), 0);
    uint4* target = static_cast<uint4*>(job.out.data) + 2 * index(part);
    target[0] = Codec::decode_word(low, scale);
    target[1] = Codec::decode_word(high, scale);
  }
};

template <class Quantizer>
struct ToNvfp4 {
  static __device__ __forceinline__ void round(const PkRoundRows& job, const Share& share) {
    __shared__ nvfp4::Maximum exchange[kThreads / kWarpSize];
    nvfp4::Maximum maximum{};
    for (int part = share.first; part < share.count; part += share.threads)
      maximum.include(share.load(job, part));
    nvfp4::merge_row(maximum, share.threads, exchange);
    if (!share.writes) return;
    const Quantizer quantizer(maximum, job.recipe);
    if (share.first == 0)
      job.out.global_scales[share.row] =
          maximum.poisons(true) ? nvfp4::nan_scale() : quantizer.global_scale();
    for (int part = share.first; part < share.count; part += share.threads) {
      const Sixteen block = share.load(job, part);
      const nvfp4::QuantizedBlock quantized = quantizer.quantize(block, block.largest<bf16x2::Nan::kSkip>());
      share.decode<nvfp4::Codec>(job, part, quantized.codes.x, quantized.codes.y, quantized.scale);
    }
  }
};

struct ToDecodedMxfp8 {
  static __device__ __forceinline__ void round(const PkRoundRows& job, const Share& share) {
    for (int part = share.first; part - share.first < share.count; part += share.threads) {
      uint32_t codes[4];
      const uint32_t scale = mxfp8::quantize(
          codes, (part < share.count ? share.load(job, part) : Sixteen{}).pairs, {PK_REBASE_NEVER, true});
      if (!share.writes || part >= share.count) continue;
      share.decode<mxfp8::Codec>(job, part, {codes[0], codes[1]}, {codes[2], codes[3]}, scale);
    }
  }
};

template <bool kInterleaves>
struct ToRebasedMxfp8 {
  static __device__ __forceinline__ void round(const PkRoundRows& job, const Share& share) {
    for (int part = share.first; part - share.first < share.count; part += share.threads) {
      uint32_t codes[4];
      const uint32_t scale = mxfp8::quantize(
          codes, (part < share.count ? share.load(job, part) : Sixteen{}).pairs, {PK_REBASE_ALWAYS, true});
      uint4 half{codes[0], codes[1], codes[2], codes[3]};
      if constexpr (kInterleaves) half = interleaved::reordered_half(half);
      if (!share.writes || part >= share.count) continue;
      share.store_span_scale(job, part, interleaved::span_scale(scale));
      static_cast<uint4*>(job.out.data)[share.index(part)] = half;
    }
  }
};

struct ToFp8Block {
  static __device__ __forceinline__ void round(const PkRoundRows& job, const Share& share) {
    for (int part = share.first; part - share.first < share.count; part += share.threads) {
      const Sixteen values = part < share.count ? share.load(job, part) : Sixteen{};
      const fp8_block::Quantizer<fp8_block::Role::kActivations> quantizer(
          largest_among_lanes<kSpanLanes>(fp8_block::amax_of(values.pairs)));
      if (!share.writes || part >= share.count) continue;
      share.store_span_scale(job, part, quantizer.scale());
      uint32_t codes[4];
      quantizer.encode(codes, values.pairs);
      if (job.decodes) {
        share.decode<fp8::Codec<PK_E4M3>>(job, part, {codes[0], codes[1]}, {codes[2], codes[3]}, 0);
      } else {
        static_cast<uint4*>(job.out.data)[share.index(part)] = {codes[0], codes[1], codes[2], codes[3]};
      }
    }
  }
};

template <class Rounding>
__global__ __launch_bounds__(kThreads) void round_rows(const __grid_constant__ PkRoundRows job,
                                                       const __grid_constant__ PkSort sort, int runs) {
  if (job.triggers_early) pdl_trigger();
  pdl_wait();
  // The sort takes longer than the quantizing, so it gets the first thread blocks, which start first.
  const int block = blockIdx.x - runs;
  if (block < 0) return few::place_run(sort, {int(blockIdx.x), runs, kSortThreads});
  const int threads = 1 << job.log2_threads_per_row;
  const int row = block * (kThreads >> job.log2_threads_per_row) + (threadIdx.x >> job.log2_threads_per_row);
  Rounding::round(job, {min(row, job.rows - 1), int(threadIdx.x) & (threads - 1), threads,
                        job.width / Sixteen::kValues, row < job.rows});
}

template <class Rounding>
cudaError_t launch_rounding(const PkRoundRows& job, const PkSort& sort, int runs, void* stream) {
  const int grid = ceil_div(job.rows, kThreads >> job.log2_threads_per_row) + runs;
  return launch<round_rows<Rounding>>({.grid = grid, .threads = kThreads, .pdl = true}, stream, job, sort,
                                      runs);
}

}  // namespace
}  // namespace prime_kernels::moe

int pk_round_rows(const PkRoundRows* job, const PkSort* sort, int32_t runs, void* stream) {
  using namespace prime_kernels;
  if (job->format == PK_MXFP8 && job->decodes)
    return moe::launch_rounding<moe::ToDecodedMxfp8>(*job, *sort, runs, stream);
  if (job->format == PK_MXFP8)
    return moe::launch_rounding<moe::ToRebasedMxfp8<false>>(*job, *sort, runs, stream);
  if (job->format == PK_INTERLEAVED_FP8)
    return moe::launch_rounding<moe::ToRebasedMxfp8<true>>(*job, *sort, runs, stream);
  if (job->format == PK_FP8_BLOCK) return moe::launch_rounding<moe::ToFp8Block>(*job, *sort, runs, stream);
  return nvfp4::with_quantizer<nvfp4::Role::kActivations>(job->recipe, [&](auto tag) {
    return moe::launch_rounding<moe::ToNvfp4<typename decltype(tag)::Type>>(*job, *sort, runs, stream);
  });
}
