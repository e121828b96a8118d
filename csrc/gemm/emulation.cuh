// Decodes codes and block scales as the PTX manual says that Blackwell's tensor cores do. Only sm_120's
// emulator uses this. The real instruction has run in an interpreter, not on the chip.
#pragma once

#include <cuda_fp8.h>

#include <cmath>
#include <cstdint>

#include "abi/tensors.h"

namespace prime_kernels::gemm::emulation {

template <PkFormat kFormat>
__device__ __forceinline__ float element(const void* data, int64_t index) {
  if constexpr (kFormat == PK_MXFP8) {
    return float(static_cast<const __nv_fp8_e4m3*>(data)[index]);
  } else if constexpr (kFormat == PK_MXFP4) {
    // The code lies in the middle of a byte. The manual calls the other bits padding, and does not say that
    // they are ignored. So a set one gives NaN here.
    const uint8_t byte = static_cast<const uint8_t*>(data)[index], code = byte >> 2;
    return byte & 0xC3 ? NAN : element<PK_NVFP4>(&code, 0);
  } else {
    // Nibble i is twice the magnitude of E2M1 code i.
    constexpr uint32_t kHalves = 0xC8643210;
    const uint32_t code = static_cast<const uint8_t*>(data)[index / 2] >> index % 2 * 4;
    return (kHalves >> code % 8 * 4 & 15) * (code & 8 ? -0.5f : 0.5f);
  }
}

// An NVFP4 scale has no sign bit, and the manual does not say what a set top bit does. Such a byte gives NaN
// here, so that nothing can come to rely on it.
template <PkFormat kFormat>
__device__ __forceinline__ double scale(uint8_t byte) {
  if constexpr (kFormat == PK_NVFP4) return byte < 0x80 ? element<PK_MXFP8>(&byte, 0) : NAN;
  return byte < 0xFF ? ldexp(1.0, byte - 127) : NAN;
}

}  // namespace prime_kernels::gemm::emulation
