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

  // What one thread block converts to or from row-major MXFP8.
  PK_MXFP8_RUN_VALUES = 32 * PK_QUANTIZE_THREADS,

  // What one thread block casts.
  PK_CAST_BLOCK_VALUES = 32 * PK_QUANTIZE_THREADS,
  // Of one launch, and the spans of 128 values that one thread block updates.
  PK_ADAMW_TENSORS = 64,
  PK_ADAMW_BLOCK_SPANS = 32,

  // The least that one thread block of the sort takes, and the most thread blocks that it has.
  PK_SORT_RUN_SLOTS = 2048,
  PK_SORT_MOST_RUNS = 128,
  // The values of a row that make one of PkActivationStep's `dots`.
  PK_DOT_VALUES = 64,

  PK_GEMM_STAGE_DEPTH = 64,
  PK_MMA_TILE_ROWS = 128,
  PK_MMA_TILE_COLUMNS = 128,
  PK_SM90_TILE_ROWS = 256,
  PK_SM90_TILE_COLUMNS = 128,
  PK_SM90_CLUSTER = 2,
  // Rows of scale tiles that a tile of rows can touch.
  PK_SM90_FP8_SCALE_TILES = PK_SM90_TILE_ROWS / 128 + 1,
  // BF16 tensors move in square boxes of this side.
  PK_SM90_BOX = 64,
  // The extent of a ragged tensor map's row dimension (see gemm/sm90/tma.cuh).
  PK_SM90_RAGGED_ROWS = 1 << 30,

  // Of a narrow GEMM's stage, for quantized weights.
  PK_NARROW_PACKED_DEPTH = 128,
  // A split of the depth is whole stages of every narrow tile.
  PK_NARROW_SPLIT_STEP = 256,
  // On Hopper, a narrow GEMM's BF16 rows move in boxes of this many.
  PK_NARROW_BOX_ROWS = 8,

  PK_SM100_NARROW_ROWS = 64,
  // Scratch memory: for each group's arguments, then for CUTLASS's tensor maps.
  PK_SM100_ARGUMENT_BYTES = 160 * PK_MAX_GROUPS,
  PK_SM100_BYTES_PER_MULTIPROCESSOR = 1024,
};

// Group g owns rows ends[g - 1] .. ends[g] of `rows`. The values in `ends` are not trusted. A single
// group that has all the rows needs none, but in a quantizer.
typedef struct {
  const int32_t* ends;
  int32_t count;
  int32_t rows;
} PkGroups;

typedef enum { PK_BF16, PK_NVFP4, PK_MXFP8, PK_E4M3, PK_E5M2 } PkFormat;

typedef enum { PK_FLOAT_BF16, PK_FLOAT_FP16, PK_FLOAT_FP32, PK_FLOAT_E4M3, PK_FLOAT_E5M2 } PkFloat;

typedef struct {
  void* data;
  PkFloat type;
} PkValues;

// If there are `sources`, row r stands for row sources[r] of a tensor that has `rows` rows. They are clamped.
typedef struct {
  const int32_t* sources;
  int32_t rows;
} PkGather;

// A BF16 tensor has `data` alone, and an MXFP8 one no global scales. Row r of a weight's expert e has the
// global scale global_scales[per_row_global_scales ? e * rows + r : e]. Plain FP8 has no block scales, and
// either of its operands has such global scales, or none.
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
  PkOperand packed;
  PkGroups groups;
  int32_t width;
  int32_t scale_rows;
} PkActivations;

