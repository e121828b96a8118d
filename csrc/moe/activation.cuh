// The activation functions and their derivatives, applied to eight BF16 values of one row. The fused
// epilogues and epilogue_rows.cu both run this code. It uses intrinsics that the compiler cannot contract
// into FMAs, so both give the same bits. PkEpilogue in abi/epilogue.h describes the tensors.
#pragma once

#include "common/uncovered.cuh"
#include "moe/bounded.cuh"

namespace prime_kernels::moe {

constexpr int kDotLanes = PK_DOT_VALUES / kVectorValues;

__host__ __device__ constexpr bool is_gated(PkActivationKind kind) { return kind < PK_RELU2; }

__device__ __forceinline__ int hidden_width(const PkEpilogue& epilogue) {
  return epilogue.width << is_gated(epilogue.activation);
}

__device__ __forceinline__ int dots_per_row(const PkEpilogue& epilogue) {
  return ceil_div(epilogue.width, PK_DOT_VALUES);
}

// Clamps a column to the last one that can be loaded. A thread whose column is past the width still loads
// with the rest of its warp, but stores nothing.
__device__ __forceinline__ int readable(const PkEpilogue& epilogue, int column) {
  return min(column, epilogue.width - kVectorValues);
}

// Calls `body` with `kind` as its template argument. `kind` must be one of the listed activations.
template <PkActivationKind kFirst, PkActivationKind... kOthers, class Body>
__device__ __forceinline__ void with_activation(PkActivationKind kind, Body body) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (kind != kFirst) return with_activation<kOthers...>(kind, body);
  }
  body.template operator()<kFirst>();
}

#define PK_GATED PK_SWIGLU, PK_SWIGLU_CLAMPED, PK_SWIGLU_CAPPED, PK_GEGLU, PK_GEGLU_TANH
#define PK_UNGATED PK_RELU2, PK_GELU, PK_GELU_TANH
#define PK_OF_EXPERTS PK_GATED, PK_UNGATED
#define PK_OF_DENSE PK_IDENTITY, PK_GELU, PK_GELU_TANH

// An activation's value, and its derivatives with respect to the gate and the up input.
struct Evaluated {
  float value, d_gate, d_up;
};

// Returns 1 / (1 + exp(-scale * x)).
__device__ __forceinline__ float sigmoid(float x, float scale) {
  constexpr float kLog2E = 1.4426950409f;
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(__fmul_rn(x, -kLog2E * scale)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(__fadd_rn(power, 1.f)));
  return result;
}

// Returns the standard normal CDF. The relative error is under 5e-6 for x >= -4, and under 3e-5 for x >= -6.
// The polynomial is a minimax fit to the base-2 logarithm of the tail, which is the CDF at -|x|. The
// polynomial keeps falling beyond the fitted range, so the tail goes to zero. Computing the CDF with erff
// takes twice as long.
__device__ __forceinline__ float normal_share(float x) {
  constexpr float kTerms[] = {-1.7185564e-06f, 5.94045814e-05f, -0.00091434567f, 0.00844862498f,
                              -0.0538469069f,  -0.45857197f,    -1.15120769f,    -1.f};
  float tail = kTerms[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) tail = __fmaf_rn(tail, fabsf(x), kTerms[i]);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return x > 0.f ? __fsub_rn(1.f, tail) : tail;
}

// Evaluates gate * share * up. `share` is a function of the gate, such as its sigmoid, and `slope` is the
// derivative of that function.
__device__ __forceinline__ Evaluated gated(float gate, float up, float share, float slope) {
  const float opened = __fmul_rn(gate, share);
  return {__fmul_rn(opened, up), __fmul_rn(__fmaf_rn(gate, slope, share), up), opened};
}

__device__ __forceinline__ float sigmoid_slope(float share) { return __fmaf_rn(-share, share, share); }

// Returns `value`, or NaN if `input` is not finite. Without this, a clamp would hide a NaN or an Inf.
__device__ __forceinline__ float poisoned(float value, float input) { return __fmaf_rn(input, 0.f, value); }

// Computes limit * tanh(x / limit) and its derivative. An infinite limit leaves x unchanged.
struct Capped {
  float value, slope;

  __device__ __forceinline__ Capped(float x, float limit, float inverse_limit) {
    float share;
    asm("tanh.approx.f32 %0, %1;" : "=f"(share) : "f"(__fmul_rn(x, inverse_limit)));
    value = poisoned(inverse_limit == 0.f ? x : __fmul_rn(share, limit), x);
    slope = __fmaf_rn(-share, share, 1.f);
  }
};

