// Lists the weight formats that have one code in each byte. Adding a Codec (see nvfp4.cuh) here makes its
// format available in the portable and the Hopper GEMMs, both wide and narrow. Block FP8 is not listed,
// because a code times its FP32 scale is not exact in BF16.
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
