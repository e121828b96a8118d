// Keeps a cache of quantized weights current without making the host wait for the GPU. Two launches find out
// whether the weights have changed, and leave the answer in flags on the device. The kernels that refill the
// cache are always launched, and return at once if their flag is clear.
#include "abi/refresh.h"
#include "common/launch.cuh"
#include "common/values.cuh"
#include "common/warp.cuh"

namespace prime_kernels {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS, kWarps = kThreads / kWarpSize;
constexpr int kPieceBytes = PK_SAMPLE_BYTES, kInFlight = PK_SAMPLES_PER_THREAD;

// src/format/fingerprint.rs explains how the samples are placed and hashed.
__device__ __forceinline__ uint64_t mix(uint64_t word) {
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9u;
  word = (word ^ word >> 27) * 0x94D049BB133111EBu;
  return word ^ word >> 31;
}

__device__ __forceinline__ int64_t piece_start(const PkWatched& tensor, uint32_t sample) {
  const int64_t row = uint64_t(sample) * tensor.row_step >> 32;
  const uint32_t piece = __umulhi(sample * 0x9E3779B9u, tensor.row_pieces);
  return row * tensor.row_bytes + int64_t(piece) * kPieceBytes;
}

struct Piece {
  ulonglong2 halves[2];

  // Bytes past the tensor's end count as zeros.
  __device__ __forceinline__ void load(const PkWatched& tensor, int64_t start) {
    const uint8_t* bytes = tensor.data + start;
    if (start + kPieceBytes <= tensor.bytes && reinterpret_cast<uintptr_t>(bytes) % 16 == 0) {
      halves[0] = __ldcs(reinterpret_cast<const ulonglong2*>(bytes));
      halves[1] = __ldcs(reinterpret_cast<const ulonglong2*>(bytes) + 1);
      return;
    }
    const auto word = [&](int first) {
      unsigned long long value = 0;
#pragma unroll 1
      for (int i = first; i < first + 8 && start + i < tensor.bytes; ++i)
        value |= uint64_t(bytes[i]) << 8 * (i - first);
      return value;
    };
    halves[0] = {word(0), word(8)}, halves[1] = {word(16), word(24)};
  }

  __device__ __forceinline__ uint64_t hash(uint32_t sample) const {
    return mix(mix(mix(mix(mix(sample) ^ halves[0].x) ^ halves[0].y) ^ halves[1].x) ^ halves[1].y);
  }
};

__device__ __forceinline__ uint64_t warp_sum(uint64_t value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(kWholeWarp, value, distance);
  return value;
}

// Returns whether every stored fingerprint equals the expected one, which means that the cache still holds
// what an earlier call put there. The whole thread block must call this.
__device__ __forceinline__ bool holds_expected(const PkFindChanges& job) {
  if (!job.expected) return false;
  const int index = min(threadIdx.x, job.count - 1);
  return __syncthreads_and(*job.tensors[index].fingerprint == job.expected[index]);
}

__global__ __launch_bounds__(kThreads) void hash_samples(const __grid_constant__ PkFindChanges job) {
  __shared__ uint64_t of_warps[kWarps];
  if (holds_expected(job)) return;
  const PkWatched& tensor = job.tensors[blockIdx.y];
  uint64_t sum = 0;
  for (uint32_t first = blockIdx.x * kThreads * kInFlight + threadIdx.x; first < tensor.samples;
       first += gridDim.x * kThreads * kInFlight) {
    Piece pieces[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      pieces[i].load(tensor, piece_start(tensor, min(first + i * kThreads, tensor.samples - 1)));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      sum += first + i * kThreads < tensor.samples ? pieces[i].hash(first + i * kThreads) : 0;
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll
  for (int warp = 1; warp < kWarps; ++warp) sum += of_warps[warp];
  job.partials[blockIdx.y * gridDim.x + blockIdx.x] = sum;
}

// Adds up the partial hashes, and compares the results with the stored fingerprints. The grid is one thread
// block, with a warp for each tensor.
__global__ __launch_bounds__(PK_WATCHED_TENSORS* kWarpSize) void compare_fingerprints(
    const __grid_constant__ PkFindChanges job, int partials) {
  const int index = threadIdx.x / kWarpSize;
  const bool is_known = holds_expected(job);
  uint64_t sum = 0;
#pragma unroll 8
  for (int i = lane_index(); i < partials && !is_known; i += kWarpSize)
    sum += job.partials[index * partials + i];
  sum = warp_sum(sum);
  bool changed = false;
  if (lane_index() == 0) {
    uint64_t& stored = *job.tensors[index].fingerprint;
    const uint64_t found = is_known ? stored : (sum + mix(job.tensors[index].salt)) | 1;
    job.changed[index] = changed = found != stored;
    job.found[index] = stored = found;
  }
  changed = __syncthreads_or(changed);
  if (threadIdx.x == 0) *job.any_changed = changed;
}

// Copies strided weights to contiguous BF16. Each 32 x 32 tile passes through shared memory, so that the
// lanes can read along whichever axis has the smaller stride and still write along rows.
__global__ __launch_bounds__(kThreads) void pack_weights(const __grid_constant__ PkPackWeights job) {
  __shared__ float tile[kWarpSize][kWarpSize + 1];
  if (!*job.only_if) return;
  const bool reads_columns = job.strides[1] < job.strides[2];
  const int64_t across = ceil_div(job.width, kWarpSize), down = ceil_div(job.rows, kWarpSize);
  const int lane = lane_index(), warp = threadIdx.x / kWarpSize;
  for (int64_t index = blockIdx.x; index < job.experts * down * across; index += gridDim.x) {
    const int64_t expert = index / across / down;
    const int top = index / across % down * kWarpSize, left = index % across * kWarpSize;
#pragma unroll
    for (int line = warp; line < kWarpSize; line += kWarps) {
      const int row = reads_columns ? lane : line, column = reads_columns ? line : lane;
      if (top + row < job.rows && left + column < job.width)
        tile[row][column] = load_value(job.source, expert * job.strides[0] + (top + row) * job.strides[1] +
                                                       (left + column) * job.strides[2]);
    }
    __syncthreads();
#pragma unroll
    for (int row = warp; row < kWarpSize; row += kWarps) {
      if (top + row < job.rows && left + lane < job.width)
        job.bf16[(expert * job.target_rows + top + row) * job.width + left + lane] =
            bf16x2::pack(tile[row][lane], 0.f);
    }
    __syncthreads();
  }
}

}  // namespace
}  // namespace prime_kernels

using namespace prime_kernels;

int pk_find_changes(const PkFindChanges* job, int32_t grid, void* stream) {
  if (const cudaError_t status = launch<hash_samples>({dim3(grid, job->count), kThreads}, stream, *job))
    return status;
  return launch<compare_fingerprints>({1, job->count * kWarpSize}, stream, *job, grid);
}

int pk_pack_weights(const PkPackWeights* job, int32_t grid, void* stream) {
  return launch<pack_weights>({grid, kThreads}, stream, *job);
}