template <PkActivationKind kKind>
__device__ __forceinline__ Evaluated evaluate(float gate, float up, const PkSwiGlu& swiglu) {
  if constexpr (kKind == PK_SWIGLU) {
    const float share = sigmoid(gate, 1.f);
    return gated(gate, up, share, sigmoid_slope(share));
  } else if constexpr (kKind == PK_SWIGLU_CLAMPED) {
    const float limited = fminf(gate, swiglu.gate_limit), share = sigmoid(limited, swiglu.slope);
    const float linear = __fadd_rn(fmaxf(fminf(up, swiglu.up_limit), -swiglu.up_limit), swiglu.offset);
    const Evaluated inner = gated(limited, linear, share, __fmul_rn(sigmoid_slope(share), swiglu.slope));
    const float opened = poisoned(fminf(inner.d_up, swiglu.silu_limit), gate);
    const bool is_flat = gate > swiglu.gate_limit || inner.d_up > swiglu.silu_limit;
    return {poisoned(__fmul_rn(opened, linear), up), is_flat ? 0.f : poisoned(inner.d_gate, gate),
            fabsf(up) > swiglu.up_limit ? 0.f : opened};
  } else if constexpr (kKind == PK_SWIGLU_CAPPED) {
    const Capped first(gate, swiglu.gate_limit, swiglu.inverse_gate_limit);
    const Capped second(up, swiglu.up_limit, swiglu.inverse_up_limit);
    const float share = sigmoid(gate, 1.f), opened = __fmul_rn(first.value, share);
    const float slope = __fmaf_rn(first.value, sigmoid_slope(share), __fmul_rn(first.slope, share));
    return {__fmul_rn(opened, second.value), __fmul_rn(slope, second.value), __fmul_rn(opened, second.slope)};
  } else if constexpr (kKind == PK_GEGLU) {
    constexpr float kRootHalf = 0.7071067812f, kPeak = 0.3989422804f;
    const float x = __fmul_rn(gate, kRootHalf);
    return gated(gate, up, normal_share(gate), __fmul_rn(__expf(__fmul_rn(-x, x)), kPeak));
  } else if constexpr (kKind == PK_GEGLU_TANH) {
    constexpr float kScale = 1.5957691216f, kCubic = 0.044715f;
    const float square = __fmul_rn(gate, gate);
    const float share = sigmoid(__fmul_rn(gate, __fmaf_rn(square, kCubic, 1.f)), kScale);
    return gated(gate, up, share,
                 __fmul_rn(sigmoid_slope(share), __fmaf_rn(square, 3 * kCubic * kScale, kScale)));
  } else if constexpr (kKind == PK_IDENTITY) {
    return {gate, 1.f, 0.f};
  } else if constexpr (kKind == PK_GELU || kKind == PK_GELU_TANH) {
    // Reuses GeGLU's code: gelu(x) is the derivative of gelu(x) * up with respect to `up`.
    const Evaluated inner = evaluate<kKind == PK_GELU ? PK_GEGLU : PK_GEGLU_TANH>(gate, 1.f, swiglu);
    return {inner.d_up, inner.d_gate, 0.f};
  } else {
    const float positive = poisoned(fmaxf(gate, 0.f), gate);
    return {__fmul_rn(positive, positive), __fmul_rn(positive, 2.f), 0.f};
  }
}

// Eight values of the gate projection and the same eight of the up projection, from a row of `hidden` or of
// the bias.
struct GateAndUp {
  Vector gate, up;

  static __device__ __forceinline__ GateAndUp load(const PkEpilogue& epilogue, const void* tensor, int row,
                                                   int column) {
    const int64_t index = int64_t(row) * hidden_width(epilogue) + column;
    return {Vector::load(tensor, index),
            is_gated(epilogue.activation) ? Vector::load(tensor, index + epilogue.width) : Vector{}};
  }

  static __device__ __forceinline__ GateAndUp bias(const PkEpilogue& epilogue, int group, int column) {
    return epilogue.bias ? load(epilogue, epilogue.bias, group, column) : GateAndUp{};
  }

  template <PkActivationKind kKind>
  __device__ __forceinline__ Evaluated evaluated(const PkEpilogue& epilogue, const GateAndUp& bias,
                                                 int i) const {
    return evaluate<kKind>(__fadd_rn(gate[i], bias.gate[i]), __fadd_rn(up[i], bias.up[i]), epilogue.swiglu);
  }
};