typedef struct {
  void* bf16;
  PkOperand packed;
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
// Leaves out any global scales, so every value is exact. Rows past the last group are not written.
int pk_decode_activations(const PkActivations* tensor, PkFormat format, int32_t grid, void* stream);
int pk_dequantize_weights(const PkWeights* tensor, PkFormat format, int32_t grid, void* stream);

typedef struct {
  void* values;
  PkFloat value_type;
  void* codes;
  uint8_t* scales;
  int64_t blocks;
} PkMxfp8Rows;

int pk_quantize_mxfp8_rows(const PkMxfp8Rows* tensor, int32_t grid, void* stream);
int pk_dequantize_mxfp8_rows(const PkMxfp8Rows* tensor, int32_t grid, void* stream);

// Which spans get one scale (see common/mxfp8.cuh).
typedef enum { PK_REBASE_NEVER, PK_REBASE_LOSSLESS, PK_REBASE_ALWAYS } PkRebase;

typedef struct {
  PkRebase rebase;
  bool inf_is_nan;
} PkMxfp8Recipe;

// Weights have no `groups.ends`, and each of their experts has `groups.rows` rows. A form that is not wanted
// has no scales. The one along columns is stored transposed, in rows of `transposed_width`.
typedef struct {
  void* bf16;
  PkGather gather;
  PkOperand along_rows;
  PkOperand along_columns;
  PkGroups groups;
  int32_t width;
  int32_t scale_rows;
  int32_t transposed_width;
} PkMxfp8Operand;

int pk_quantize_mxfp8_operand(const PkMxfp8Operand* tensor, PkMxfp8Recipe recipe, int32_t grid, void* stream);

// A slot is one of a token's choices: slot t * top_k + j. A position is a slot's row once they are sorted by
// expert. PK_NO_POSITION is that of a slot with no expert, and any other that is out of range stands for an
// error.
enum { PK_NO_POSITION = -1, PK_WRONG_POSITION = -2 };

// Each expert's rows start at a multiple of `alignment`, which is 1 unless there are `block_experts`. Rows
// without a slot get -1. Any output but `slots` may be null.
typedef struct {
  const void* ids;
  bool wide_ids;
  int32_t slot_count;
  int32_t top_k;
  int32_t experts;
  int32_t alignment;
  int32_t rows;
  int32_t block_rows;
  int32_t* slots;          // [rows]
  int32_t* tokens;         // [rows]
  int32_t* positions;      // [slot_count]
  int32_t* offsets;        // [experts]
  int32_t* block_experts;  // [rows / block_rows]
  int32_t* used_rows;      // [1]: -1 if an id is wrong
} PkSort;

// With more than one run, `counts` has room for runs * (experts + 1).
int pk_sort_slots(const PkSort* sort, int32_t runs, int32_t run_slots, int32_t* counts, void* stream);
// Writes int32 `ids` from `slots`, `block_experts` and `used_rows`, which are not trusted.
int pk_unsort_slots(const PkSort* sort, int32_t grid, void* stream);

// Quantizes each row, with Inf as NaN, and writes its codes times their block scales in BF16. If `out` has
// block scales, it gets rebased MXFP8 in one group instead. A row has at least 8 threads.
typedef struct {
  const void* bf16;
  PkOperand out;
  PkFormat format;
  PkRecipe recipe;
  int32_t rows;
  int32_t width;
  int32_t log2_threads_per_row;
} PkRoundRows;

// Also runs the sort, in one run, unless its `slots` are null.
int pk_round_rows(const PkRoundRows* job, const PkSort* sort, int32_t run_slots, void* stream);

// `source` is one group. `target` has `groups`, whose rows past the last one are not written.
typedef struct {
  PkOperand source;
  PkGather gather;
  PkOperand target;
  PkGroups groups;
  int32_t row_bytes;  // 0 copies the scales alone
  int32_t row_blocks;
  int32_t scale_rows;
} PkGatherRows;

int pk_gather_rows(const PkGatherRows* gather, int32_t grid, void* stream);

// Those from PK_RELU2 on have no gate. Those after it are for PK_POINTWISE alone.
typedef enum {
  PK_SWIGLU,
  PK_SWIGLU_CLAMPED,
  PK_GEGLU,
  PK_GEGLU_TANH,
  PK_RELU2,
  PK_IDENTITY,
  PK_GELU,
  PK_GELU_TANH
} PkActivationKind;
typedef enum { PK_STORE, PK_ACTIVATE, PK_DIFFERENTIATE, PK_POINTWISE, PK_KEEP_SUMS } PkFinish;

// If there are `bounds`, which are BF16, the result of PK_POINTWISE leaves as NVFP4.
typedef struct {
  const void* bounds;
  bool per_row;
  uint8_t* block_scales;
  float* global_scales;
  int32_t scale_rows;
} PkBounded;

// What follows a GEMM. H is 2 * width, or width with no gate. Tensors are BF16 unless they say otherwise.
//
//   PK_ACTIVATE       out = activation(hidden + bias), where `hidden` is the GEMM's result
//   PK_POINTWISE      the same for a dense layer, which is one group
//   PK_DIFFERENTIATE  the GEMM's result is the gradient of the activation, but for each row's weight
typedef struct {
  PkFinish finish;
  PkActivationKind kind;
  int32_t width;
  const void* bias;    // [G, H], or null
  const void* hidden;  // [M, H]
  void* out;           // [M, width]; in backward, `used` times the row's weight
  const void* used;    // [M, width]: what the forward multiplied, or null if that was the activation itself
  const float* row_weights;
  void* hidden_gradient;  // [M, H]
  float* dots;            // [M, width / PK_DOT_VALUES, rounded up]: pieces of the GEMM's result times `used`
  PkBounded bounded;
} PkActivationStep;

int pk_finish_rows(const PkActivationStep* step, PkGroups groups, const void* result, int32_t grid,
                   void* stream);

// For each token, over its slots in order. `groups` tells a position's expert.
typedef struct {
  const int32_t* positions;
  int32_t tokens;
  int32_t top_k;
  int32_t width;
  PkGroups groups;
  const void* bias;  // [G, width], or null
} PkSlots;

// out = sum of weight * (row + bias). Null `weights` are ones.
int pk_combine_rows(const PkSlots* slots, const void* rows, const float* weights, void* out, int32_t grid,
                    void* stream);
// The gradient of each slot's weight: its row's `dots`, plus the token's `gradient` times the bias.
int pk_sum_dots(const PkSlots* slots, const float* dots, int32_t dots_per_row, const void* gradient,
                float* out, int32_t grid, void* stream);

// Every GEMM is out[row, column] = sum over depth of left[row, depth] * right[column, depth].
//
//                                  left                     right                out
//   PK_FORWARD                     [M, depth]               [G, columns, depth]  [M, columns]
//   PK_INPUT_GRADIENT              [M, depth]               [G, depth, columns]  [M, columns]
//   PK_WEIGHT_GRADIENT             [M, rows_per_group]      [M, columns]         [G, rows_per_group, columns]
//   PK_TRANSPOSED_WEIGHT_GRADIENT  [rows_per_group, depth]  [columns, depth]     [G, rows_per_group, columns]
//
// In the last, each group's share of the depth starts at a multiple of 128, and is padded with zeros.
typedef enum { PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT, PK_TRANSPOSED_WEIGHT_GRADIENT } PkProduct;

// Only Hopper's kernels and the narrow ones gather, or have a step to finish with. A step makes `out`
// optional.
//
// With PK_KEEP_SUMS, the forward product of one group goes to `sums` unrounded. A narrow kernel may then cut
// the depth into pieces of `split_depth`, and write one matrix for each. The others keep only FP8's sums.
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
  PkGather gather;
  bool gathers_right;
  PkActivationStep step;
  float* sums;
  int32_t split_depth;
  // Plain FP8 alone. `bias` may be null.
  float alpha;
  PkValues bias;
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

// The left operand's data has been decoded to BF16, except for pk_gemm_sm90_mxfp8, whose scales have been
// gathered. By NVFP4 weights, one without global scales holds plain values.
int pk_gemm_sm80(const PkGemm* gemm, int32_t grid, void* stream);
int pk_gemm_sm90_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_mxfp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_nvfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_nvfp4_gradient(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_mxfp8_exact(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);

// The tile, which is one of those in gemm/narrow/tile.cuh, and a thread block for each that there can be.
typedef struct {
  int32_t rows;
  int32_t columns;
  bool deep;
  int32_t grid;
  int32_t splits;
} PkNarrowPlan;

// `rows` maps the left operand as ungathered BF16. Where it is not that, the map goes unused.
typedef struct {
  PkOperandMaps weights;
  PkTensorMap rows;
} PkNarrowMaps;

// The forward product of few rows a group. The left operand is as above, but that its scales are not
// gathered.
int pk_narrow_gemm_sm80(const PkGemm* gemm, PkNarrowPlan plan, void* stream);
int pk_narrow_gemm_sm90(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream);
int pk_narrow_gemm_sm90_mxfp8(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream);

typedef struct {
  bool narrow;
  int32_t multiprocessors;
  void* scratch;
} PkSm100Plan;

// Blackwell: compiled, not run. Both operands are packed. Each `emulated` twin runs on Hopper.
int pk_gemm_sm100_bf16(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm100_nvfp4(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm100_mxfp8(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm100_emulated(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm120(const PkGemm* gemm, int32_t grid, void* stream);
int pk_gemm_sm120_emulated(const PkGemm* gemm, int32_t grid, void* stream);

// Gets values times `scale`, and `amax` their largest magnitude before that. Either may be null.
typedef struct {
  PkValues values;
  const float* scale;
  float* amax;
} PkCastTarget;

// Saturates. Only FP8 does so from Inf.
int pk_cast(PkValues source, PkCastTarget target, int64_t count, int32_t grid, void* stream);

// The sum of `splits` tensors of `count` values, in order, plus `beta` times any `addend`.
typedef struct {
  const float* sums;
  int32_t splits;
  int64_t count;
  PkValues addend;
  float beta;
} PkSums;

// `count` is a multiple of 8. The target may be the addend. Only FP8 saturates, and it takes Inf for NaN.
int pk_finish_sums(const PkSums* sums, PkCastTarget target, int32_t grid, void* stream);

// out = quantized(norm(sum) * weight) in one group, where sum = input + residual. Those two may be null.
typedef struct {
  const void* input;
  const void* residual;
  const void* weight;
  void* sum;
  PkOperand out;
  PkFormat format;
  PkRecipe recipe;
  float epsilon;
  float inverse_width;
  int32_t rows;
  int32_t width;
  int32_t scale_rows;
  int32_t log2_threads_per_row;
} PkRmsNorm;

int pk_rmsnorm_quantize(const PkRmsNorm* job, int32_t grid, void* stream);

// `largest_square` is for AMSGrad. With `codes` there is a copy: in MXFP8, of matrices `rows` by `width`, if
// there are `block_scales`, else in E4M3 times 1 / `scale`, with an `amax` that was zeroed.
typedef struct {
  void* weight;
  const void* gradient;
  void* mean;
  void* square;
  void* largest_square;
  const float* step;
  void* codes;
  uint8_t* block_scales;
  const float* scale;
  float* amax;
  int64_t count;
  int32_t rows;
  int32_t width;
} PkAdamWTensor;

// A gain is 1 - beta.
typedef struct {
  const float* rate_tensor;  // or null
  float rate;
  float mean_gain, square_gain, beta2, log_beta1, log_beta2;
  float epsilon, weight_decay, gradient_sign;
} PkAdamWOptions;

typedef struct {
  PkAdamWOptions options;
  PkFloat weight_type;
  PkFloat moment_type;
  int32_t tensor_count;
  uint32_t first_blocks[PK_ADAMW_TENSORS];
  PkAdamWTensor tensors[PK_ADAMW_TENSORS];
} PkAdamW;

int pk_adamw(const PkAdamW* job, int32_t grid, void* stream);

const char* pk_error_string(int status);

#ifdef __cplusplus
}
#endif
