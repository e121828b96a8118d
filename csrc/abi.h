// The C ABI between Rust and the device code. Rust checks every size and address before it calls a launcher.
// Each launcher enqueues its work on `stream` and returns a cudaError_t. Its `grid` is a number of thread
// blocks, which Rust plans.
//
// These words recur below. docs/architecture.md and docs/numerics.md say more about them.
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
  // The NVFP4 blocks that each thread of a quantizer holds in registers.
  PK_QUANTIZE_BLOCKS_PER_THREAD = 4,

  // The number of values that one thread block converts to or from MXFP8 with row-major scales.
  PK_MXFP8_RUN_VALUES = 32 * PK_QUANTIZE_THREADS,

  // The number of values that one thread block casts.
  PK_CAST_BLOCK_VALUES = 32 * PK_QUANTIZE_THREADS,
  // The most tensors that one AdamW launch updates, and the number of spans that each thread block takes.
  PK_ADAMW_TENSORS = 64,
  PK_ADAMW_BLOCK_SPANS = 32,

  // The most weights that one launch checks for changes, by comparing their fingerprints (hashes of a few
  // samples) with those of their cached quantized copies. It is also the most FP8 copies that one launch
  // remakes for AdamW.
  PK_WATCHED_TENSORS = 32,
  // The size of one of the samples that a fingerprint hashes, and the number of samples that a thread loads
  // at once.
  PK_SAMPLE_BYTES = 32,
  PK_SAMPLES_PER_THREAD = 4,

  // Each of PkEpilogue's `dots` is a dot product over this many values of a row.
  PK_DOT_VALUES = 64,

  // The K of a shared-memory stage in Hopper's wide GEMMs on the BF16 tensor cores. A few other GEMMs use it
  // too.
  PK_GEMM_STAGE_K = 64,
  // The output tiles of the low-rank (LoRA) kernel, and of the portable GEMM, which uses mma.sync.
  PK_LOW_RANK_TILE_ROWS = 256,
  PK_LOW_RANK_TILE_COLUMNS = 256,
  PK_MMA_TILE_ROWS = 128,
  PK_MMA_TILE_COLUMNS = 128,
  // The most output columns that the thin GEMM takes.
  PK_THIN_COLUMNS = 64,
  // The output tile of Hopper's wide GEMM, and the number of thread blocks in its cluster.
  PK_SM90_TILE_ROWS = 256,
  PK_SM90_TILE_COLUMNS = 128,
  PK_SM90_CLUSTER = 2,
  // The most tiles that a cluster has in progress at once.
  PK_SM90_TILE_SLOTS = 3,
  // The most rows of scale tiles that one output tile needs, since it may start in the middle of one.
  PK_SM90_FP8_SCALE_TILES = PK_SM90_TILE_ROWS / 128 + 1,
  // Hopper's wide GEMMs copy BF16 activations and results in square TMA boxes with this many values on a
  // side.
  PK_SM90_BOX = 64,
  // The extent of the row dimension in a ragged tensor map, which lets a TMA box end at any row. See
  // gemm/sm90/tma.cuh.
  PK_SM90_RAGGED_ROWS = 1 << 30,

  // The rows of an output tile on sm_120, which is Blackwell (run in an interpreter, not on the chip).
  PK_SM120_TILE_ROWS = 128,
  // The most scale tiles that lie side by side in one TMA box.
  PK_SM120_BOX_SCALE_TILES = 2,

  // The K of a narrow GEMM's stage when the weights are quantized, unless the tile has long stages (see
  // gemm/narrow/tile.cuh).
  PK_NARROW_PACKED_K = 128,
  // Split-K cuts K at multiples of this value, so that every narrow tile shape gets a whole number of stages.
  PK_NARROW_SPLIT_MULTIPLE = 256,
  // On Hopper, a narrow GEMM copies BF16 activations in TMA boxes of this many rows.
  PK_NARROW_BOX_ROWS = 8,

  // The rows of CUTLASS's tiles on sm_100, which is Blackwell (run in an interpreter, not on the chip). Only
  // the forward product uses the first two sizes.
  PK_SM100_NARROW_ROWS = 64,
  PK_SM100_MIDDLE_ROWS = 128,
  PK_SM100_WIDE_ROWS = 256,
  // The columns of one thread block's part of such a tile.
  PK_SM100_BLOCK_COLUMNS = 128,
  // The scratch memory of a CUTLASS GEMM holds every group's arguments, followed by CUTLASS's tensor maps,
  // which need some room for each SM.
  PK_SM100_ARGUMENT_BYTES = 160 * PK_MAX_GROUPS,
  PK_SM100_BYTES_PER_MULTIPROCESSOR = 1024,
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

