// The C ABI between Rust and the device code. Rust has checked every size and address by the time that a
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

  // The values that one thread block converts to or from row-major MXFP8.
  PK_MXFP8_RUN_VALUES = 32 * PK_QUANTIZE_THREADS,

  // The values that one thread block casts.
  PK_CAST_BLOCK_VALUES = 32 * PK_QUANTIZE_THREADS,
  // The tensors in one AdamW launch, and the spans of 128 values that one thread block updates.
  PK_ADAMW_TENSORS = 64,
  PK_ADAMW_BLOCK_SPANS = 32,

  // The tensors in one launch of the kernels that keep copies current, and how those sample a tensor.
  PK_WATCHED_TENSORS = 32,
  PK_SAMPLE_BYTES = 32,
  PK_SAMPLES_PER_THREAD = 4,

  // Each of PkEpilogue's `dots` is a dot product over this many values of a row.
  PK_DOT_VALUES = 64,

  PK_GEMM_STAGE_K = 64,
  PK_LOW_RANK_TILE_ROWS = 256,
  PK_LOW_RANK_TILE_COLUMNS = 256,
  PK_MMA_TILE_ROWS = 128,
  PK_MMA_TILE_COLUMNS = 128,
  PK_THIN_COLUMNS = 64,
  PK_SM90_TILE_ROWS = 256,
  PK_SM90_TILE_COLUMNS = 128,
  PK_SM90_CLUSTER = 2,
  // The tiles that a cluster has in hand at once.
  PK_SM90_TILE_SLOTS = 3,
  // Rows of scale tiles that a tile of rows can touch.
  PK_SM90_FP8_SCALE_TILES = PK_SM90_TILE_ROWS / 128 + 1,
  // BF16 tensors move in square boxes of this side.
  PK_SM90_BOX = 64,
  // The extent of a ragged tensor map's row dimension (see gemm/sm90/tma.cuh).
  PK_SM90_RAGGED_ROWS = 1 << 30,

  PK_SM120_TILE_ROWS = 128,
  // The most tiles of scales that lie side by side in one TMA box.
  PK_SM120_BOX_SCALE_TILES = 2,

  // The K of a narrow GEMM's stage, for quantized weights.
  PK_NARROW_PACKED_K = 128,
  // Split-K cuts K at multiples of this, so that a split is whole stages of every narrow tile.
  PK_NARROW_SPLIT_MULTIPLE = 256,
  // On Hopper, a narrow GEMM's BF16 rows move in boxes of this many.
  PK_NARROW_BOX_ROWS = 8,

  // The rows of CUTLASS's tiles. Only a forward product has the first two.
  PK_SM100_NARROW_ROWS = 64,
  PK_SM100_MIDDLE_ROWS = 128,
  PK_SM100_WIDE_ROWS = 256,
  // Scratch memory: for each group's arguments, then for CUTLASS's tensor maps.
  PK_SM100_ARGUMENT_BYTES = 160 * PK_MAX_GROUPS,
  PK_SM100_BYTES_PER_MULTIPROCESSOR = 1024,
};

// Group g owns rows ends[g - 1] .. ends[g] of `rows`. The values in `ends` are not trusted. Null `ends` mean
// one group that has all the rows, except in PkMxfp8Operand.
typedef struct {
  const int32_t* ends;
  int32_t count;
  int32_t rows;
} PkGroups;

// Each slot's expert, in int64 if `wide`, or else in int32.
typedef struct {
  const void* data;
  bool wide;
} PkIds;

// Only weights can be PK_SHUFFLED_NVFP4 (see common/shuffled.cuh), and only the launchers named for it read
// them.
typedef enum { PK_BF16, PK_NVFP4, PK_MXFP8, PK_E4M3, PK_E5M2, PK_SHUFFLED_NVFP4, PK_FP8_BLOCK } PkFormat;

typedef enum { PK_FLOAT_BF16, PK_FLOAT_FP16, PK_FLOAT_FP32, PK_FLOAT_E4M3, PK_FLOAT_E5M2 } PkFloat;

typedef struct {
  void* data;
  PkFloat type;
} PkValues;

// With `sources`, row r of an operand is row sources[r] of a tensor that has `rows` rows. An index that is
// out of range is clamped.
typedef struct {
  const int32_t* sources;
  int32_t rows;
} PkGather;

