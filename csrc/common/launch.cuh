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
};

// Dynamic shared memory past 48 KiB must be asked for, once a kernel and device. The tests read each kernel's
// need from the symbol of `devices_done`.
template <auto kKernel, int kBytes>
cudaError_t allow_shared_bytes() {
  static std::atomic<uint64_t> devices_done{0};
  int device;
  if (const cudaError_t status = cudaGetDevice(&device)) return status;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (devices_done & bit) return cudaSuccess;
  const cudaError_t status =
      cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes);
  if (status == cudaSuccess) devices_done |= bit;
  return status;
}

template <auto kKernel, int kSharedBytes = 0, class... Arguments>
cudaError_t launch(LaunchShape shape, void* stream, const Arguments&... arguments) {
  if constexpr (kSharedBytes > 0) {
    if (const cudaError_t status = allow_shared_bytes<kKernel, kSharedBytes>()) return status;
  }
  cudaLaunchConfig_t config{};
  config.gridDim = shape.grid;
  config.blockDim = shape.threads;
  config.dynamicSmemBytes = kSharedBytes;
  config.stream = static_cast<cudaStream_t>(stream);
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {unsigned(shape.cluster), 1, 1};
  config.attrs = &cluster;
  config.numAttrs = shape.cluster > 1 ? 1 : 0;
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

}  // namespace prime_kernels
