// The C ABI of the epilogues, which apply an activation or its derivative to a GEMM's result.
#pragma once

#include "tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

// Sizes that the planner and the kernels must agree on.
enum {
  // Each of PkEpilogue's `dots` is a dot product over this many values of a row.
  PK_DOT_VALUES = 64,
};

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

#ifdef __cplusplus
}
#endif
