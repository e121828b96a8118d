// The weight formats with one code in a byte. Listing a Codec here gives it the portable GEMM, Hopper's
// and both narrow ones. Block FP8 is not among them, since its values are not exact in BF16.
#pragma once

#include <cuda_runtime.h>

#include "common/fp8.cuh"
#include "common/mxfp8.cuh"

namespace prime_kernels {

// Calls `body` with the format's Codec as its template argument.
template <class Body>
cudaError_t with_byte_codec(PkFormat format, Body body) {
  if (format == PK_MXFP8) return body.template operator()<mxfp8::Codec>();
  if (format == PK_E4M3) return body.template operator()<fp8::Codec<PK_E4M3>>();
  if (format == PK_E5M2) return body.template operator()<fp8::Codec<PK_E5M2>>();
  return cudaErrorInvalidValue;
}

}  // namespace prime_kernels