// A slot is one of a token's `top_k` choices: choice j of token t is slot t * top_k + j. A slot's position is
// the row that it gets when the slots are sorted by expert. A slot with no expert has PK_NO_POSITION. Any
// other position that is out of range marks an error, such as an invalid id.
enum { PK_NO_POSITION = -1, PK_WRONG_POSITION = -2 };

// A stable sort of the slots by their experts, which are given in `ids`. Each expert's rows start at a
// multiple of `alignment`, which is 1 unless `block_experts` is wanted. A row that has no slot gets -1 in
// `slots` and `tokens`. The pointers are outputs, and all but `slots` may be null.
typedef struct {
  PkIds ids;
  int32_t slot_count;
  int32_t top_k;
  int32_t experts;
  int32_t alignment;
  int32_t rows;
  int32_t block_rows;
  int32_t* slots;          // [rows]: each row's slot
  int32_t* tokens;         // [rows]: each row's token
  int32_t* positions;      // [slot_count]: each slot's row
  int32_t* offsets;        // [experts]: where each expert's rows end
  int32_t* block_experts;  // [rows / block_rows]: the expert of each block of rows
  int32_t* used_rows;      // [1]: where the last expert's rows end, or -1 if an id is invalid
} PkSort;

// Each of `runs` thread blocks places `run_slots` consecutive slots. `counts` is scratch memory for runs *
// (experts + 1) integers. If `counts` is null, `run_slots` must be PK_QUANTIZE_THREADS, and every thread
// block counts all the slots for itself, which saves a launch.
int pk_sort_slots(const PkSort* sort, int32_t runs, int32_t run_slots, int32_t* counts, void* stream);
// Inverts a sort: writes int32 `ids` from `slots`, `block_experts` and `used_rows`, whose values it checks.
int pk_unsort_slots(const PkSort* sort, int32_t grid, void* stream);

// Quantizes a few BF16 rows, as one group, straight into the form that their GEMM reads. Inf counts as NaN. A
// thread takes 16 values at a time, so each row needs at least 8 threads to hold a span.
//
// Unless `decodes` is set, `out` gets codes, and MXFP8 is rebased with PK_REBASE_ALWAYS. The format may then
// also be interleaved FP8. If `decodes` is set, as it must be for NVFP4, `out` gets BF16 values: each code
// times its block scale, as pk_decode_activations writes them. Block FP8 is the exception, since that product
// is not exact in BF16. It gets the bare codes in BF16, and its scales separately.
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

// The same launch also runs `sort` on `runs` extra thread blocks, as pk_sort_slots does with null `counts`.
int pk_round_rows(const PkRoundRows* job, const PkSort* sort, int32_t runs, void* stream);

// Gathers rows of `source`, which is laid out as one group, into `target`, which is divided into `groups`.
// Rows and scale tiles past the last group are not written. If `gather` has no sources, `source` has the
// target's groups, and each row keeps its place.
typedef struct {
  PkOperand source;
  PkGather gather;
  PkOperand target;
  PkGroups groups;
  int32_t row_bytes;   // the bytes of codes in a row, or 0 to copy only the scales
  int32_t row_blocks;  // the bytes of block scales in a row, or 0 if there are none
  bool interleaves;    // whether to turn rebased MXFP8 into interleaved FP8 on the way
} PkGatherRows;

int pk_gather_rows(const PkGatherRows* gather, int32_t grid, void* stream);

// The activations before PK_RELU2 are gated: they take a gate and an up value. The others take one value. The
// PK_POINTWISE epilogue takes only the last three, and no other epilogue takes PK_IDENTITY.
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

// The parameters of the two activations below. Any limit may be infinite.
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

// If `bounds` is not null, the PK_POINTWISE epilogue writes NVFP4. A tile does not see a whole row and cannot
// find the row's amax, so the caller gives a BF16 bound to use instead: one for each row if `per_row` is set,
// or else one for all rows.
typedef struct {
  const void* bounds;
  bool per_row;
  uint8_t* block_scales;
  float* global_scales;
  int32_t scale_rows;
} PkBounded;

