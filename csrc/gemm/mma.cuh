// The tensor-core instructions of one warp.
#pragma once

#include "common/warp.cuh"

namespace prime_kernels::gemm {

// A lane's share of one step of 16 lines, 32 bytes deep: lines lane / 4 and 8 below, by bytes 4 * (lane % 4)
// and 16 further.
struct Fragment {
  uint32_t pairs[4];
};

// Four matrices of 8 lines by 16 bytes. Each lane names one line.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const uint4* line) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(line))
               : "memory");
}

// 16 x 8 sums, over 16 BF16 values.
__device__ __forceinline__ void multiply_step(float* sums, const uint32_t (&a)[4], const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace prime_kernels::gemm
