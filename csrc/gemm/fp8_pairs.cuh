// Dispatches on the formats of a plain FP8 GEMM, in which A and B are each E4M3 or E5M2. The kernels that use
// the FP8 tensor cores are compiled for all four pairs.
#pragma once

#include "abi/gemm.h"
#include "common/launch.cuh"

namespace prime_kernels::gemm {

// Calls `body` with the formats of A and of B as its template arguments.
template <class Body>
cudaError_t with_fp8_pair(const PkGemm& gemm, Body body) {
  return dispatch<PK_E4M3, PK_E5M2>(gemm.a_format, [&]<PkFormat kA>() {
    return dispatch<PK_E4M3, PK_E5M2>(gemm.format,
                                      [&]<PkFormat kB>() { return body.template operator()<kA, kB>(); });
  });
}

}  // namespace prime_kernels::gemm
