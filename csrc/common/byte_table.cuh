// Turns E2M1 codes into E4M3 bytes by looking them up in a table that fits two registers.
#pragma once

#include <cstdint>

namespace prime_kernels {

// Unlike __byte_perm, this does not mask the selector first.
__device__ __forceinline__ uint32_t permuted(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
  return bytes;
}

// Returns the bytes of the eight codes in `word`. `table` holds the bytes of the eight codes that have no
// sign bit.
__device__ __forceinline__ uint2 look_up_bytes(uint32_t word, uint2 table) {
  constexpr uint32_t kSigns = 0x80808080u;
  const uint32_t magnitudes = word & 0x77777777u;
  // The integer pipe bounds the callers, so a dot product and a multiply stand in for the two shifts.
  const uint32_t upper_magnitudes = __dp2a_lo(magnitudes, 0x0100u, 0u), raised = word * 16;
  // Each permute of `raised` and `word` puts the signs of four codes in the top bits of four bytes.
  return {permuted(table.x, table.y, magnitudes) ^ (permuted(raised, word, 0x5140) & kSigns),
          permuted(table.x, table.y, upper_magnitudes) ^ (permuted(raised, word, 0x7362) & kSigns)};
}

}  // namespace prime_kernels