// A BF16 operand has only `data`, and one in MXFP8 or block FP8 has no global scales. Row r of a weight's
// expert e has the global scale global_scales[per_row_global_scales ? e * rows + r : e]. Plain FP8 has no
// block scales, and its global scales are optional.
typedef struct {
  void* data;
  uint8_t* block_scales;
  float* global_scales;
  bool per_row_global_scales;
} PkOperand;

typedef enum { PK_FLASHINFER, PK_FLASHINFER_EXACT, PK_PRIME } PkArithmetic;

// How a block's scale is chosen. Only weights are searched.
typedef enum { PK_PLAIN_SCALES, PK_FOUR_OVER_SIX, PK_SCALE_SEARCH } PkScales;

// `range` is what the largest value of a row or an expert is scaled to, and `squares` is 4over6's "mse".
typedef struct {
  PkArithmetic arithmetic;
  PkScales scales;
  float range;
  float inverse_range;
  bool squares;
  bool inf_is_nan;
} PkRecipe;

// The quantizer zeroes the tiles of scales from the last group's end to `scale_rows`.
typedef struct {
  void* bf16;
  PkOperand packed;
  PkGroups groups;
  int32_t width;
  int32_t scale_rows;
} PkActivations;

// For a quantizer, `up` may hold the second half of each expert's rows. `bf16` then has only the first.
// Unless `only_if` is null, the kernel does nothing where it points to zero. NVFP4's quantizer writes the
// shuffled layout if it `shuffles`.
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
// `lag` is at least `chunks_per_expert`, and `maxima` has room for one more than the experts. `grid` is used
// only with `only_if`.
int pk_quantize_nvfp4_weights(const PkWeights* tensor, PkRecipe recipe, int32_t chunks_per_expert,
                              int32_t lag, int32_t grid, PkExpertMaximum* maxima, void* stream);
// Takes `runs` times 32 codes of NVFP4 to the shuffled layout, or back if it `undoes` that.
int pk_shuffle_codes(const void* source, void* target, int64_t runs, bool undoes, int32_t grid, void* stream);

int pk_dequantize_nvfp4_activations(const PkActivations* tensor, int32_t grid, void* stream);
// Writes code * block scale, which is exact in BF16. Any global scales are left to the GEMM's epilogue. Rows
// past the last group are not written.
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

// Which spans are rebased to one scale (see common/mxfp8.cuh).
typedef enum { PK_REBASE_NEVER, PK_REBASE_LOSSLESS, PK_REBASE_ALWAYS } PkRebase;

typedef struct {
  PkRebase rebase;
  bool inf_is_nan;
} PkMxfp8Recipe;

// Null `groups.ends` mean `groups.count` matrices of `groups.rows` rows each. Weights may come from `packed`,
// in place of `bf16`: in NVFP4 for MXFP8, or in block FP8 for that format's form along columns. A form whose
// `block_scales` are null is not written. The form along columns is stored transposed, in rows of
// `transposed_width`. `up` and `only_if` are as in PkWeights.
typedef struct {
  void* bf16;
  const void* up;
  PkOperand packed;
  bool are_weights;
  PkGather gather;
  PkOperand along_rows;
  PkOperand along_columns;
  PkGroups groups;
  int32_t width;
  int32_t scale_rows;
  int32_t transposed_width;
  const int32_t* only_if;
} PkMxfp8Operand;

int pk_quantize_mxfp8_operand(const PkMxfp8Operand* tensor, PkMxfp8Recipe recipe, int32_t grid, void* stream);
// The same for block FP8, with no gather. Only weights have a form along columns.
int pk_quantize_fp8_block(const PkMxfp8Operand* tensor, int32_t grid, void* stream);
// On Hopper, makes `along_columns` of grouped rows, with one scale a span, from `along_rows` in place of
// `bf16`. If those are gathered, they are one group.
int pk_transpose_mxfp8_rows(const PkMxfp8Operand* tensor, int32_t grid, void* stream);

// A slot is one of a token's choices: slot t * top_k + j. A position is a slot's row once they are sorted by
// expert. PK_NO_POSITION is that of a slot with no expert, and any other that is out of range stands for an
// error.
enum { PK_NO_POSITION = -1, PK_WRONG_POSITION = -2 };

