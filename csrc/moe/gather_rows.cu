// Copies each token's row, in BF16 or quantized, to its places among the rows that are sorted by expert.
#include "abi/routing.h"
#include "common/groups.cuh"
#include "common/interleaved.cuh"
#include "common/launch.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kInFlight = 4;

template <bool kInterleaves>
__device__ __forceinline__ void copy_row(const PkGatherRows& job, int row) {
  const int vectors = job.row_bytes / sizeof(uint4), token = source_row(job.gather, row);
  const uint4* source = static_cast<const uint4*>(job.source.data) + int64_t(token) * vectors;
  if (job.row_blocks == 0 && job.target.global_scales && lane_index() == 0)
    job.target.global_scales[row] = job.source.global_scales[token];
  uint4* target = static_cast<uint4*>(job.target.data) + int64_t(row) * vectors;
  for (int first = lane_index(); first - lane_index() < vectors; first += kInFlight * kWarpSize) {
    uint4 held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) held[i] = __ldg(source + min(first + i * kWarpSize, vectors - 1));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (kInterleaves) held[i] = interleaved::reordered_half(held[i]);
      if (first + i * kWarpSize < vectors) __stcs(target + first + i * kWarpSize, held[i]);
    }
  }
}

// Copies the rows in an order that lets a token's later copies find it in L2. Tokens are in rising order
// within each group. So every group is cut into the same number of pieces, and all groups advance together, a
// piece at a time. A warp copies one piece, which is one row in a group of average size.
template <bool kInterleaves>
__device__ __forceinline__ void copy_data(const PkGatherRows& job, const GroupTable& table) {
  const int groups = job.groups.count, pieces = ceil_div(table.live_rows(), groups);
  for (int item = blockIdx.x * kWarps + warp_index(); item < pieces * groups; item += gridDim.x * kWarps) {
    // Rotating the groups spreads a large group's pieces over all warps.
    const int piece = item / groups, group = (item % groups + piece) % groups;
    const auto start = [&](int64_t index) {
      return table.first_row(group) + int(table.size(group) * index / pieces);
    };
    for (int row = start(piece), end = start(piece + 1); row < end; ++row) copy_row<kInterleaves>(job, row);
  }
}

// Copies the scales. Each thread block takes a row of scale tiles, and each warp writes one whole tile at a
// time, including its padding.
template <bool kInterleaves>
__device__ __forceinline__ void copy_scales(const PkGatherRows& job, const GroupTable& table) {
  using namespace scale_layout;
  constexpr int kRuns = kTileRows / kWarpSize;
  for (int scale_row = blockIdx.x * kTileRows; scale_row < table.used_scale_rows();
       scale_row += gridDim.x * kTileRows) {
    const RowRange rows = table.rest_of_group(scale_row);
    const uint8_t* sources[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int row = rows.begin + run * kWarpSize + lane_index();
      sources[run] = nullptr;
      if (row >= rows.end) continue;
      const int source = source_row(job.gather, row);
      sources[run] = job.source.block_scales +
                     row_offset(job.gather.sources ? source : scale_row + row - rows.begin, job.row_blocks);
      if (job.target.global_scales && threadIdx.x < kWarpSize)
        job.target.global_scales[row] = job.source.global_scales[source];
    }
    uint4* target = reinterpret_cast<uint4*>(job.target.block_scales + row_offset(scale_row, job.row_blocks));
#pragma unroll 2
    for (int tile = threadIdx.x / kWarpSize; tile < ceil_div(job.row_blocks, kTileBlocks); tile += kWarps) {
      const auto word = [&](int run) {
        const uint32_t scales =
            sources[run] ? __ldg(reinterpret_cast<const uint32_t*>(sources[run] + tile * kTileBytes)) : 0;
        return kInterleaves ? interleaved::span_scale(scales) : scales;
      };
      target[tile * kWarpSize + lane_index()] = {word(0), word(1), word(2), word(3)};
    }
  }
}

template <bool kInterleaves>
__global__ __launch_bounds__(kThreads) void gather_rows(const __grid_constant__ PkGatherRows job) {
  __shared__ GroupTable table;
  table.build(job.groups);
  if (job.row_blocks > 0) copy_scales<kInterleaves>(job, table);
  if (job.row_bytes > 0) copy_data<kInterleaves>(job, table);
}

}  // namespace
}  // namespace prime_kernels::moe

int pk_gather_rows(const PkGatherRows* gather, int32_t grid, void* stream) {
  using namespace prime_kernels;
  const LaunchShape shape{grid, moe::kThreads};
  return gather->interleaves ? launch<moe::gather_rows<true>>(shape, stream, *gather)
                             : launch<moe::gather_rows<false>>(shape, stream, *gather);
}
