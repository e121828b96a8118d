// The only door from Rust to the device code. Rust has checked every size and address by the time that a
// launcher sees it. Each launcher enqueues work on `stream` and returns a cudaError_t.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Sizes that the planner and the kernels must agree on.
enum {
  PK_MAX_GROUPS = 1024,

  PK_QUANTIZE_THREADS = 256,
  PK_QUANTIZE_BLOCKS_PER_THREAD = 4,

  PK_GEMM_STAGE_DEPTH = 64,
  PK_SM80_TILE_ROWS = 128,
  PK_SM80_TILE_COLUMNS = 128,
  PK_SM90_TILE_ROWS = 256,
  PK_SM90_TILE_COLUMNS = 128,
  PK_SM90_CLUSTER = 2,
  // BF16 tensors move in square boxes of this side.
  PK_SM90_BOX = 64,
  // The extent of a ragged tensor map's row dimension (see gemm/sm90/tma.cuh).
  PK_SM90_RAGGED_ROWS = 1 << 30,
};

// Group g owns rows ends[g - 1] .. ends[g] of `rows`. The values in `ends` are not trusted.
typedef struct {
  const int32_t* ends;
  int32_t count;
  int32_t rows;
} PkGroups;

// A BF16 tensor has `data` alone. Row r of a weight's expert e has the global scale
// global_scales[per_row_global_scales ? e * rows + r : e].
typedef struct {
  void* data;
  uint8_t* block_scales;
  float* global_scales;
  bool per_row_global_scales;
} PkOperand;

typedef enum { PK_FLASHINFER, PK_FLASHINFER_EXACT, PK_PRIME } PkArithmetic;

typedef struct {
  PkArithmetic arithmetic;
  bool four_over_six;
  bool inf_is_nan;
} PkRecipe;

typedef struct {
  void* bf16;
  PkOperand nvfp4;
  PkGroups groups;
  int32_t width;
  int32_t scale_rows;
} PkActivations;

typedef struct {
  void* bf16;
  PkOperand nvfp4;
  int32_t experts;
  int32_t rows;
  int32_t width;
} PkWeights;

// What the weight quantizer's thread blocks have found of one expert so far.
typedef struct {
  uint32_t largest_bits;
  uint32_t has_nan;
  uint32_t chunks_seen;
} PkExpertMaximum;

// Thread block b of `grid` takes the rows from b * rows_per_block on.
typedef struct {
  int32_t grid;
  int32_t rows_per_block;
} PkRowRuns;

int pk_quantize_nvfp4_activations(const PkActivations* tensor, PkRecipe recipe, int32_t log2_threads_per_row,
                                  PkRowRuns runs, void* stream);
// `lag` is at least `chunks_per_expert`, and `maxima` has room for every expert.
int pk_quantize_nvfp4_weights(const PkWeights* tensor, PkRecipe recipe, int32_t chunks_per_expert,
                              int32_t lag, PkExpertMaximum* maxima, void* stream);
int pk_dequantize_nvfp4_activations(const PkActivations* tensor, int32_t grid, void* stream);
// Leaves out the global scales, so every value is exact. Rows past the last group are not written.
int pk_decode_nvfp4_activations(const PkActivations* tensor, int32_t grid, void* stream);
int pk_dequantize_nvfp4_weights(const PkWeights* tensor, int32_t grid, void* stream);

typedef enum { PK_BF16, PK_NVFP4 } PkFormat;

// Every GEMM is out[row, column] = sum over depth of left[row, depth] * right[column, depth].
//
//                       left                right                out
//   PK_FORWARD          [M, depth]          [G, columns, depth]  [M, columns]
//   PK_INPUT_GRADIENT   [M, depth]          [G, depth, columns]  [M, columns]
//   PK_WEIGHT_GRADIENT  [M, rows_per_group] [M, columns]         [G, rows_per_group, columns]
typedef enum { PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT } PkProduct;

typedef struct {
  PkFormat format;
  PkProduct product;
  PkOperand left;
  PkOperand right;
  void* out;
  PkGroups groups;
  int32_t rows_per_group;
  int32_t columns;
  int32_t depth;
} PkGemm;

typedef struct __attribute__((aligned(64))) {
  uint64_t opaque[16];
} PkTensorMap;

typedef struct {
  PkTensorMap data;
  PkTensorMap block_scales;
} PkOperandMaps;

typedef struct {
  PkOperandMaps left;
  PkOperandMaps right;
  PkTensorMap out;
} PkGemmMaps;

int pk_gemm_sm80(const PkGemm* gemm, int32_t grid, void* stream);
// The left operand's data is BF16, from pk_decode_nvfp4_activations.
int pk_gemm_sm90_nvfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);

const char* pk_error_string(int status);

#ifdef __cplusplus
}
#endif