// Each expert's rows start at a multiple of `alignment`, which is 1 unless there are `block_experts`. Rows
// without a slot get -1. Any output but `slots` may be null.
typedef struct {
  PkIds ids;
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

// `counts` has room for runs * (experts + 1). It is null for runs of PK_QUANTIZE_THREADS slots, which each
// count all the slots.
int pk_sort_slots(const PkSort* sort, int32_t runs, int32_t run_slots, int32_t* counts, void* stream);
// Writes int32 `ids` from `slots`, `block_experts` and `used_rows`, which are not trusted.
int pk_unsort_slots(const PkSort* sort, int32_t grid, void* stream);

// Quantizes each row, with Inf as NaN, as one group. MXFP8 is rebased. If it `decodes`, it writes the codes
// in BF16 instead: times their block scales, as pk_decode_activations would, except in block FP8, which keeps
// its scales apart. A row takes at least 8 threads.
typedef struct {
  const void* bf16;
  PkOperand out;
  PkFormat format;
  bool decodes;
  PkRecipe recipe;
  int32_t rows;
  int32_t width;
  int32_t log2_threads_per_row;
} PkRoundRows;

// `runs` more thread blocks run the sort, as with no `counts`.
int pk_round_rows(const PkRoundRows* job, const PkSort* sort, int32_t runs, void* stream);

// Copies rows of `source`, which is one group, to `target`, which has `groups`. Rows and tiles of scales past
// the last group are not written.
typedef struct {
  PkOperand source;
  PkGather gather;
  PkOperand target;
  PkGroups groups;
  int32_t row_bytes;  // 0 copies the scales alone
  int32_t row_blocks;
} PkGatherRows;

int pk_gather_rows(const PkGatherRows* gather, int32_t grid, void* stream);

// PK_RELU2 and those after it have no gate. The last three are only for PK_POINTWISE.
typedef enum {
  PK_SWIGLU,
  PK_SWIGLU_CLAMPED,
  PK_SWIGLU_CAPPED,
  PK_GEGLU,
  PK_GEGLU_TANH,
  PK_RELU2,
  PK_IDENTITY,
  PK_GELU,
  PK_GELU_TANH
} PkActivationKind;
typedef enum {
  PK_STORE,
  PK_ACTIVATE,
  PK_DIFFERENTIATE,
  PK_POINTWISE,
  PK_STORE_PARTIALS,
  PK_ACTIVATE_TO_FP8,
  PK_DIFFERENTIATE_TO_MXFP8
} PkEpilogueKind;

// The parameters of two activations. A limit or a cap may be infinite.
//
//   PK_SWIGLU_CLAMPED  min(g * sigmoid(slope * g), silu_limit) * (clamp(up, -up_limit, up_limit) + offset),
//                      where g = min(gate, gate_limit)
//   PK_SWIGLU_CAPPED   cap(gate, gate_limit) * sigmoid(gate) * cap(up, up_limit), where
//                      cap(x, limit) = limit * tanh(x / limit)
typedef struct {
  float gate_limit, silu_limit, up_limit;
  float slope, offset;
  float inverse_gate_limit, inverse_up_limit;
} PkSwiGlu;

// With `bounds`, PK_POINTWISE writes NVFP4. They are BF16, and stand in for each row's largest magnitude.
typedef struct {
  const void* bounds;
  bool per_row;
  uint8_t* block_scales;
  float* global_scales;
  int32_t scale_rows;
} PkBounded;

// MXFP8 forms of an epilogue's outputs. Padding that no GEMM reads is not written. The forward's may be
// in block FP8 instead.
typedef struct {
  PkFormat format;
  PkOperand rows;  // of `out`, or in backward of `grad_hidden`
  PkOperand grad_hidden_columns;
  PkOperand out_columns;
  int32_t transposed_width;
} PkQuantized;

// What a GEMM does with its result, beside storing it. H is 2 * width, or width if the activation has no
// gate. Tensors are BF16 unless they say otherwise.
//
//   PK_STORE           nothing
//   PK_ACTIVATE        out = activation(hidden + bias), where `hidden` is the GEMM's result
//   PK_POINTWISE       the same for a dense layer, which is one group
//   PK_DIFFERENTIATE   the GEMM's result, times each row's routing weight, is the activation's gradient
//   PK_STORE_PARTIALS  writes the result in FP32, to PkGemm's `partials`
//
// PK_ACTIVATE_TO_FP8 and PK_DIFFERENTIATE_TO_MXFP8 write `quantized` in place of `out` and `grad_hidden`,
// under PK_REBASE_ALWAYS. They take a gated activation, a width of whole spans, and no `bias` or `used`.
typedef struct {
  PkEpilogueKind kind;
  PkActivationKind activation;
  PkSwiGlu swiglu;
  int32_t width;
  const void* bias;    // [G, H], or null
  const void* hidden;  // [M, H]
  void* out;           // [M, width]; in backward, `used` times the row's weight
  const void* used;    // [M, width]: what the forward multiplied, or null if that was the activation itself
  const float* row_weights;
  void* grad_hidden;  // [M, H]
  float* dots;        // [M, width / PK_DOT_VALUES, rounded up]: pieces of the GEMM's result times `used`
  PkBounded bounded;
  PkQuantized quantized;
} PkEpilogue;

int pk_epilogue_rows(const PkEpilogue* epilogue, PkGroups groups, const void* result, int32_t grid,
                     void* stream);

// Where each token's slots lie among the routed rows. `groups` tells a position's expert. With `ids`, which
// only pk_combine_rows takes, the rows are not sorted: each slot's is its own.
typedef struct {
  const int32_t* positions;
  int32_t tokens;
  int32_t top_k;
  int32_t width;
  PkGroups groups;
  const void* bias;  // [G, width], or null
  PkIds ids;
} PkSlots;

// out[token] = the sum over its slots, in order, of weight * (row + bias). Null `weights` are ones.
int pk_combine_rows(const PkSlots* slots, const void* rows, const float* weights, void* out, int32_t grid,
                    void* stream);
// The gradient of each slot's routing weight: the sum of its row's `dots`, plus the dot product of the
// token's `gradient` and the bias.
int pk_sum_dots(const PkSlots* slots, const float* dots, int32_t dots_per_row, const void* gradient,
                float* out, int32_t grid, void* stream);

// Every GEMM is out[row, column] = sum over k of a[row, k] * b[column, k]. In the first two products, A is
// the activations or their gradient, and B is the weights.
//
//                                  a                    b                out
//   PK_FORWARD                     [M, k]               [G, columns, k]  [M, columns]
//   PK_INPUT_GRADIENT              [M, k]               [G, k, columns]  [M, columns]
//   PK_WEIGHT_GRADIENT             [M, rows_per_group]  [M, columns]     [G, rows_per_group, columns]
//   PK_TRANSPOSED_WEIGHT_GRADIENT  [rows_per_group, k]  [columns, k]     [G, rows_per_group, columns]
//
// A weight gradient sums over each group's rows. In the transposed one, those start at a multiple of 128
// along K, and are padded with zeros.
typedef enum { PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT, PK_TRANSPOSED_WEIGHT_GRADIENT } PkProduct;

typedef struct {
  const void* data;
  int64_t bytes;  // of each expert
  int32_t part_bytes;
} PkExpertBytes;

// A GEMM's codes and block scales. Each expert is cut into `expert_parts`, and the first `parts` of those
// that have rows are worth prefetching.
typedef struct {
  PkExpertBytes tensors[2];
  int32_t expert_parts;
  int32_t parts;
} PkWeightParts;

// `count` adapters lie side by side along a PkLowRank's rank. A row takes the one that its token's id names,
// or none for -1. Any other id makes it NaN. With null `tokens`, every row takes the whole rank.
typedef struct {
  PkIds ids;
  const int32_t* tokens;  // [M]
  int32_t count;
} PkAdapters;

// A product that is rounded to BF16 and added to the GEMM's rounded result, before any epilogue. `rank` is a
// multiple of 16, or 0 for none. Only the narrow kernels and pk_add_low_rank read `adapters`.
typedef struct {
  const void* inner;  // [M, rank]
  const void* outer;  // [G, columns, rank]
  int32_t rank;
  PkAdapters adapters;
} PkLowRank;

// `format` is B's. GemmKernel::fusion says which kernels gather, add `low_rank` or fuse an epilogue. With an
// epilogue, `out` may be null.
//
// PK_STORE_PARTIALS is for the forward product of one group. A narrow kernel then cuts K into pieces of
// `split_k`, and writes one matrix for each. The other kernels take it only for plain FP8, which they do not
// split, and for a weight gradient with null `ends`, whose groups are then pieces of `split_k` rows.
//
// Two fields are for Hopper's wide kernel alone. `in_halves` makes a weight gradient's `out` [2, G,
// rows_per_group / 2, columns]. With a `tile_counter`, which is scratch memory, clusters claim their tiles.
//
// Four are for narrow kernels alone. With `ungrouped_scales`, A's block scales lie as one group's would.
// `ids` give the group of each of at most 32 rows, in place of `ends`. A row whose id names no expert is not
// written. `first` and `next` are only hints: B, to prefetch before the PDL wait, and the weights of the next
// GEMM, which has the same groups.
typedef struct {
  PkFormat format;
  PkFormat a_format;
  PkProduct product;
  PkOperand a;
  PkOperand b;
  void* out;
  PkGroups groups;
  int32_t rows_per_group;
  int32_t columns;
  int32_t k;
  PkGather gather;
  bool gathers_b;
  PkEpilogue epilogue;
  float* partials;
  int32_t split_k;
  bool in_halves;
  int32_t* tile_counter;
  bool ungrouped_scales;
  PkIds ids;
  PkWeightParts first, next;
  // Only for plain FP8. `bias` may be null.
  float alpha;
  PkValues bias;
  PkLowRank low_rank;
} PkGemm;

// Adds `low_rank` to the `out` of a GEMM that has run.
int pk_add_low_rank(const PkGemm* gemm, int32_t grid, void* stream);

typedef struct __attribute__((aligned(64))) {
  uint64_t opaque[16];
} PkTensorMap;

typedef struct {
  PkTensorMap data;
  PkTensorMap block_scales;
} PkOperandMaps;

// BF16 weights may lie in two tensors. The second has each expert's rows from `first_row` on, which is a
// multiple of PK_SM90_BOX, or INT32_MAX if there is only one.
typedef struct {
  PkTensorMap map;
  int32_t first_row;
} PkUpRows;

typedef struct {
  PkOperandMaps a;
  PkOperandMaps b;
  PkUpRows up;
  PkTensorMap out;
} PkGemmMaps;

// A has been decoded to BF16, except for the two kernels on the FP8 tensor cores. Those take its codes, with
// any block scales already gathered. Beside NVFP4 weights, A has global scales if it was NVFP4 too, and none
// if it never was quantized.
int pk_gemm_sm80(const PkGemm* gemm, int32_t grid, void* stream);
// For a forward product in BF16 of at most PK_THIN_COLUMNS, with no epilogue.
int pk_thin_gemm(const PkGemm* gemm, int32_t grid, void* stream);
int pk_gemm_sm90_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_mxfp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_plain_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_nvfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_shuffled(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_nvfp4_gradient(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_bytes(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);

// The tile is one of those in gemm/narrow/tile.cuh. Each split has `grid` thread blocks, and thread block b
// takes tiles b, b + grid, and so on.
typedef struct {
  int32_t rows;
  int32_t columns;
  bool deep;
  int32_t grid;
  int32_t splits;
} PkNarrowPlan;

// `rows` describes A as ungathered BF16. It goes unused where A is anything else.
typedef struct {
  PkOperandMaps weights;
  PkUpRows up;
  PkTensorMap rows;
} PkNarrowMaps;

// The forward product of few rows a group. A is as above, except that the kernel gathers its scales too.
// Only the first takes block FP8 weights by a BF16 A, which then has block scales if it was block FP8 too.
int pk_narrow_gemm_sm80(const PkGemm* gemm, PkNarrowPlan plan, void* stream);
int pk_narrow_gemm_sm90(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream);
int pk_narrow_gemm_sm90_mxfp8(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream);
int pk_narrow_gemm_sm90_plain_fp8(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan,
                                  void* stream);
int pk_narrow_gemm_sm90_shuffled(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan,
                                 void* stream);
// For the products that pk_thin_gemm takes, with few rows a group.
int pk_slim_gemm(const PkGemm* gemm, int32_t grid, void* stream);

// Unless `bf16` is null, the launch that writes CUTLASS's arguments also gathers these rows, and quantizes
// them into the GEMM's A, which is NVFP4. A row must fit the registers of a thread block.
typedef struct {
  void* bf16;
  PkGather gather;
  PkRecipe recipe;
  int32_t log2_threads_per_row;
  PkRowRuns runs;
} PkUnquantized;

typedef struct {
  PkUnquantized unquantized;
  int32_t tile_rows;
  int32_t multiprocessors;
  void* scratch;
} PkSm100Plan;

// Blackwell: run in an interpreter, not on the chip. Both operands are in `format`. The `emulated` launcher
// stands in for sm_120's on Hopper, for the tests.
int pk_gemm_sm100_bf16(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm100_nvfp4(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm100_mxfp8(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm120_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm120(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm120_emulated(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);

// The output of a cast: `values` gets the input times `scale`, and `amax` the input's largest magnitude.
// `scale` and `amax` may be null.
typedef struct {
  PkValues values;
  const float* scale;
  float* amax;
} PkCastTarget;

// Finite values saturate. Inf does so only when the target is FP8.
int pk_cast(PkValues source, PkCastTarget target, int64_t count, int32_t grid, void* stream);

// The sum of `splits` tensors of `count` values, in order, plus `beta` times any `addend`.
typedef struct {
  const float* partials;
  int32_t splits;
  int64_t count;
  PkValues addend;
  float beta;
} PkPartials;

// `count` is a multiple of 8. The target may be the addend. Only an FP8 target saturates, and Inf becomes NaN
// in it.
int pk_reduce_partials(const PkPartials* partials, PkCastTarget target, int32_t grid, void* stream);

// out = quantize(rms_norm(sum) * weight) as one group, where sum = input + residual. With no residual,
// `residual` and `sum` are null.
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

// `largest_square` is for AMSGrad. With `codes`, the step also writes a quantized copy of the weight. With
// `block_scales` that is MXFP8, of matrices `rows` by `width`. Without, it is E4M3 of weight / `scale`, and
// `amax` must have been zeroed.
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
  uint32_t seed;  // for stochastic rounding
} PkAdamWTensor;

// A gain is 1 - beta.
typedef struct {
  const float* rate_tensor;  // or null
  float rate;
  float mean_gain, square_gain, beta1, beta2, log_beta1, log_beta2;
  float epsilon, weight_decay, gradient_sign;
} PkAdamWOptions;

typedef struct {
  PkAdamWOptions options;
  PkFloat weight_type;
  PkFloat gradient_type;  // the weight's, or FP32
  PkFloat moment_type;
  int32_t rounds_stochastically;  // the BF16 tensors; others round to nearest
  int32_t tensor_count;
  uint32_t first_blocks[PK_ADAMW_TENSORS];
  PkAdamWTensor tensors[PK_ADAMW_TENSORS];
} PkAdamW;

int pk_adamw(const PkAdamW* job, int32_t grid, void* stream);

const char* pk_error_string(int status);

// A tensor's bytes, where its samples lie (see src/format/fingerprint.rs), and its last fingerprint.
typedef struct {
  const uint8_t* data;
  int64_t bytes;
  uint32_t samples;
  uint32_t row_pieces;
  int64_t row_bytes;
  uint64_t row_step;
  uint64_t salt;
  uint64_t* fingerprint;
} PkWatched;

// Each tensor's new fingerprint replaces its last, and is copied to `found`. `changed` says which differ. If
// the last fingerprints all equal `expected`, which may be null, they stay and no tensor is read.
typedef struct {
  PkWatched tensors[PK_WATCHED_TENSORS];
  int32_t count;
  const uint64_t* expected;
  uint64_t* partials;
  uint64_t* found;
  int32_t* changed;
  int32_t* any_changed;
} PkFindChanges;

// `partials` has room for `grid` sums for each tensor.
int pk_find_changes(const PkFindChanges* job, int32_t grid, void* stream);

// Rounds weights with any strides into the first `rows` of each expert's `target_rows` dense rows.
typedef struct {
  PkValues source;
  int64_t strides[3];
  uint16_t* bf16;
  int32_t experts;
  int32_t rows;
  int32_t width;
  int32_t target_rows;
  const int32_t* only_if;
} PkPackWeights;

int pk_pack_weights(const PkPackWeights* job, int32_t grid, void* stream);

typedef struct {
  PkValues weight;
  int64_t count;
  uint8_t* codes;
  float* scale;
  float* amax;
} PkFp8Copy;

// Each copy whose flag in `changed` is set gets its weight's amax, the scale
// (amax + least_range) * scale_per_range, and E4M3 codes under that scale.
typedef struct {
  PkFp8Copy copies[PK_WATCHED_TENSORS];
  int32_t count;
  const int32_t* changed;
  float least_range;
  float scale_per_range;
} PkFp8Copies;

int pk_recast_fp8_copies(const PkFp8Copies* job, int32_t grid, void* stream);

#ifdef __cplusplus
}
#endif
