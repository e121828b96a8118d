// How BF16 operands lie in shared memory, on every back end.
//
// A stage covers 64 values of the depth, as four tensor-core steps. Step s sums the 16 consecutive values
// from 16 s, and steps run in rising order. Every kernel keeps to that, so tile shapes never change a bit.
#pragma once

#include "abi.h"
#include "common/warp.cuh"

namespace prime_kernels::gemm {

constexpr int kStageDepth = PK_GEMM_STAGE_DEPTH;
constexpr int kStepDepth = 16;
constexpr int kSteps = kStageDepth / kStepDepth;

// A line is 64 BF16 values, in 8 chunks. A box is 64 lines.
constexpr int kLineValues = 64;
constexpr int kLineChunks = 8;
constexpr int kLineBytes = kLineChunks * sizeof(uint4);
constexpr int kChunkValues = kLineValues / kLineChunks;
constexpr int kBoxLines = 64;
constexpr int kBoxChunks = kBoxLines * kLineChunks;
static_assert(kLineValues == kStageDepth && kBoxLines == PK_SM90_BOX);

// Which axis of an operand is contiguous in memory, and so runs along a line.
enum class Major { kDepth, kOuter };

template <PkProduct kProduct>
constexpr Major kLeftMajor = kProduct == PK_WEIGHT_GRADIENT ? Major::kOuter : Major::kDepth;
template <PkProduct kProduct>
constexpr Major kRightMajor =
    kProduct == PK_FORWARD || kProduct == PK_TRANSPOSED_WEIGHT_GRADIENT ? Major::kDepth : Major::kOuter;

// The index of a chunk under the 128-byte swizzle of TMA and wgmma, which also frees ldmatrix of conflicts.
__device__ __forceinline__ int swizzled(int line, int chunk) {
  return line * kLineChunks + (chunk ^ (line & 7));
}

// The chunk that lies `lines`, a multiple of 8, and `chunks` after a swizzled one, whose index has none of
// the bits of `chunks`. Made from the address, it needs no register of its own through a mainloop.
__device__ __forceinline__ uint4* chunk_after(const uint4* first, int lines, int chunks) {
  const uint32_t address = (shared_address(first) ^ chunks * uint32_t{sizeof(uint4)}) + lines * kLineBytes;
  return static_cast<uint4*>(__cvta_shared_to_generic(address));
}

}  // namespace prime_kernels::gemm
