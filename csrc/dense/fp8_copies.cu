// Remakes AdamW's FP8 copy of each weight that has changed outside the optimizer. That is rare, so these
// kernels are not tuned. What matters is that they return at once for a weight that has not changed.
#include "abi/refresh.h"
#include "common/amax.cuh"
#include "common/launch.cuh"
#include "common/values.cuh"

namespace prime_kernels {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;

__device__ __forceinline__ int64_t first_value() { return blockIdx.x * kThreads + threadIdx.x; }

__global__ void clear_amaxes(const __grid_constant__ PkFp8Copies job) {
  if (job.changed[threadIdx.x]) *job.copies[threadIdx.x].amax = 0.f;
}

__global__ __launch_bounds__(kThreads) void find_amaxes(const __grid_constant__ PkFp8Copies job) {
  if (!job.changed[blockIdx.y]) return;
  const PkFp8Copy& copy = job.copies[blockIdx.y];
  Amax amax;
#pragma unroll 4
  for (int64_t i = first_value(); i < copy.count; i += gridDim.x * kThreads)
    amax.include(load_value(copy.weight, i));
  amax.add_to(copy.amax);
}

__global__ __launch_bounds__(kThreads) void cast_copies(const __grid_constant__ PkFp8Copies job) {
  if (!job.changed[blockIdx.y]) return;
  const PkFp8Copy& copy = job.copies[blockIdx.y];
  const float scale = __fmul_rn(__fadd_rn(*copy.amax, job.least_range), job.scale_per_range);
  const float factor = __fdiv_rn(1.f, scale);
  if (first_value() == 0) *copy.scale = scale;
#pragma unroll 4
  for (int64_t i = first_value(); i < copy.count; i += gridDim.x * kThreads)
    copy.codes[i] = e4m3::encode_pair(__fmul_rn(load_value(copy.weight, i), factor), 0.f);
}

}  // namespace
}  // namespace prime_kernels

int pk_recast_fp8_copies(const PkFp8Copies* job, int32_t grid, void* stream) {
  using namespace prime_kernels;
  const LaunchShape shape{dim3(grid, job->count), kThreads};
  if (const cudaError_t status = launch<clear_amaxes>({1, job->count}, stream, *job)) return status;
  if (const cudaError_t status = launch<find_amaxes>(shape, stream, *job)) return status;
  return launch<cast_copies>(shape, stream, *job);
}
