// Kernel launches that return their status.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

namespace prime_kernels {

struct LaunchShape {
  dim3 grid;
  int threads;
  int cluster = 1;
  // The kernel opens with `follow_previous_kernel`, so it may start before that one has ended.
  bool follows = false;
};

// Waits until the stream's earlier work is done and visible, then lets the next kernel start and wait
// likewise. No thread may touch global memory before this.
__device__ __forceinline__ void follow_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Once a kernel and device: asks for its dynamic shared memory, and finds whether its code has the wait
// above, which PTX for an older GPU has not. The tests read each kernel's shared memory from the symbol of
// `prepared`.
template <auto kKernel, int kBytes>
cudaError_t prepare_kernel(bool& can_follow) {
  static std::atomic<uint64_t> prepared{0}, following{0};
  int device;
  if (const cudaError_t status = cudaGetDevice(&device)) return status;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (prepared & bit) {
    can_follow = following & bit;
    return cudaSuccess;
  }
  cudaFuncAttributes attributes;
  if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kKernel)) return status;
  if (const cudaError_t status =
          cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes))
    return status;
  can_follow = attributes.ptxVersion >= 90;
  following |= can_follow ? bit : 0;
  prepared |= bit;
  return cudaSuccess;
}

template <auto kKernel, int kSharedBytes = 0, class... Arguments>
cudaError_t launch(LaunchShape shape, void* stream, const Arguments&... arguments) {
  bool can_follow = false;
  if (kSharedBytes > 0 || shape.follows) {
    if (const cudaError_t status = prepare_kernel<kKernel, kSharedBytes>(can_follow)) return status;
  }
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), kSharedBytes, static_cast<cudaStream_t>(stream),
                            attributes};
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  if (shape.follows && can_follow) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

// Calls `body` with `value` as its template argument, if that is one of kValues.
template <auto... kValues, class Value, class Body>
cudaError_t dispatch(Value value, Body body) {
  cudaError_t status = cudaErrorInvalidValue;
  ((value == kValues ? void(status = body.template operator()<kValues>()) : void()), ...);
  return status;
}

// The same for the one of Types that has this kName.
template <class... Types, class Name, class Body>
cudaError_t dispatch_by_name(Name name, Body body) {
  cudaError_t status = cudaErrorInvalidValue;
  ((name == Types::kName ? void(status = body.template operator()<Types>()) : void()), ...);
  return status;
}

}  // namespace prime_kernels
