// Loads tensor-core fragments by ldmatrix from swizzled boxes in shared memory, as stage.cuh lays them out.
#pragma once

#include "gemm/mma.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm {

// `load` reads K step `step` of a box's `index`th group of 16 rows (for A) or 16 columns (for B). It
// transposes an operand that is contiguous along M or N. See `lane_matrix` in mma.cuh for kMNFirst.
struct BoxFragment : Fragment {
  template <Major kMajor, bool kMNFirst>
  __device__ __forceinline__ void load(const uint4* box, int index, int step) {
    const auto [mn, k, smem_row] = lane_matrix<kMNFirst>();
    if constexpr (kMajor == Major::kK) {
      load_matrices(pairs, chunk_after(box + swizzled(8 * mn + smem_row, k), 16 * index, 2 * step));
    } else {
      asm volatile(
          "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
          : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
          : "r"(shared_address(chunk_after(box + swizzled(8 * k + smem_row, mn), 16 * step, 2 * index)))
          : "memory");
    }
  }
};

}  // namespace prime_kernels::gemm
