// Launches kernels and returns their status, and turns run-time values into template arguments.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>

namespace prime_kernels {

struct LaunchShape {
  dim3 grid;
  int threads;
  int cluster = 1;
  // Allows programmatic dependent launch (PDL): the kernel may start before the previous one has ended. Such
  // a kernel must call `pdl_wait`.
  bool pdl = false;
  // The bytes at the end of the kernel's dynamic shared memory that this launch does not use or allocate.
  int unused_shared_bytes = 0;
};

// Lets the next kernel start, if its launch allows PDL.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the stream's earlier work is done and visible, and then lets the next kernel start. Before this
// call, no thread may write global memory, and a thread may read only tensors that are settled.
//
// A tensor is settled if some earlier kernel has waited for the tensor's last writer before it triggered.
// A kernel that is launched without PDL counts too. The read must bypass L1, which may hold stale data until
// the wait.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  pdl_trigger();
}

// Raises a kernel's limit on dynamic shared memory, and finds out whether its code has the PDL wait, which
// PTX built for a GPU before Hopper lacks. The work is done once for each kernel and device. The tests read
// each kernel's shared memory size from the mangled name of `prepared`.
template <auto kKernel, int kBytes>
cudaError_t prepare_kernel(bool& has_pdl_wait) {
  static std::atomic<uint64_t> prepared{0}, waiting{0};
  int device;
  if (const cudaError_t status = cudaGetDevice(&device)) return status;
  const uint64_t bit = device < 64 ? uint64_t{1} << device : 0;
  if (prepared & bit) {
    has_pdl_wait = waiting & bit;
    return cudaSuccess;
  }
  cudaFuncAttributes attributes;
  if (const cudaError_t status = cudaFuncGetAttributes(&attributes, kKernel)) return status;
  if (const cudaError_t status =
          cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes))
    return status;
  has_pdl_wait = attributes.ptxVersion >= 90;
  waiting |= has_pdl_wait ? bit : 0;
  prepared |= bit;
  return cudaSuccess;
}

template <auto kKernel, int kSharedBytes = 0, class... Arguments>
cudaError_t launch(LaunchShape shape, void* stream, const Arguments&... arguments) {
  bool has_pdl_wait = false;
  if (kSharedBytes > 0 || shape.pdl) {
    if (const cudaError_t status = prepare_kernel<kKernel, kSharedBytes>(has_pdl_wait)) return status;
  }
  cudaLaunchAttribute attributes[2]{};
  cudaLaunchConfig_t config{shape.grid, dim3(shape.threads), size_t(kSharedBytes - shape.unused_shared_bytes),
                            static_cast<cudaStream_t>(stream), attributes};
  if (shape.cluster > 1) {
    attributes[config.numAttrs].id = cudaLaunchAttributeClusterDimension;
    attributes[config.numAttrs++].val.clusterDim = {unsigned(shape.cluster), 1, 1};
  }
  if (shape.pdl && has_pdl_wait) {
    attributes[config.numAttrs].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[config.numAttrs++].val.programmaticStreamSerializationAllowed = 1;
  }
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

// Calls `body` with `value` as its template argument. It fails if `value` is not one of kValues.
template <auto... kValues, class Value, class Body>
cudaError_t dispatch(Value value, Body body) {
  cudaError_t status = cudaErrorInvalidValue;
  ((value == kValues ? void(status = body.template operator()<kValues>()) : void()), ...);
  return status;
}

// Calls `body` with the one of Types whose kName equals `name` as its template argument.
template <class... Types, class Name, class Body>
cudaError_t dispatch_by_name(Name name, Body body) {
  cudaError_t status = cudaErrorInvalidValue;
  ((name == Types::kName ? void(status = body.template operator()<Types>()) : void()), ...);
  return status;
}

}  // namespace prime_kernels
