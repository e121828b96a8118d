// The layout of BF16 operands in shared memory, which the GEMM kernels of every back end but CUTLASS share.
// docs/architecture.md defines the words that these kernels use, under "Words".
//
// The usual stage covers kStageK = 64 values of K, as four K steps of the BF16 tensor cores. Step s sums the
// 16 consecutive values from 16 s on, and the steps run in rising order. Kernels with longer or shorter
// stages keep that order. So unless K is split, the choice among these kernels and their tile shapes never
// changes a bit of the result.
#pragma once

#include "abi/gemm.h"
#include "common/warp.cuh"

namespace prime_kernels::gemm {

constexpr int kStageK = PK_GEMM_STAGE_K;
constexpr int kStepK = 16;
constexpr int kSteps = kStageK / kStepK;

// A row of shared memory is 64 BF16 values, in 8 chunks of 16 bytes. A box is 64 such rows.
constexpr int kSmemRowValues = 64;
constexpr int kSmemRowChunks = 8;
constexpr int kSmemRowBytes = kSmemRowChunks * sizeof(uint4);
constexpr int kChunkValues = kSmemRowValues / kSmemRowChunks;
constexpr int kBoxRows = 64;
constexpr int kBoxChunks = kBoxRows * kSmemRowChunks;
static_assert(kSmemRowValues == kStageK && kBoxRows == PK_SM90_BOX);

// Which axis of an operand is contiguous in memory, and so runs along a row of shared memory.
enum class Major { kK, kMN };

template <PkProduct kProduct>
constexpr Major kAMajor = kProduct == PK_WEIGHT_GRADIENT ? Major::kMN : Major::kK;
template <PkProduct kProduct>
constexpr Major kBMajor =
    kProduct == PK_FORWARD || kProduct == PK_TRANSPOSED_WEIGHT_GRADIENT ? Major::kK : Major::kMN;

// The index of a chunk under the 128-byte swizzle that TMA and wgmma use. The same swizzle lets ldmatrix read
// without bank conflicts.
__device__ __forceinline__ int swizzled(int smem_row, int chunk) {
  return smem_row * kSmemRowChunks + (chunk ^ (smem_row & 7));
}

// Returns the chunk that lies `smem_rows` rows and `chunks` chunks after the swizzled chunk `first`.
// `smem_rows` must be a multiple of 8. `chunks` is applied by XOR, so it must share no set bit with the
// unswizzled chunk index of `first`. The result is computed from the address alone, so no further register
// stays occupied through the mainloop.
__device__ __forceinline__ uint4* chunk_after(const uint4* first, int smem_rows, int chunks) {
  const uint32_t address =
      (shared_address(first) ^ chunks * uint32_t{sizeof(uint4)}) + smem_rows * kSmemRowBytes;
  return static_cast<uint4*>(__cvta_shared_to_generic(address));
}

}  // namespace prime_kernels::gemm
