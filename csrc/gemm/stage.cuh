// How BF16 operands lie in shared memory, on every back end.
//
// A stage covers 64 values of K, as four K steps of the tensor cores. Step s sums the 16 consecutive values
// from 16 s on, and steps run in rising order. Every kernel keeps to that, so tile shapes never change a bit.
#pragma once

#include "abi.h"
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

// The index of a chunk under the 128-byte swizzle of TMA and wgmma, which also spares ldmatrix bank
// conflicts.
__device__ __forceinline__ int swizzled(int smem_row, int chunk) {
  return smem_row * kSmemRowChunks + (chunk ^ (smem_row & 7));
}

// The chunk that lies `smem_rows` rows (a multiple of 8) and `chunks` chunks after the swizzled chunk
// `first`, whose own chunk index must share no bit with `chunks`. It is computed from the address, so it
// takes no register through the mainloop.
__device__ __forceinline__ uint4* chunk_after(const uint4* first, int smem_rows, int chunks) {
  const uint32_t address =
      (shared_address(first) ^ chunks * uint32_t{sizeof(uint4)}) + smem_rows * kSmemRowBytes;
  return static_cast<uint4*>(__cvta_shared_to_generic(address));
}

}  // namespace prime_kernels::gemm
