// The C ABI of the quantizers and their inverses.
#pragma once

#include "tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

// Sizes that the planner and the kernels must agree on.
enum {
  // The NVFP4 blocks that each thread of a quantizer holds in registers.
  PK_QUANTIZE_BLOCKS_PER_THREAD = 4,

  // The number of values that one thread block converts to or from MXFP8 with row-major scales.
  PK_MXFP8_RUN_VALUES = 32 * PK_QUANTIZE_THREADS,
};

// Names the library whose NVFP4 bytes a quantizer reproduces. docs/numerics.md gives each one's operations.
typedef enum { PK_FLASHINFER, PK_FLASHINFER_EXACT, PK_PRIME } PkArithmetic;

// How the scale of an NVFP4 block is chosen. The two searches are for weights only. The second measures the
// error of the values that PK_ROUNDED_NVFP4 has.
typedef enum { PK_PLAIN_SCALES, PK_FOUR_OVER_SIX, PK_SCALE_SEARCH, PK_ROUNDED_SCALE_SEARCH } PkScales;

// The options of an NVFP4 quantizer. The global scale maps the amax of a row or an expert to `range`, which
// is 6 * 448, or 6 * 256 as an option of 4over6. `squares` makes 4over6 compare squared errors ("mse")
// instead of absolute ones. `inf_is_nan` gives a NaN global scale to a row that holds Inf.
typedef struct {
  PkArithmetic arithmetic;
  PkScales scales;
  float range;
  float inverse_range;
  bool squares;
  bool inf_is_nan;
} PkRecipe;

// Grouped activations in BF16 and in quantized form. One of the two is the source, and the other the target.
// `scale_rows` is the number of rows allocated for block scales. The quantizer zeroes the scale tiles from
// the last group's end up to `scale_rows`, so a caller that does not need those zeros passes 0.
typedef struct {
  void* bf16;
  PkOperand packed;
  PkGroups groups;
  int32_t width;
  int32_t scale_rows;
} PkActivations;

// Weights of the shape [experts, rows, width], in BF16 and in quantized form.
//
// A quantizer can take the gate and up weights as separate tensors. `bf16` then holds the first half of each
// expert's rows, and `up` the second half. If `shuffles` is set, the NVFP4 quantizer writes the shuffled
// layout. `only_if` is null, or points to a flag on the device: the kernel does nothing if the flag is zero.
typedef struct {
  void* bf16;
  const void* up;
  PkOperand packed;
  int32_t experts;
  int32_t rows;
  int32_t width;
  bool shuffles;
  const int32_t* only_if;
} PkWeights;

// Scratch memory in which the thread blocks of the NVFP4 weight quantizer accumulate one expert's amax.
// `largest_bits` holds the FP32 bits of the amax, which is final once `chunks_seen` counts all of its chunks.
typedef struct {
  uint32_t largest_bits;
  uint32_t has_nan;
  uint32_t chunks_seen;
} PkExpertMaximum;

// Shares rows among `grid` thread blocks. Block b takes `rows_per_block` rows, starting at b *
// rows_per_block.
typedef struct {
  int32_t grid;
  int32_t rows_per_block;
} PkRowRuns;

int pk_quantize_nvfp4_activations(const PkActivations* tensor, PkRecipe recipe, int32_t log2_threads_per_row,
                                  PkRowRuns runs, void* stream);
// quantize/nvfp4_weights.cu explains the chunks and the lag. `lag` must be at least `chunks_per_expert`.
// `maxima` needs an entry for each expert, and one more. `grid` is ignored unless the tensor has an
// `only_if`.
int pk_quantize_nvfp4_weights(const PkWeights* tensor, PkRecipe recipe, int32_t chunks_per_expert,
                              int32_t lag, int32_t grid, PkExpertMaximum* maxima, void* stream);
// Converts NVFP4 codes to the shuffled layout, or back if `undoes` is set. There are `runs` runs of 32 codes.
int pk_shuffle_codes(const void* source, void* target, int64_t runs, bool undoes, int32_t grid, void* stream);

int pk_dequantize_nvfp4_activations(const PkActivations* tensor, int32_t grid, void* stream);
// Writes code * block scale, which is exact in BF16. NVFP4 values come out too small by the factor
// nvfp4::kDecodeShortfall. The GEMM's epilogue later applies that factor and the global scales. Rows past the
// last group are not written.
int pk_decode_activations(const PkActivations* tensor, PkFormat format, int32_t grid, void* stream);
int pk_dequantize_weights(const PkWeights* tensor, PkFormat format, int32_t grid, void* stream);

// MXFP8 with plain row-major scales instead of scale tiles. `blocks` counts the blocks of the whole tensor.
typedef struct {
  void* values;
  PkFloat value_type;
  void* codes;
  uint8_t* scales;
  int64_t blocks;
} PkMxfp8Rows;

int pk_quantize_mxfp8_rows(const PkMxfp8Rows* tensor, int32_t grid, void* stream);
int pk_dequantize_mxfp8_rows(const PkMxfp8Rows* tensor, int32_t grid, void* stream);

// Says which spans an MXFP8 quantizer rebases, that is, brings under one scale (see common/mxfp8.cuh).
// PK_REBASE_LOSSLESS rebases only where no value changes.
typedef enum { PK_REBASE_NEVER, PK_REBASE_LOSSLESS, PK_REBASE_ALWAYS } PkRebase;

// The options of an MXFP8 quantizer. `inf_is_nan` gives the NaN scale to a block that holds Inf.
typedef struct {
  PkRebase rebase;
  bool inf_is_nan;
} PkMxfp8Recipe;

// A GEMM operand to quantize to MXFP8 or block FP8, along its rows, along its columns or both.
//
// The source is `bf16`. Weights may come from `packed` instead, whose `packed_format` has four bits if the
// target is MXFP8, and is block FP8 if the target is block FP8. If `groups.ends` is null, the source is
// `groups.count` matrices of `groups.rows` rows each. `up` and `only_if` mean what they do in PkWeights.
//
// A form whose `block_scales` pointer is null is not written. The form along columns is stored transposed,
// and each of its rows has `transposed_width` codes.
typedef struct {
  void* bf16;
  const void* up;
  PkOperand packed;
  PkFormat packed_format;
  bool are_weights;
  PkGather gather;
  PkOperand along_rows;
  PkOperand along_columns;
  // Whether the MXFP8 quantizer writes `along_rows` in interleaved FP8. It must then rebase every span.
  bool interleaves;
  PkGroups groups;
  int32_t width;
  int32_t scale_rows;
  int32_t transposed_width;
  const int32_t* only_if;
} PkMxfp8Operand;

int pk_quantize_mxfp8_operand(const PkMxfp8Operand* tensor, PkMxfp8Recipe recipe, int32_t grid, void* stream);
// Quantizes to block FP8. It cannot gather, and only weights get a form along columns.
int pk_quantize_fp8_block(const PkMxfp8Operand* tensor, int32_t grid, void* stream);
// Quantizes BF16 weights to MXFP4, into `along_rows`.
int pk_quantize_mxfp4_weights(const PkMxfp8Operand* tensor, int32_t grid, void* stream);
// Makes the `along_columns` form of grouped activations from their `along_rows` form, without reading `bf16`.
// Each span of the result has one scale. With a gather, the source's scales are laid out as one group. This
// kernel is for Hopper.
int pk_transpose_mxfp8_rows(const PkMxfp8Operand* tensor, int32_t grid, void* stream);

#ifdef __cplusplus
}
#endif
