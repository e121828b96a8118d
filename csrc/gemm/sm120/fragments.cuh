// Which rows, columns and bytes each lane holds in sm_120's block-scaled mma.sync, according to the PTX
// manual (not run on the chip). The instruction computes 16 x 8 results over 32 bytes of K, in any format.
// `index` counts a lane's registers. A register holds four consecutive bytes. A byte of NVFP4 has its first
// code in the low nibble, and a byte of MXFP4 has one code, in its middle four bits.
#pragma once

namespace prime_kernels::gemm::sm120::fragments {

constexpr int kStepBytes = 32;

// Turns four packed codes of MXFP4, in the low 16 bits of `codes`, into a register of the instruction.
__host__ __device__ constexpr unsigned spread(unsigned codes) {
  const unsigned pairs = (codes | codes << 8) & 0x00FF00FF;
  return (pairs << 2 | pairs << 6) & 0x3C3C3C3C;
}

__host__ __device__ constexpr int a_row(int lane, int index) { return lane / 4 + index % 2 * 8; }
__host__ __device__ constexpr int a_byte(int lane, int index) { return lane % 4 * 4 + index / 2 * 16; }

__host__ __device__ constexpr int b_column(int lane) { return lane / 4; }
__host__ __device__ constexpr int b_byte(int lane, int index) { return lane % 4 * 4 + index * 16; }

__host__ __device__ constexpr int acc_row(int lane, int index) { return lane / 4 + index / 2 * 8; }
__host__ __device__ constexpr int acc_column(int lane, int index) { return lane % 4 * 2 + index % 2; }

// The lanes that supply the scales, when the instruction's byte and thread selectors are both zero. Byte i of
// a lane's word scales block i of its row or column.
__host__ __device__ constexpr int a_scale_row(int lane) { return lane / 4 + lane % 2 * 8; }
__host__ __device__ constexpr bool gives_a_scales(int lane) { return lane % 4 < 2; }
__host__ __device__ constexpr int b_scale_column(int lane) { return lane / 4; }
__host__ __device__ constexpr bool gives_b_scales(int lane) { return lane % 4 == 0; }

}  // namespace prime_kernels::gemm::sm120::fragments