// The outputs of an epilogue that quantizes them to MXFP8. The forward's output may be block FP8 or
// interleaved FP8 instead. Padding that no GEMM reads is not written.
typedef struct {
  PkFormat format;
  PkOperand rows;  // the form along rows of `out`, or in the backward pass of `grad_hidden`
  PkOperand grad_hidden_columns;
  PkOperand out_columns;
  int32_t transposed_width;
} PkQuantized;

// Says what a GEMM does with its result besides storing it. H is 2 * width for a gated activation, and
// otherwise width. Tensors behind a void pointer are BF16.
//
//   PK_STORE           does nothing more
//   PK_ACTIVATE        writes out = activation(result + bias)
//   PK_POINTWISE       does the same for a dense layer, which is one group
//   PK_DIFFERENTIATE   takes the result times each row's routing weight as the gradient of the activation's
//                      output, and writes `grad_hidden`, `out` and `dots`
//   PK_STORE_PARTIALS  writes the result in FP32, to PkGemm's `partials`
//
// PK_ACTIVATE_TO_FP8 and PK_DIFFERENTIATE_TO_MXFP8 write `quantized` instead of `out` and `grad_hidden`, and
// rebase it with PK_REBASE_ALWAYS. They need a gated activation and a width that is a multiple of 128, and
// they take neither `bias` nor `used`.
typedef struct {
  PkEpilogueKind kind;
  PkActivationKind activation;
  PkSwiGlu swiglu;
  int32_t width;
  const void* bias;  // [G, H], or null
  // [M, H]: the activation's input without the bias, which the forward pass saved for the backward pass.
  const void* hidden;
  // [M, width]: the activation's output. The backward pass writes `used` times the row's routing weight.
  void* out;
  // [M, width]: the activation's output as the forward's second GEMM saw it, after quantization. If this is
  // null, the backward pass recomputes the unquantized output and uses that.
  const void* used;
  const float* row_weights;  // [M]: the routing weights
  void* grad_hidden;         // [M, H]: the gradient of `hidden`
  // [M, width / PK_DOT_VALUES, rounded up]: partial dot products of the GEMM's result and `used`. They add up
  // to the gradient of the row's routing weight, apart from the term for the bias.
  float* dots;
  PkBounded bounded;
  PkQuantized quantized;
} PkEpilogue;

// Runs an epilogue as a separate kernel, on the BF16 `result` of a GEMM that did not fuse it.
int pk_epilogue_rows(const PkEpilogue* epilogue, PkGroups groups, const void* result, int32_t grid,
                     void* stream);

// Says where each token's slots lie among the routed rows. `groups` gives the expert of a position, which
// selects its row of `bias`. Only pk_combine_rows accepts `ids`. With them, the rows were never sorted: slot
// s lies in row s, and `ids` gives its expert.
typedef struct {
  const int32_t* positions;
  int32_t tokens;
  int32_t top_k;
  int32_t width;
  PkGroups groups;
  const void* bias;  // [G, width], or null
  PkIds ids;
} PkSlots;

// Sets out[token] to the sum of weight * (row + bias) over the token's slots, added in order. If `weights` is
// null, every weight is 1.
int pk_combine_rows(const PkSlots* slots, const void* rows, const float* weights, void* out, int32_t grid,
                    void* stream);
// Computes the gradient of each slot's routing weight. That gradient is the sum of the `dots` of the slot's
// row, plus the dot product of the token's row of `gradient` and the expert's bias.
int pk_sum_dots(const PkSlots* slots, const float* dots, int32_t dots_per_row, const void* gradient,
                float* out, int32_t grid, void* stream);

// Every GEMM is out[row, column] = sum over k of a[row, k] * b[column, k]. The product says how the operands
// are stored. In the first two products, A is the activations or their gradient, and B is the weights.
//
//                                  a                    b                out
//   PK_FORWARD                     [M, k]               [G, columns, k]  [M, columns]
//   PK_INPUT_GRADIENT              [M, k]               [G, k, columns]  [M, columns]
//   PK_WEIGHT_GRADIENT             [M, rows_per_group]  [M, columns]     [G, rows_per_group, columns]
//   PK_TRANSPOSED_WEIGHT_GRADIENT  [rows_per_group, k]  [columns, k]     [G, rows_per_group, columns]
//
// A weight gradient sums over each group's rows. The transposed product takes both operands in their form
// along columns, so a group's rows lie along K. There each group starts at a multiple of 128, and is padded
// with zeros.
typedef enum { PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT, PK_TRANSPOSED_WEIGHT_GRADIENT } PkProduct;

