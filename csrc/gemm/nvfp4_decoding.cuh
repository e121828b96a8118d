// NVFP4 weights to tensor-core fragments, for the wide and the narrow GEMMs.
//
// A fragment wants one byte from each word of a row's codes: the byte whose index is the lane's in its quad.
// Both decoders take the 16 bytes of two K steps, and give the lane's four pairs, each times its block's
// scale and nvfp4::kDecodeShortfall times too small.
#pragma once

#include "common/nvfp4.cuh"
#include "common/warp.cuh"

namespace prime_kernels::gemm {

// For these decoders, scales keep their true values, and the codes take the shortfall.
struct Nvfp4Scales : nvfp4::Codec {
  static __device__ __forceinline__ uint32_t decode_scales(uint32_t bytes) {
    return e4m3::to_bf16_pair(bytes);
  }
};

// Decodes by permutes alone. Each code first gets a bias of 96, which gives all the same exponent, so they
// differ in one byte. The multiply-add by the scale removes the bias exactly.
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
  // Of 96 / 128.
  static constexpr uint32_t kHighByte = 0x3F, kMinusBias = 0xBF40BF40u;

  // The four codes in the low bytes of `codes`.
  static __device__ __forceinline__ void decode_biased(uint32_t codes, uint32_t* pairs) {
    // A code whose top bit is set gives zero. threadIdx.y is zero, and keeps the entries in a register: ptxas
    // would load a constant again for each use.
    const auto pick = [](uint64_t entries, uint32_t codes) {
      uint32_t bytes;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(bytes)
          : "r"(uint32_t(entries) + threadIdx.y), "r"(uint32_t(entries >> 32)), "r"(codes));
      return bytes;
    };
    // Each entry is 64 plus twice the code's value.
    const uint32_t low_bytes = pick(0x4C484644'43424140, codes) + pick(0x34383A3C'3D3E3F40, codes ^ 0x8888);
    pairs[0] = __byte_perm(low_bytes, kHighByte, 0x4140);
    pairs[1] = __byte_perm(low_bytes, kHighByte, 0x4342);
  }
};

// Looks each byte's pair up in shared memory: 12 instructions for 8 weights, where permutes take 19. Each
// lane has a copy of the table in its own bank.
class TableDecoder {
 public:
  static constexpr int kEntries = 256, kEntryBytes = kWarpSize * sizeof(uint32_t);

  // A kernel's dynamic shared memory starts with this.
  struct Table {
    uint4 entries[kEntries * kEntryBytes / sizeof(uint4)];
  };

  // The first `kThreads` threads share this, and then wait for each other.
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
    // One dot product picks the lane's byte and makes it an address.
    const uint32_t pick = uint32_t{kEntryBytes} << 8 * (lane_index() % 4),
                   own = shared_address(table()) + lane_index() * sizeof(uint32_t);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("ld.shared.b32 %0, [%1];" : "=r"(pairs[i]) : "r"(__dp4a((&words.x)[i], pick, own)));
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
