// The four pairings of plain FP8, for the kernels that multiply them on the FP8 tensor cores.
#pragma once

#include "abi.h"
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
