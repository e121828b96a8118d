// Wrappers for the tensor-core instructions that a single warp issues: ldmatrix and mma.sync.
#pragma once

#include "common/warp.cuh"

namespace prime_kernels::gemm {

// One lane's registers of an MMA operand that is 16 rows by 32 bytes of K. The lane holds two rows, lane / 4
// and lane / 4 + 8. Of each row it holds the four bytes at offset 4 * (lane % 4), and the four that lie 16
// bytes later.
struct Fragment {
  uint32_t pairs[4];
};

// Loads four matrices of 8 rows by 16 bytes with ldmatrix. Each lane passes the address of one row.
__device__ __forceinline__ void load_matrices(uint32_t (&matrices)[4], const uint4* smem_row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(shared_address(smem_row))
               : "memory");
}

// The row whose address this lane passes to `load_matrices`. The four matrices are the quarters of a
// fragment: `mn` and `k` say which half of it along each axis, and `row` is the row within that quarter.
struct LaneMatrix {
  int mn, k, row;
};

// kMNFirst orders the quarters along M or N first, as mma.sync wants its first operand. Otherwise they are
// ordered along K first, as it wants its second.
template <bool kMNFirst>
__device__ __forceinline__ LaneMatrix lane_matrix() {
  const int matrix = lane_index() / 8, row = lane_index() % 8;
  return {kMNFirst ? matrix % 2 : matrix / 2, kMNFirst ? matrix / 2 : matrix % 2, row};
}

// Adds one K step, of 16 BF16 values, to 16 x 8 accumulators.
__device__ __forceinline__ void multiply_step(float* acc, const uint32_t (&a)[4], const uint32_t* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

}  // namespace prime_kernels::gemm
