// Intercepts the driver calls with which CUTLASS encodes its tensor maps. This header must come before CuTe's
// copy traits.
#pragma once

#include <cutlass/cutlass.h>

// The next header needs cutlass.h.
#include <cutlass/cuda_host_adapter.hpp>

namespace prime_kernels::gemm::sm100 {

// The status of the last encode that failed. CUTLASS has no way to return the status, and would abort the
// process.
inline thread_local CUresult encode_status = CUDA_SUCCESS;

inline CUresult after_encode(CUresult status, CUtensorMap* map) {
  if (status != CUDA_SUCCESS) encode_status = status;
  // The driver may set a bit that makes copies of small tensors fault (see src/cuda/gemm/tensor_map.rs). The
  // kernel points each map at one group after another, and any group may be small, so the bit is always
  // cleared.
  map->opaque[1] &= ~(uint64_t{1} << 21);
  return CUDA_SUCCESS;
}

}  // namespace prime_kernels::gemm::sm100

#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(encode)                                                  \
  [](CUtensorMap* map, auto... others) {                                                          \
    return prime_kernels::gemm::sm100::after_encode(cutlass::call_##encode(map, others...), map); \
  }