// One tensor of the weights to prefetch. Each expert has `bytes` bytes, cut into parts of `part_bytes`.
typedef struct {
  const void* data;
  int64_t bytes;
  int32_t part_bytes;
} PkExpertBytes;

// Weights that a narrow kernel may prefetch into L2. `tensors` are the codes and the block scales. Each
// expert is cut into `expert_parts` parts, and a thread block prefetches one part. At most `parts` parts are
// prefetched in all, from the first experts that are expected to have rows.
typedef struct {
  PkExpertBytes tensors[2];
  int32_t expert_parts;
  int32_t parts;
} PkWeightParts;

// Lets each token use a different LoRA adapter. `count` adapters lie side by side along the rank of a
// PkLowRank. A row uses the adapter that its token's id names, or none if the id is -1. Any other id makes
// the row NaN. If `tokens` is null, there is one adapter, which every row uses.
typedef struct {
  PkIds ids;
  const int32_t* tokens;  // [M]: each row's token, which is an index into `ids`
  int32_t count;
} PkAdapters;

// LoRA's second product, inner * outer^T. It is rounded to BF16 and added to the GEMM's rounded result,
// before any epilogue. `rank` is a multiple of 16, or 0 if there is no such product. Only the narrow kernels
// and pk_add_low_rank read `adapters`.
typedef struct {
  const void* inner;  // [M, rank]: in the forward pass, the activations times LoRA's A
  const void* outer;  // [G, columns, rank]: in the forward pass, LoRA's B
  int32_t rank;
  PkAdapters adapters;
} PkLowRank;

// One grouped GEMM. Not every kernel can gather, add `low_rank` or fuse an epilogue: each kernel's `fusion`,
// in src/cuda/gemm/, says what it can do.
typedef struct {
  PkFormat format;  // B's format
  PkFormat a_format;
  PkProduct product;
  PkOperand a;
  PkOperand b;
  // May be null if there is an epilogue.
  void* out;
  PkGroups groups;
  int32_t rows_per_group;
  int32_t columns;
  int32_t k;
  // The gather applies to A's rows, or to B's if `gathers_b` is set.
  PkGather gather;
  bool gathers_b;
  PkEpilogue epilogue;
  // The FP32 output of the PK_STORE_PARTIALS epilogue, which is for a GEMM of one group. A narrow kernel cuts
  // K into pieces of `split_k`, and writes one matrix for each piece. The wide kernels take this epilogue in
  // two cases only. One is plain FP8, which they do not split. The other is a weight gradient that is split
  // into pieces of `split_k` rows. Each piece then counts as a group, and `groups.ends` is null.
  float* partials;
  int32_t split_k;
  // The next two fields are set only for Hopper's wide kernel. `in_halves` gives a weight gradient's `out`
  // the shape [2, G, rows_per_group / 2, columns], which separates the gate's gradient from the up weight's.
  // If `tile_counter` is not null, it is scratch memory from which the clusters claim their tiles.
  bool in_halves;
  int32_t* tile_counter;
  // Only the narrow kernels read the next four fields. `ungrouped_scales` says that A's block scales are laid
  // out as if one group had all the rows.
  bool ungrouped_scales;
  // Each row's expert id, used instead of `groups.ends`, for at most 32 rows. A row whose id names no expert
  // is not written.
  PkIds ids;
  // Hints that change no result. `first` is B, which the kernel may prefetch while the previous kernel still
  // runs. `next` is the weights of the following GEMM, which has the same groups.
  PkWeightParts first, next;
  // Only plain FP8 uses `alpha` and `bias`. The product is multiplied by `alpha`, and then each column gets
  // its `bias`, whose data may be null.
  float alpha;
  PkValues bias;
  PkLowRank low_rank;
} PkGemm;

// Adds `low_rank` to the `out` of a GEMM that has already run.
int pk_add_low_rank(const PkGemm* gemm, int32_t grid, void* stream);

// A TMA descriptor, with the size and alignment of the driver's CUtensorMap.
typedef struct __attribute__((aligned(64))) {
  uint64_t opaque[16];
} PkTensorMap;

typedef struct {
  PkTensorMap data;
  PkTensorMap block_scales;
} PkOperandMaps;

