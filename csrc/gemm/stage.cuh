// How BF16 operands lie in shared memory, on every back end.
//
// A stage covers 64 values of the depth, as four tensor-core steps. Step s sums the 16 consecutive values
// from 16 s, and steps run in rising order. Every kernel keeps to that, so tile shapes never change a bit.
#pragma once

#include "abi.h"
#include "common/nvfp4.cuh"

namespace prime_kernels::gemm {

constexpr int kStageDepth = PK_GEMM_STAGE_DEPTH;
constexpr int kStepDepth = 16;
constexpr int kSteps = kStageDepth / kStepDepth;

// A line is 64 BF16 values, in 8 chunks. A box is 64 lines.
constexpr int kLineValues = 64;
constexpr int kLineChunks = 8;
constexpr int kChunkValues = kLineValues / kLineChunks;
constexpr int kBoxLines = 64;
constexpr int kBoxChunks = kBoxLines * kLineChunks;
static_assert(kLineValues == kStageDepth && kBoxLines == PK_SM90_BOX);

// Which axis of an operand is contiguous in memory, and so runs along a line.
enum class Major { kDepth, kOuter };

template <PkProduct kProduct>
constexpr Major kLeftMajor = kProduct == PK_WEIGHT_GRADIENT ? Major::kOuter : Major::kDepth;
template <PkProduct kProduct>
constexpr Major kRightMajor = kProduct == PK_FORWARD ? Major::kDepth : Major::kOuter;

// The index of a chunk under the 128-byte swizzle of TMA and wgmma, which also frees ldmatrix of conflicts.
__device__ __forceinline__ int swizzled(int line, int chunk) { return line * kLineChunks + (chunk ^ (line & 7)); }

// Decodes half a line: two NVFP4 blocks, whose scales are the low bytes of `scale_bytes`.
template <bool kPermuted = false>
__device__ __forceinline__ void decode_half_line(uint4* lines, int line, int half, uint4 codes,
                                                 uint32_t scale_bytes) {
  const uint32_t scales = e4m3::decode_pair(scale_bytes);
  const uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
  if constexpr (kPermuted) {
#pragma unroll
    for (int b = 0; b < 2; ++b) {
      uint32_t p[4], q[4];
      e2m1::decode_strided(words[2 * b], p);
      e2m1::decode_strided(words[2 * b + 1], q);
      const uint32_t s = bf16x2::broadcast(scales, b);
#pragma unroll
      for (int i = 0; i < 4; ++i) p[i] = bf16x2::multiply(p[i], s), q[i] = bf16x2::multiply(q[i], s);
      lines[swizzled(line, 4 * half + 2 * b)] = {p[0], p[2], q[0], q[2]};
      lines[swizzled(line, 4 * half + 2 * b + 1)] = {p[1], p[3], q[1], q[3]};
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t pairs[4];
    e2m1::decode(words[i], pairs);
#pragma unroll
    for (uint32_t& pair : pairs) pair = bf16x2::multiply(pair, bf16x2::broadcast(scales, i / 2));
    lines[swizzled(line, 4 * half + i)] = {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
}

}  // namespace prime_kernels::gemm
