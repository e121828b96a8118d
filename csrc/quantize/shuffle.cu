// Converts NVFP4 weights' codes between the standard layout and the shuffled one.
#include "abi/quantize.h"
#include "common/launch.cuh"
#include "common/shuffled.cuh"

namespace prime_kernels::shuffled {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;

__global__ __launch_bounds__(kThreads) void shuffle_codes(const uint4* source, uint4* target, int64_t runs,
                                                          bool undoes) {
  for (int64_t index = blockIdx.x * kThreads + threadIdx.x; index < runs; index += gridDim.x * kThreads) {
    const uint4 run = source[index];
    target[index] =
        undoes ? unshuffle(run) : uint4{shuffle(run, 0), shuffle(run, 1), shuffle(run, 2), shuffle(run, 3)};
  }
}

}  // namespace
}  // namespace prime_kernels::shuffled

int pk_shuffle_codes(const void* source, void* target, int64_t runs, bool undoes, int32_t grid,
                     void* stream) {
  using namespace prime_kernels;
  return launch<shuffled::shuffle_codes>({grid, shuffled::kThreads}, stream,
                                         static_cast<const uint4*>(source), static_cast<uint4*>(target), runs,
                                         undoes);
}
