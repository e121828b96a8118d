// The activations and their derivatives, on eight BF16 values of one row. The GEMM's epilogue and the kernel
// that stands in for it both run this code, whose operations cannot be fused, and so give the same bits.
#pragma once

#include "common/uncovered.cuh"
#include "moe/bounded.cuh"

namespace prime_kernels::moe {

constexpr int kDotLanes = PK_DOT_VALUES / kVectorValues;

__host__ __device__ constexpr bool is_gated(PkActivationKind kind) { return kind < PK_RELU2; }

__device__ __forceinline__ int hidden_width(const PkActivationStep& step) {
  return step.width << is_gated(step.kind);
}

__device__ __forceinline__ int dots_per_row(const PkActivationStep& step) {
  return ceil_div(step.width, PK_DOT_VALUES);
}

// For a thread past the width, which loads with its warp and stores nothing.
__device__ __forceinline__ int readable(const PkActivationStep& step, int column) {
  return min(column, step.width - kVectorValues);
}

// Calls `body` with `kind` as its template argument. It is one of those given.
template <PkActivationKind kFirst, PkActivationKind... kOthers, class Body>
__device__ __forceinline__ void with_activation(PkActivationKind kind, Body body) {
  if constexpr (sizeof...(kOthers) > 0) {
    if (kind != kFirst) return with_activation<kOthers...>(kind, body);
  }
  body.template operator()<kFirst>();
}

#define PK_GATED PK_SWIGLU, PK_SWIGLU_CLAMPED, PK_GEGLU, PK_GEGLU_TANH
#define PK_OF_EXPERTS PK_GATED, PK_RELU2
#define PK_OF_DENSE PK_IDENTITY, PK_GELU, PK_GELU_TANH

struct Evaluated {
  float value, by_gate, by_up;
};

// 1 / (1 + exp(-scale * x)).
__device__ __forceinline__ float sigmoid(float x, float scale) {
  constexpr float kLog2E = 1.4426950409f;
  float power, result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(__fmul_rn(x, -kLog2E * scale)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(__fadd_rn(power, 1.f)));
  return result;
}

// The normal distribution, within 4e-6 of its value from -4 on, and 2e-5 from -6 on. The polynomial is a
// minimax fit to the logarithm of its tail, and keeps falling past that range. erff takes twice as long.
__device__ __forceinline__ float normal_share(float x) {
  constexpr float kTerms[] = {-1.7185564e-06f, 5.94045814e-05f, -0.00091434567f, 0.00844862498f,
                              -0.0538469069f,  -0.45857197f,    -1.15120769f,    -1.f};
  float tail = kTerms[0];
#pragma unroll
  for (int i = 1; i < 8; ++i) tail = __fmaf_rn(tail, fabsf(x), kTerms[i]);
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(tail));
  return x > 0.f ? __fsub_rn(1.f, tail) : tail;
}

// gate * share * up, where `share` is a function of the gate with this slope.
__device__ __forceinline__ Evaluated gated(float gate, float up, float share, float slope) {
  const float opened = __fmul_rn(gate, share);
  return {__fmul_rn(opened, up), __fmul_rn(__fmaf_rn(gate, slope, share), up), opened};
}

__device__ __forceinline__ float sigmoid_slope(float share) { return __fmaf_rn(-share, share, share); }

// NaN unless `input` is finite. A clamp would hide that it is not.
__device__ __forceinline__ float poisoned(float value, float input) { return __fmaf_rn(input, 0.f, value); }

template <PkActivationKind kKind>
__device__ __forceinline__ Evaluated evaluate(float gate, float up) {
  if constexpr (kKind == PK_SWIGLU) {
    const float share = sigmoid(gate, 1.f);
    return gated(gate, up, share, sigmoid_slope(share));
  } else if constexpr (kKind == PK_SWIGLU_CLAMPED) {
    constexpr float kLimit = 7.f, kAlpha = 1.702f;
    const float limited = fminf(gate, kLimit), share = sigmoid(limited, kAlpha);
    const Evaluated inner = gated(limited, __fadd_rn(fmaxf(fminf(up, kLimit), -kLimit), 1.f), share,
                                  __fmul_rn(sigmoid_slope(share), kAlpha));
    return {poisoned(poisoned(inner.value, gate), up), gate > kLimit ? 0.f : poisoned(inner.by_gate, gate),
            fabsf(up) > kLimit ? 0.f : poisoned(inner.by_up, gate)};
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
    // The derivative by the other half is the opened gate.
    return {evaluate<kKind == PK_GELU ? PK_GEGLU : PK_GEGLU_TANH>(gate, 1.f).by_up};
  } else {
    const float positive = poisoned(fmaxf(gate, 0.f), gate);
    return {__fmul_rn(positive, positive), __fmul_rn(positive, 2.f), 0.f};
  }
}

