// The C ABI of the kernels that move rows between the order of the tokens and the order of the experts.
#pragma once

#include "quantize.h"
#include "tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

// A slot is one of a token's `top_k` choices: choice j of token t is slot t * top_k + j. A slot's position is
// the row that it gets when the slots are sorted by expert. A slot with no expert has PK_NO_POSITION. Any
// other position that is out of range marks an error, such as an invalid id.
enum { PK_NO_POSITION = -1, PK_WRONG_POSITION = -2 };

// Each of a layer's two GEMMs may claim its tiles from a counter, which the sort zeroes on the way.
enum { PK_TILE_COUNTERS = 2 };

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
  int32_t* tile_counters;  // [PK_TILE_COUNTERS]: zeros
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
// Unless `decodes` is set, `out` gets codes, and an FP32 scale for each span. MXFP8 is rebased to that end,
// and so has the layout of block FP8. The format may then also be interleaved FP8. If `decodes` is set, as it
// must be for NVFP4, `out` gets BF16 values: each code times its block scale, as pk_decode_activations writes
// them. Block FP8 is the exception, since that product is not exact in BF16. It gets the bare codes in BF16,
// and its scales separately.
typedef struct {
  const void* bf16;
  PkOperand out;
  PkFormat format;
  bool decodes;
  PkRecipe recipe;
  int32_t rows;
  int32_t width;
  int32_t log2_threads_per_row;
  // Whether the next kernel may start before this one's PDL wait, and so while the previous one drains.
  bool triggers_early;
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
  // Whether the positions or ids, and the routing weights, are settled (see common/launch.cuh).
  bool is_settled;
} PkSlots;

// Sets out[token] to the sum of weight * (row + bias) over the token's slots, added in order. If `weights` is
// null, every weight is 1.
int pk_combine_rows(const PkSlots* slots, const void* rows, const float* weights, void* out, int32_t grid,
                    void* stream);
// Computes the gradient of each slot's routing weight. That gradient is the sum of the `dots` of the slot's
// row, plus the dot product of the token's row of `gradient` and the expert's bias.
int pk_sum_dots(const PkSlots* slots, const float* dots, int32_t dots_per_row, const void* gradient,
                float* out, int32_t grid, void* stream);

#ifdef __cplusplus
}
#endif