template <PkActivationKind kKind>
__device__ __forceinline__ Vector activate(const PkEpilogue& epilogue, const GateAndUp& hidden,
                                           const GateAndUp& bias) {
  if constexpr (kKind == PK_IDENTITY) {
    // Adding two BF16 values in FP32 and then rounding gives the same bits as adding them in BF16.
    Vector sum;
#pragma unroll
    for (int i = 0; i < kVectorValues / 2; ++i)
      sum.pairs[i] = bf16x2::add(hidden.gate.pairs[i], bias.gate.pairs[i]);
    return sum;
  } else {
    float values[kVectorValues];
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) values[i] = hidden.evaluated<kKind>(epilogue, bias, i).value;
    return Vector::round(values);
  }
}

// The values from the forward pass that the derivative needs. `weight` is the row's routing weight.
struct Saved {
  GateAndUp hidden;
  Vector used;
  float weight;

  static __device__ __forceinline__ Saved load(const PkEpilogue& epilogue, int row, int column) {
    return {GateAndUp::load(epilogue, epilogue.hidden, row, column),
            epilogue.used ? Vector::load(epilogue.used, int64_t(row) * epilogue.width + column) : Vector{},
            __ldg(epilogue.row_weights + row)};
  }
};

// Eight values of each output of the backward epilogue. `weighted` goes to PkEpilogue's `out`, and `dot` is
// this thread's part of one of its `dots`.
struct Derivatives {
  Vector grad_gate, grad_up, weighted;
  float dot;
};

template <PkActivationKind kKind>
__device__ __forceinline__ Derivatives derivatives(const PkEpilogue& epilogue, const Vector& gradient,
                                                   const Saved& saved, bool has_used, const GateAndUp& bias) {
  float values[kVectorValues], grad_gate[kVectorValues], grad_up[kVectorValues];
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) {
    const Evaluated evaluated = saved.hidden.evaluated<kKind>(epilogue, bias, i);
    const float weighted = __fmul_rn(gradient[i], saved.weight);
    values[i] = evaluated.value;
    grad_gate[i] = __fmul_rn(weighted, evaluated.d_gate);
    grad_up[i] = __fmul_rn(weighted, evaluated.d_up);
  }
  const Vector used = has_used ? saved.used : Vector::round(values);
  float dot = 0.f;
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) {
    dot = __fmaf_rn(gradient[i], used[i], dot);
    values[i] = __fmul_rn(used[i], saved.weight);
  }
  return {Vector::round(grad_gate), Vector::round(grad_up), Vector::round(values), dot};
}

// Runs the backward epilogue on eight values, and stores the results if `live` is set. The whole warp must
// call this, and each aligned group of kDotLanes lanes must hold consecutive columns of one row.
template <PkActivationKind kKind>
__device__ __forceinline__ void differentiate(const PkEpilogue& epilogue, int row, int column, bool live,
                                              const Vector& gradient, const Saved& saved,
                                              const GateAndUp& bias) {
  const Derivatives outputs = derivatives<kKind>(epilogue, gradient, saved, epilogue.used, bias);
  const float dot = sum_among_lanes<kDotLanes>(live ? outputs.dot : 0.f);
  if (!live) return;
  const int64_t index = int64_t(row) * hidden_width(epilogue) + column;
  outputs.grad_gate.store(epilogue.grad_hidden, index);
  if (is_gated(kKind)) outputs.grad_up.store(epilogue.grad_hidden, index + epilogue.width);
  outputs.weighted.store(epilogue.out, int64_t(row) * epilogue.width + column);
  if (lane_index() % kDotLanes == 0)
    epilogue.dots[int64_t(row) * dots_per_row(epilogue) + column / PK_DOT_VALUES] = dot;
}

// Fills the epilogue's outputs in the rows that belong to no group. An NVFP4 output has no such rows, so only
// the padding of its block scales is zeroed.
__device__ __forceinline__ void fill_uncovered(const PkEpilogue& epilogue, const UncoveredRows& rows) {
  if (epilogue.bounded.bounds)
    return rows.fill_scales(epilogue.bounded.block_scales, epilogue.bounded.scale_rows,
                            epilogue.width / nvfp4::kBlock);
  rows.fill_bf16(epilogue.out, epilogue.width);
  rows.fill_bf16(epilogue.grad_hidden, hidden_width(epilogue));
  rows.fill_floats(epilogue.dots, dots_per_row(epilogue));
}

}  // namespace prime_kernels::moe
