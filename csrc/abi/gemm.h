// The C ABI of the GEMMs.
#pragma once

#include "epilogue.h"
#include "quantize.h"
#include "tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

// Sizes that the planner and the kernels must agree on.
enum {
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
// prefetched in all, from the first experts.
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
  // Only Hopper's wide kernel reads `in_halves`. It gives a weight gradient's `out` the shape
  // [2, G, rows_per_group / 2, columns], which separates the gate's gradient from the up weight's.
  bool in_halves;
  // If not null, scratch memory from which Hopper's thread blocks claim their tiles. The wide kernel's
  // launcher zeroes it. For a narrow kernel it must be zero already, since a memset would undo PDL.
  int32_t* tile_counter;
  // Only the narrow kernels read the next four fields. `ungrouped_scales` says that A's block scales are laid
  // out as if one group had all the rows.
  bool ungrouped_scales;
  // Whether B, and `groups.ends` or `ids`, are settled (see common/launch.cuh).
  bool is_settled;
  // Each row's expert id, used instead of `groups.ends`, for at most 32 rows. A row whose id names no expert
  // is not written.
  PkIds ids;
  // A hint that changes no result: the parts of B that the kernel may prefetch while the sort still runs.
  PkWeightParts prefetched;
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
// Each of the `splits` pieces of K gets `grid` thread blocks. Block b takes tile b first. It then claims its
// tiles from the GEMM's `tile_counter`, or without one takes tiles b + grid, b + 2 grid, and so on.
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

#ifdef __cplusplus
}
#endif