// BF16 weights may be two tensors, the gate weights and the up weights. `map` describes the second tensor,
// which holds each expert's rows from `first_row` on. `first_row` is a multiple of PK_SM90_BOX, or INT32_MAX
// if the weights are one tensor.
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

// The wide GEMMs. Those with "fp8" in their names run on Hopper's FP8 tensor cores, and the one for MXFP8
// also takes block FP8. They take A's codes, and any block scales of A must already be gathered. The others
// in this list take an A that has been decoded to BF16. With NVFP4 weights, A has global scales if it was
// decoded from NVFP4, and otherwise none.
int pk_gemm_sm80(const PkGemm* gemm, int32_t grid, void* stream);
// Takes a forward product in BF16 that has at most PK_THIN_COLUMNS columns and no epilogue.
int pk_thin_gemm(const PkGemm* gemm, int32_t grid, void* stream);
int pk_gemm_sm90_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_mxfp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_plain_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_nvfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_shuffled(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_mxfp4(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
// These two take A in interleaved FP8.
int pk_gemm_sm90_nvfp4_by_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm90_mxfp4_by_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
// Computes the input gradient from NVFP4 weights, which it dequantizes in registers.
int pk_gemm_sm90_nvfp4_gradient(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
// Takes a B with one code in each byte (see common/byte_codecs.cuh), and decodes it to BF16.
int pk_gemm_sm90_bytes(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);

// How to launch a narrow GEMM. `rows`, `columns` and `deep` name one of the tiles in gemm/narrow/tile.cuh.
// Each of the `splits` pieces of K gets `grid` thread blocks, and block b takes tiles b, b + grid, and so on.
typedef struct {
  int32_t rows;
  int32_t columns;
  bool deep;
  int32_t grid;
  int32_t splits;
  // The shared memory of one SM, to which the portable kernel fits its ring of stages.
  int32_t shared_kib;
  // On Hopper, the bytes of each column of weights in one TMA box. A launcher refuses a tile whose stage has
  // another length.
  int32_t box_bytes;
} PkNarrowPlan;

// The tensor maps of a narrow GEMM on Hopper. `rows` describes A, and is used only if A is BF16 and is not
// gathered.
typedef struct {
  PkOperandMaps weights;
  PkUpRows up;
  PkTensorMap rows;
} PkNarrowMaps;

// The narrow GEMMs, which compute the forward product for few rows in a group. They take A as the wide GEMMs
// do, except that they gather its block scales themselves. Only the first launcher multiplies block FP8
// weights by a BF16 A. Such an A may hold the bare codes of block FP8 as BF16 values (see PkRoundRows), and
// then has block scales too.
int pk_narrow_gemm_sm80(const PkGemm* gemm, PkNarrowPlan plan, void* stream);
int pk_narrow_gemm_sm90(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream);
int pk_narrow_gemm_sm90_mxfp8(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream);
int pk_narrow_gemm_sm90_plain_fp8(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan,
                                  void* stream);
int pk_narrow_gemm_sm90_shuffled(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan,
                                 void* stream);
int pk_narrow_gemm_sm90_mxfp4(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan, void* stream);
// Takes A in interleaved FP8, and weights in rounded NVFP4 or MXFP4.
int pk_narrow_gemm_sm90_four_bit(const PkGemm* gemm, const PkNarrowMaps* maps, PkNarrowPlan plan,
                                 void* stream);
// Takes the same products as pk_thin_gemm, when there are few rows in a group.
int pk_slim_gemm(const PkGemm* gemm, int32_t grid, void* stream);

// BF16 rows that a CUTLASS GEMM quantizes for itself. If `bf16` is not null, the kernel that writes CUTLASS's
// arguments also gathers these rows and quantizes them to NVFP4, into the GEMM's A. A row must fit in the
// registers of one thread block.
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

// The Blackwell GEMMs, which have run in an interpreter but not on the chip. Both operands are in `format`,
// except that MXFP4 weights multiply MXFP8. In a forward product of the wide tile, sm_100's BF16 weights may
// have been decoded from NVFP4, and then keep their global scales. The tests use the emulated launcher, which
// runs sm_120's kernel on Hopper.
int pk_gemm_sm100_bf16(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm100_nvfp4(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm100_mxfp8(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm100_mxfp4(const PkGemm* gemm, PkSm100Plan plan, void* stream);
int pk_gemm_sm120_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm120(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);
int pk_gemm_sm120_emulated(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream);

// The output of a cast. `values` gets the input times `scale`, and `amax` gets the largest magnitude of the
// unscaled input. `scale` and `amax` may be null.
typedef struct {
  PkValues values;
  const float* scale;
  float* amax;
} PkCastTarget;

// A finite value that is too large for the target saturates. Inf saturates only if the target is FP8.
int pk_cast(PkValues source, PkCastTarget target, int64_t count, int32_t grid, void* stream);

// The FP32 partial results of a GEMM: `splits` tensors of `count` values each. They are added in order, and
// then `beta` times `addend` is added, unless the addend's data is null.
typedef struct {
  const float* partials;
  int32_t splits;
  int64_t count;
  PkValues addend;
  float beta;
} PkPartials;

// `count` must be a multiple of 8. The target may be the same tensor as the addend. Only an FP8 target
// saturates, and in FP8 an Inf becomes NaN.
int pk_reduce_partials(const PkPartials* partials, PkCastTarget target, int32_t grid, void* stream);

// Computes sum = input + residual and out = quantize(rms_norm(sum) * weight), where `out` is laid out as one
// group. If there is no residual, both `residual` and `sum` are null.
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

// One parameter in an AdamW step. `mean` and `square` are its first and second moments. `largest_square` is
// AMSGrad's running maximum, or null.
//
// If `codes` is not null, the step also writes a quantized copy of the new weight. With `block_scales`, the
// copy is MXFP8, and the weight is a stack of matrices of `rows` by `width`. Without them, the copy is
// weight / `scale` in E4M3, and the weight's amax goes to `amax`, which the caller must have zeroed.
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

// AdamW's hyperparameters. `mean_gain` is 1 - beta1, and `square_gain` is 1 - beta2. `gradient_sign` is -1 to
// maximize, and otherwise 1.
typedef struct {
  const float* rate_tensor;  // the learning rate on the device, or null to use `rate`
  float rate;
  float mean_gain, square_gain, beta1, beta2, log_beta1, log_beta2;
  float epsilon, weight_decay, gradient_sign;
} PkAdamWOptions;

// One AdamW launch. Tensor i is updated by the thread blocks from first_blocks[i] on.
typedef struct {
  PkAdamWOptions options;
  PkFloat weight_type;
  PkFloat gradient_type;  // the same as `weight_type`, or FP32
  PkFloat moment_type;
  int32_t rounds_stochastically;  // applies to BF16 tensors only; other types round to nearest
  int32_t tensor_count;
  uint32_t first_blocks[PK_ADAMW_TENSORS];
  PkAdamWTensor tensors[PK_ADAMW_TENSORS];
} PkAdamW;

int pk_adamw(const PkAdamW* job, int32_t grid, void* stream);

const char* pk_error_string(int status);

// A tensor that is checked for changes by its fingerprint, which is a hash of samples of its bytes. The
// fields from `bytes` to `row_step` say where the samples lie, as `Sample` in src/format/fingerprint.rs does.
// `salt` is mixed into the hash, and carries what the host knows of changes, such as the count of writes.
// `fingerprint` points to the result of the last check.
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

// Computes each tensor's fingerprint, stores it over the old one, and copies it to `found`. `changed` gets a
// flag for each tensor whose fingerprint differs, and `any_changed` one flag for all. If `expected` is not
// null and the old fingerprints all equal it, they are kept and no tensor is read.
typedef struct {
  PkWatched tensors[PK_WATCHED_TENSORS];
  int32_t count;
  const uint64_t* expected;
  uint64_t* partials;
  uint64_t* found;
  int32_t* changed;
  int32_t* any_changed;
} PkFindChanges;

// `partials` is scratch memory, with room for `grid` sums for each tensor.
int pk_find_changes(const PkFindChanges* job, int32_t grid, void* stream);

// Rounds weights that have any strides to contiguous BF16. Each expert has `target_rows` rows in the target,
// of which the first `rows` are written. The kernel does nothing if the flag at `only_if` is zero.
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

// A weight, and the E4M3 copy that AdamW keeps of it.
typedef struct {
  PkValues weight;
  int64_t count;
  uint8_t* codes;
  float* scale;
  float* amax;
} PkFp8Copy;

// Remakes each copy whose flag in `changed` is set. The copy gets its weight's amax, the scale (amax +
// least_range) * scale_per_range, and E4M3 codes under that scale.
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
