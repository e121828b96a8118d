// Decodes four-bit weights in the standard layout to BF16 fragments, for the wide and the narrow GEMMs.
//
// Four neighbouring lanes (a quad) share a row of a fragment, and lane i of the quad needs byte i of each
// 32-bit word of that row's codes. Both decoders take 16 bytes of codes, which are two K steps, and the two
// blocks' scales as a BF16 pair. They return the lane's four BF16 pairs, in which each value is
// code * scale / nvfp4::kDecodeShortfall.
#pragma once

#include "common/byte_table.cuh"
#include "common/mxfp4.cuh"
#include "common/nvfp4.cuh"
#include "common/warp.cuh"
#include "gemm/scaling.cuh"

namespace prime_kernels::gemm {

// The next three structs are the Codecs for the decoders in this file. Each also has the Scaling of its GEMM,
// and a function `finish`, through which every decoded pair must pass.
//
// NVFP4's scales are decoded to their true values, and the Scaling multiplies the shortfall back.
struct Nvfp4Scales : nvfp4::Codec {
  using Scaling = Nvfp4DecodedScales;

  static __device__ __forceinline__ uint32_t decode_scales(uint32_t bytes) {
    return e4m3::to_bf16_pair(bytes);
  }

  static __device__ __forceinline__ uint32_t finish(uint32_t pair) { return pair; }
};

struct RoundedNvfp4Scales : Nvfp4Scales {
  static __device__ __forceinline__ uint32_t finish(uint32_t pair) { return nvfp4::rounded(pair); }
};

// MXFP4's scales make up the shortfall themselves. A scale above 2^120 overflows, and gives NaN or Inf.
struct Mxfp4Scales : mxfp4::Codec {
  using Scaling = Unscaled;

  static __device__ __forceinline__ uint32_t decode_scales(uint32_t bytes) {
    static_assert(nvfp4::kDecodeShortfall == 1 << 7);
    return bf16x2::multiply(mxfp4::Codec::decode_scales(bytes), bf16x2::power_of_two(7));
  }

  static __device__ __forceinline__ uint32_t finish(uint32_t pair) { return pair; }
};

// Decodes with byte permutes, and no table in memory. It first forms (96 + value) / 128 for each code. All
// such numbers have the same exponent and differ only in the low byte of their BF16 bits, which a permute can
// look up. The multiply-add that applies the scale then removes the bias of 96 exactly.
class PermutingDecoder {
 public:
  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], uint4 words, uint32_t scales) {
    const uint32_t pick = 0x40 + 0x11 * (lane_index() % 4), biases = bf16x2::multiply(scales, kMinusBias);
    decode_biased(__byte_perm(words.x, words.y, pick), pairs);
    decode_biased(__byte_perm(words.z, words.w, pick), pairs + 2);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      pairs[i] =
          bf16x2::multiply_add(pairs[i], bf16x2::broadcast(scales, i / 2), bf16x2::broadcast(biases, i / 2));
  }

 private:
  static_assert(nvfp4::kDecodeShortfall == 128);
  // The high byte of 96 / 128 in BF16, and -96 / 128 as a BF16 pair.
  static constexpr uint32_t kHighByte = 0x3F, kMinusBias = 0xBF40BF40u;

  // Decodes the four codes in the low 16 bits of `codes` to two pairs, which still have the bias.
  static __device__ __forceinline__ void decode_biased(uint32_t codes, uint32_t* pairs) {
    // Looks up each code among the eight bytes of `entries`. A code whose top bit is set gives zero. Adding
    // threadIdx.y, which is zero, keeps the entries in a register: ptxas would load a constant again for each
    // use.
    const auto pick = [](uint64_t entries, uint32_t codes) {
      return permuted(uint32_t(entries) + threadIdx.y, entries >> 32, codes);
    };
    // Each entry is 64 plus twice the code's value. The first lookup serves the positive codes, and the
    // second the negative ones.
    const uint32_t low_bytes = pick(0x4C484644'43424140, codes) + pick(0x34383A3C'3D3E3F40, codes ^ 0x8888);
    pairs[0] = __byte_perm(low_bytes, kHighByte, 0x4140);
    pairs[1] = __byte_perm(low_bytes, kHighByte, 0x4342);
  }
};

// Decodes by looking up each byte, which is two codes, in a table in shared memory. That takes 12
// instructions for 8 weights, where PermutingDecoder takes 19. To avoid bank conflicts, each lane has a copy
// of the table in its own bank.
class TableDecoder {
 public:
  static constexpr int kEntries = 256, kEntryBytes = kWarpSize * sizeof(uint32_t);

  // A kernel that uses this decoder must put a Table at the very start of its dynamic shared memory.
  struct Table {
    uint4 entries[kEntries * kEntryBytes / sizeof(uint4)];
  };

  // The thread block's first kThreads threads call this. They must synchronize before any of them decodes.
  template <int kThreads>
  static __device__ __forceinline__ void fill() {
    constexpr int kCopies = kEntryBytes / sizeof(uint4);
#pragma unroll 4
    for (uint32_t i = threadIdx.x; i < kEntries * kCopies; i += kThreads) {
      const uint32_t pair = bf16x2::multiply(e2m1::decode_pair(i / kCopies * 0x1001 & 0x000F000F),
                                             bf16x2::power_of_two(e4m3::kDecodeExponent));
      table()[i] = {pair, pair, pair, pair};
    }
  }

  static __device__ __forceinline__ void decode(uint32_t (&pairs)[4], uint4 words, uint32_t scales) {
    // One dp4a both selects the lane's byte of a word and turns that byte into the address of its entry.
    const uint32_t pick = uint32_t{kEntryBytes} << 8 * (lane_index() % 4),
                   lane_table = shared_address(table()) + lane_index() * sizeof(uint32_t);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("ld.shared.b32 %0, [%1];" : "=r"(pairs[i]) : "r"(__dp4a((&words.x)[i], pick, lane_table)));
      pairs[i] = bf16x2::multiply(pairs[i], bf16x2::broadcast(scales, i / 2));
    }
  }

 private:
  static __device__ __forceinline__ uint4* table() {
    extern __shared__ __align__(1024) uint4 shared[];
    return shared;
  }
};

}  // namespace prime_kernels::gemm
