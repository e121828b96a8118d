// The C ABI of the kernels that know nothing of experts: casts, RMSNorm and AdamW.
#pragma once

#include "quantize.h"
#include "tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

// Sizes that the planner and the kernels must agree on.
enum {
  // The number of values that one thread block casts.
  PK_CAST_BLOCK_VALUES = 32 * PK_QUANTIZE_THREADS,
  // The most tensors that one AdamW launch updates, and the number of spans that each thread block takes.
  PK_ADAMW_TENSORS = 64,
  PK_ADAMW_BLOCK_SPANS = 32,
};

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

#ifdef __cplusplus
}
#endif
