// The C ABI between Rust and the device code. Rust checks every size and address before it calls a launcher.
// Each launcher enqueues its work on `stream` and returns a cudaError_t. Its `grid` is a number of thread
// blocks, which Rust plans.
//
// Rust binds this whole file. Device code includes only the parts that it uses, so that an edit to one part
// does not recompile every kernel.
//
// These words recur in the parts. docs/architecture.md and docs/numerics.md say more about them.
//
//   group       the rows that belong to one expert. There are G groups, and M rows in all
//   width       the number of values in a row
//   code        a quantized value, before any scale is applied
//   decode      to multiply codes by their block scales, which is exact in BF16 for NVFP4 and MXFP8. To
//               dequantize is to apply any global scale too, and round
//   scale tile  the block scales of 128 rows by 4 blocks. Each group starts on a new row of tiles, so a
//               tensor of scales has more rows, `scale_rows`, than its tensor of codes
//   span        128 consecutive values of a row: four MXFP8 blocks, or one block of block FP8
//   form        a matrix quantized in one direction, with its blocks along its rows or along its columns
//   narrow      describes the GEMM kernels for few rows in a group. The other kernels are wide
#pragma once

#include "abi/dense.h"
#include "abi/epilogue.h"
#include "abi/gemm.h"
#include "abi/quantize.h"
#include "abi/refresh.h"
#include "abi/routing.h"
#include "abi/tensors.h"
