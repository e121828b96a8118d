// Casts to any floating-point type, with an optional scale and amax. The source is either another tensor, or
// the FP32 partial results of a GEMM, which are summed first.
#include <cfloat>

#include "abi/dense.h"
#include "common/amax.cuh"
#include "common/launch.cuh"
#include "common/values.cuh"

namespace prime_kernels::dense {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kRun = 8;
constexpr int kRunsPerThread = PK_CAST_BLOCK_VALUES / kRun / kThreads;

template <PkFloat kType>
constexpr float kLargest = kType == PK_FLOAT_FP16   ? 65504.f
                           : kType == PK_FLOAT_BF16 ? 0x1.FEp127f
                                                    : FLT_MAX;

__device__ __forceinline__ float scale_of(const PkCastTarget& target) {
  return target.scale ? *target.scale : 1.f;
}

template <PkFloat kType>
__device__ __forceinline__ float saturate(float scaled, float source) {
  // The conversion to FP8 saturates by itself.
  if (kFloatBytes<kType> == 1) return scaled;
  return fabsf(scaled) > kLargest<kType> && !isinf(source) ? copysignf(kLargest<kType>, scaled) : scaled;
}

template <PkFloat kSource, int kRuns, bool kWhole>
__device__ __forceinline__ void cast_runs(const void* source, const PkCastTarget& target, int64_t first,
                                          int64_t count, Amax& amax) {
  using Source = Values<kSource, kRun>;
  const auto index = [&](int run) { return first + (run * kThreads + threadIdx.x) * kRun; };
  Source held[kRuns];
#pragma unroll
  for (int i = 0; i < kRuns; ++i)
    held[i] = kWhole ? Source::load(source, index(i)) : Source::load_before(source, index(i), count);
  const float scale = scale_of(target);
  with_float<PK_ALL_FLOATS>(target.values.type, [&]<PkFloat kTarget>() {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      float x[kRun];
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        amax.include(held[i][j]);
        x[j] = saturate<kTarget>(__fmul_rn(held[i][j], scale), held[i][j]);
      }
      const auto rounded = Values<kTarget, kRun>::round(x);
      kWhole ? rounded.store(target.values.data, index(i))
             : rounded.store_before(target.values.data, index(i), count);
    }
  });
}

template <PkFloat kSource>
__global__ __launch_bounds__(kThreads) void cast_values(const void* source, const PkCastTarget target,
                                                        int64_t count) {
  pdl_wait();
  int64_t first = int64_t(blockIdx.x) * PK_CAST_BLOCK_VALUES;
  Amax amax;
  if (first + PK_CAST_BLOCK_VALUES <= count) {
    cast_runs<kSource, kRunsPerThread, true>(source, target, first, count, amax);
  } else {
#pragma unroll 1
    for (; first < count; first += kThreads * kRun)
      cast_runs<kSource, 1, false>(source, target, first, count, amax);
  }
  amax.add_to(target.amax);
}

// Calls `body(i, value)` for each of the eight values that start at `index`. It does nothing for a null
// tensor.
template <class Body>
__device__ __forceinline__ void for_each_value(const PkValues& tensor, int64_t index, Body body) {
  if (!tensor.data) return;
  with_float<PK_WIDE_FLOATS>(tensor.type, [&]<PkFloat kType>() {
    const auto values = Values<kType, kRun>::load(tensor.data, index);
#pragma unroll
    for (int i = 0; i < kRun; ++i) body(i, values[i]);
  });
}

// Each thread sums and casts eight consecutive values.
__global__ __launch_bounds__(kThreads) void reduce_partials(const PkPartials job, const PkCastTarget target) {
  pdl_wait();
  const int64_t index = (int64_t(blockIdx.x) * kThreads + threadIdx.x) * kRun;
  Amax amax;
  if (index < job.count) {
    using Partials = Values<PK_FLOAT_FP32, kRun>;
    const Partials first = Partials::load(job.partials, index);
    float x[kRun];
#pragma unroll
    for (int i = 0; i < kRun; ++i) x[i] = first[i];
#pragma unroll 4
    for (int split = 1; split < job.splits; ++split) {
      const Partials partials = Partials::load(job.partials, split * job.count + index);
#pragma unroll
      for (int i = 0; i < kRun; ++i) x[i] = __fadd_rn(x[i], partials[i]);
    }
    for_each_value(job.addend, index, [&](int i, float value) { x[i] = __fmaf_rn(job.beta, value, x[i]); });
    const float scale = scale_of(target);
    with_float<PK_ALL_FLOATS>(target.values.type, [&]<PkFloat kType>() {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        amax.include(x[i]);
        // The conversion to FP8 would saturate an Inf and so hide it. NaN keeps the error visible.
        x[i] = kFloatBytes<kType> == 1 && isinf(x[i]) ? __uint_as_float(0x7FFFFFFFu) : __fmul_rn(x[i], scale);
      }
      Values<kType, kRun>::round(x).store(target.values.data, index);
    });
  }
  amax.add_to(target.amax);
}

cudaError_t zero_amax(const PkCastTarget& target, void* stream) {
  if (!target.amax) return cudaSuccess;
  return cudaMemsetAsync(target.amax, 0, sizeof(float), static_cast<cudaStream_t>(stream));
}

}  // namespace
}  // namespace prime_kernels::dense

using namespace prime_kernels;

int pk_cast(PkValues source, PkCastTarget target, int64_t count, int32_t grid, void* stream) {
  if (const cudaError_t status = dense::zero_amax(target, stream); status || grid == 0) return status;
  return dispatch<PK_ALL_FLOATS>(source.type, [&]<PkFloat kSource>() {
    return launch<dense::cast_values<kSource>>({.grid = grid, .threads = dense::kThreads, .pdl = true},
                                               stream, source.data, target, count);
  });
}

int pk_reduce_partials(const PkPartials* partials, PkCastTarget target, int32_t grid, void* stream) {
  if (const cudaError_t status = dense::zero_amax(target, stream); status || grid == 0) return status;
  return launch<dense::reduce_partials>({.grid = grid, .threads = dense::kThreads, .pdl = true}, stream,
                                        *partials, target);
}