// Eight values from each half of a row of the hidden tensor, or of the bias.
struct GateAndUp {
  Vector gate, up;

  static __device__ __forceinline__ GateAndUp load(const PkActivationStep& step, const void* tensor, int row,
                                                   int column) {
    const int64_t index = int64_t(row) * hidden_width(step) + column;
    return {Vector::load(tensor, index),
            is_gated(step.kind) ? Vector::load(tensor, index + step.width) : Vector{}};
  }

  static __device__ __forceinline__ GateAndUp bias(const PkActivationStep& step, int group, int column) {
    return step.bias ? load(step, step.bias, group, column) : GateAndUp{};
  }

  template <PkActivationKind kKind>
  __device__ __forceinline__ Evaluated evaluated(const GateAndUp& bias, int i) const {
    return evaluate<kKind>(__fadd_rn(gate[i], bias.gate[i]), __fadd_rn(up[i], bias.up[i]));
  }
};

template <PkActivationKind kKind>
__device__ __forceinline__ Vector activate(const GateAndUp& hidden, const GateAndUp& bias) {
  if constexpr (kKind == PK_IDENTITY) {
    // FP32 holds a sum of two BF16 values so well that rounding twice is rounding once.
    Vector sum;
#pragma unroll
    for (int i = 0; i < kVectorValues / 2; ++i)
      sum.pairs[i] = bf16x2::add(hidden.gate.pairs[i], bias.gate.pairs[i]);
    return sum;
  } else {
    float values[kVectorValues];
#pragma unroll
    for (int i = 0; i < kVectorValues; ++i) values[i] = hidden.evaluated<kKind>(bias, i).value;
    return Vector::round(values);
  }
}

// What the backward step reads, beside the GEMM's result.
struct Saved {
  GateAndUp hidden;
  Vector used;
  float weight;

  static __device__ __forceinline__ Saved load(const PkActivationStep& step, int row, int column) {
    return {GateAndUp::load(step, step.hidden, row, column),
            step.used ? Vector::load(step.used, int64_t(row) * step.width + column) : Vector{},
            __ldg(step.row_weights + row)};
  }
};

// Whole warps call this, each kDotLanes lanes on consecutive columns of a row. Only those that are `live`
// write.
template <PkActivationKind kKind>
__device__ __forceinline__ void differentiate(const PkActivationStep& step, int row, int column, bool live,
                                              const Vector& gradient, const Saved& saved,
                                              const GateAndUp& bias) {
  float values[kVectorValues], of_gate[kVectorValues], of_up[kVectorValues];
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) {
    const Evaluated evaluated = saved.hidden.evaluated<kKind>(bias, i);
    const float weighted = __fmul_rn(gradient[i], saved.weight);
    values[i] = evaluated.value;
    of_gate[i] = __fmul_rn(weighted, evaluated.by_gate);
    of_up[i] = __fmul_rn(weighted, evaluated.by_up);
  }
  const Vector used = step.used ? saved.used : Vector::round(values);
  float dot = 0.f;
#pragma unroll
  for (int i = 0; i < kVectorValues; ++i) {
    dot = __fmaf_rn(gradient[i], used[i], dot);
    values[i] = __fmul_rn(used[i], saved.weight);
  }
  dot = sum_among_lanes<kDotLanes>(live ? dot : 0.f);
  if (!live) return;
  const int64_t index = int64_t(row) * hidden_width(step) + column;
  Vector::round(of_gate).store(step.hidden_gradient, index);
  if (is_gated(kKind)) Vector::round(of_up).store(step.hidden_gradient, index + step.width);
  Vector::round(values).store(step.out, int64_t(row) * step.width + column);
  if (lane_index() % kDotLanes == 0)
    step.dots[int64_t(row) * dots_per_row(step) + column / PK_DOT_VALUES] = dot;
}

// Zeroes the step's outputs in the rows that belong to no group.
__device__ __forceinline__ void fill_uncovered(const PkActivationStep& step, const UncoveredRows& rows) {
  if (step.bounded.bounds)
    return rows.fill_scales(step.bounded.block_scales, step.bounded.scale_rows, step.width / nvfp4::kBlock);
  rows.fill_bf16(step.out, step.width);
  rows.fill_bf16(step.hidden_gradient, hidden_width(step));
  rows.fill_floats(step.dots, dots_per_row(step));
}

}  // namespace prime_kernels::moe
