// The shuffled layout of NVFP4 codes, which forward-only weights use on Hopper because it decodes in fewer
// instructions. docs/rollouts.md gives the position of every bit.
//
// Each run of 32 codes keeps its 16 bytes, and bits move only within the run. In a tensor-core instruction, a
// quad of four lanes shares a row. Word c of a run holds the four pairs of codes that lane c of the quad
// needs for two K steps: pair i is byte c of word i in the standard layout. Three of the pairs need only a
// rotation and a mask to become BF16. The fourth fills the leftover bits, and one multiply moves it into
// place.
#pragma once

#include "prime_kernels/e2m1.cuh"

namespace prime_kernels::shuffled {

constexpr int kRunValues = 32;

// Decodes a word to four BF16 pairs. As with e2m1::decode, the values are times 2^e2m1::kDecodeExponent.
__device__ __forceinline__ void decode(uint32_t word, uint32_t (&pairs)[4]) {
  constexpr uint32_t kCodeBits = 0x81C081C0u;
  pairs[0] = word & kCodeBits;
  pairs[1] = __funnelshift_r(word, word, 3) & kCodeBits;
  pairs[2] = __funnelshift_r(word, word, 6) & kCodeBits;
  pairs[3] = (word & 0x001B001Bu) * 0x4108u & kCodeBits;
}

// Decodes a word and applies the block scales. `scales` holds the scales of the run's two blocks, from
// nvfp4::Codec::decode_scales. Each product is exact, but too small by the factor nvfp4::kDecodeShortfall.
__device__ __forceinline__ void decode_scaled(uint32_t word, uint32_t scales, uint32_t (&pairs)[4]) {
  decode(word, pairs);
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[i] = bf16x2::multiply(pairs[i], bf16x2::broadcast(scales, i / 2));
}

// Takes a run in the standard layout, and returns word `index` of the shuffled run.
__device__ __forceinline__ uint32_t shuffle(uint4 run, int index) {
  uint32_t codes[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) codes[i] = ((&run.x)[i] >> 8 * index & 0xFF) * 0x1001 & 0x000F000F;
  const auto placed = [&](int i) {
    const uint32_t pair = e2m1::decode_pair(codes[i]);
    return __funnelshift_l(pair, pair, 3 * i);
  };
  return placed(0) | placed(1) | placed(2) | (codes[3] << 3 | codes[3] >> 2) & 0x001B001B;
}

// Converts a shuffled run back to the standard layout.
__device__ __forceinline__ uint4 unshuffle(uint4 run) {
  uint4 standard{};
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    uint32_t pairs[4];
    decode((&run.x)[index], pairs);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t codes = pairs[i] >> 6 & 0x00070007 | pairs[i] >> 12 & 0x00080008;
      (&standard.x)[i] |= ((codes | codes >> 12) & 0xFF) << 8 * index;
    }
  }
  return standard;
}

}  // namespace prime_kernels::shuffled
