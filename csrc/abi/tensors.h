// The types that every part of the C ABI shares: groups of rows, formats and the tensors of an operand.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Sizes that the planner and the kernels must agree on.
enum {
  PK_MAX_GROUPS = 1024,

  // The threads in a thread block of the quantizers, and of most other kernels that are not GEMMs.
  PK_QUANTIZE_THREADS = 256,
};

// Divides `rows` rows into `count` groups. Group g has the rows from ends[g - 1], or from 0 for the first
// group, up to but not including ends[g]. On a GPU, the host never reads `ends`, so kernels must not trust
// its values. If `ends` is null, one group has all the rows. PkMxfp8Operand and a split weight gradient (see
// PkGemm's `partials`) give a null `ends` other meanings.
typedef struct {
  const int32_t* ends;
  int32_t count;
  int32_t rows;
} PkGroups;

// A tensor of ids, such as the experts that the router chose. They are int64 if `wide` is set, or else int32.
typedef struct {
  const void* data;
  bool wide;
} PkIds;

// The format of a GEMM's operand.
typedef enum {
  PK_BF16,
  PK_NVFP4,
  PK_MXFP8,
  PK_E4M3,
  PK_E5M2,
  // Weights in the layout of common/shuffled.cuh. Only the GEMMs with "shuffled" in their names read it.
  PK_SHUFFLED_NVFP4,
  PK_FP8_BLOCK,
  // Only weights have this format.
  PK_MXFP4,
  // NVFP4 weights as they multiply FP8 activations: see nvfp4::rounded in common/nvfp4.cuh.
  PK_ROUNDED_NVFP4,
  // The activations that multiply four-bit weights on Hopper's FP8 tensor cores: see common/interleaved.cuh.
  PK_INTERLEAVED_FP8
} PkFormat;

typedef enum { PK_FLOAT_BF16, PK_FLOAT_FP16, PK_FLOAT_FP32, PK_FLOAT_E4M3, PK_FLOAT_E5M2 } PkFloat;

// A tensor of floating-point values that have no block scales.
typedef struct {
  void* data;
  PkFloat type;
} PkValues;

// An optional gather. If `sources` is not null, row r of the operand is read from row sources[r] of a tensor
// that has `rows` rows. An index that is out of range is clamped.
typedef struct {
  const int32_t* sources;
  int32_t rows;
} PkGather;

// The tensors of a GEMM's operand. Its format decides which of them exist:
//
//   BF16         only `data`
//   NVFP4        `data`, block scales and global scales
//   plain FP8    `data`, and optionally global scales
//   the others   `data` and block scales
//
// In weights, row r of expert e has the global scale global_scales[per_row_global_scales ? e * rows + r : e].
typedef struct {
  void* data;
  uint8_t* block_scales;
  float* global_scales;
  bool per_row_global_scales;
} PkOperand;

const char* pk_error_string(int status);

#ifdef __cplusplus
}
#endif
