// The arithmetic of one AdamW step on one tensor, in two variants: rounding to nearest, and stochastic
// rounding.
#pragma once

#include "abi/dense.h"
#include "common/values.cuh"

namespace prime_kernels::dense {

enum class Role { kWeight, kMean, kSquare };

__device__ __forceinline__ float learning_rate(const PkAdamWOptions& options) {
  return options.rate_tensor ? *options.rate_tensor : options.rate;
}

// Rounds to nearest, and uses the GPU's approximate square root and division.
class Nearest {
 public:
  __device__ Nearest(const PkAdamWOptions& options, const PkAdamWTensor& tensor) {
    const float rate = learning_rate(options), step = *tensor.step;
    decay_ = __fmaf_rn(-rate, options.weight_decay, 1.f);
    step_size_ = rate / expm1f(step * options.log_beta1);
    root_correction_ = __frsqrt_rn(-expm1f(step * options.log_beta2));
  }

  static __device__ __forceinline__ float mean(const PkAdamWOptions& options, float old, float gradient) {
    return __fmaf_rn(options.mean_gain, gradient, __fmaf_rn(-options.mean_gain, old, old));
  }

  static __device__ __forceinline__ float square(const PkAdamWOptions& options, float old, float gradient) {
    return __fmaf_rn(options.square_gain * gradient, gradient, options.beta2 * old);
  }

  __device__ __forceinline__ float weight(const PkAdamWOptions& options, float old, float mean,
                                          float square) const {
    // This root is within one ulp. It has no slow path for zeros and subnormals, which are common in the
    // moments.
    asm("sqrt.approx.f32 %0, %0;" : "+f"(square));
    const float spread = __fmaf_rn(square, root_correction_, options.epsilon);
    return __fmaf_rn(step_size_, __fdividef(mean, spread), old * decay_);
  }

  template <PkFloat kType, int kCount>
  __device__ __forceinline__ Values<kType, kCount> round(const float (&x)[kCount], Role, int64_t) const {
    return Values<kType, kCount>::round(x);
  }

 private:
  float decay_, step_size_, root_correction_;
};

// Rounds BF16 results stochastically, and other types to nearest. Every operation is rounded as IEEE 754 says
// and none is fused, so that src/cpu/adamw.rs gives the same bits.
class Stochastic {
 public:
  __device__ Stochastic(const PkAdamWOptions& options, const PkAdamWTensor& tensor) {
    const float rate = learning_rate(options);
    const uint32_t step = __float2uint_rz(*tensor.step);
    // Computes the bias corrections 1 - beta^step by square-and-multiply. It works on the differences from 1,
    // because the powers themselves are close to 1 and would lose precision.
    float first = 0.f, second = 0.f;
#pragma unroll 1
    for (int bit = 31 - __clz(step); bit >= 0; --bit) {
      first = either(first, first), second = either(second, second);
      if (step >> bit & 1)
        first = either(first, options.mean_gain), second = either(second, options.square_gain);
    }
    decay_ = __fsub_rn(1.f, __fmul_rn(rate, options.weight_decay));
    step_size_ = __fmul_rn(rate, __frcp_rn(first));
    root_correction_ = __frcp_rn(__fsqrt_rn(second));
    key_ = hash(tensor.seed + hash(step));
  }

  static __device__ __forceinline__ float mean(const PkAdamWOptions& options, float old, float gradient) {
    return __fadd_rn(__fmul_rn(options.mean_gain, gradient), __fmul_rn(options.beta1, old));
  }

  static __device__ __forceinline__ float square(const PkAdamWOptions& options, float old, float gradient) {
    return __fadd_rn(__fmul_rn(__fmul_rn(options.square_gain, gradient), gradient),
                     __fmul_rn(options.beta2, old));
  }

  __device__ __forceinline__ float weight(const PkAdamWOptions& options, float old, float mean,
                                          float square) const {
    // The IEEE square root and division have slow paths for zeros and tiny values, which are common in the
    // moments. To avoid them, a tiny square is scaled up and kept above zero, and the division becomes a
    // multiplication by a reciprocal.
    const bool is_tiny = square < 0x1p-64f;
    const float scaled = is_tiny ? __fmaf_rn(square, 0x1p64f, 0x1p-100f) : square;
    const float root = __fmul_rn(__fsqrt_rn(scaled), is_tiny ? 0x1p-32f : 1.f);
    const float spread = __fadd_rn(__fmul_rn(root, root_correction_), options.epsilon);
    return __fsub_rn(__fmul_rn(old, decay_), __fmul_rn(step_size_, __fmul_rn(mean, __frcp_rn(spread))));
  }

  // Rounds by adding 16 random bits and truncating. `index` is the position of x[0] in its tensor. A weight
  // and its two moments take their noise from one hash, which the compiler computes only once.
  template <PkFloat kType, int kCount>
  __device__ __forceinline__ Values<kType, kCount> round(const float (&x)[kCount], Role role,
                                                         int64_t index) const {
    if constexpr (kType != PK_FLOAT_BF16) {
      return Values<kType, kCount>::round(x);
    } else {
      Values<kType, kCount> values;
      uint32_t sums[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const uint32_t bits = hash((uint32_t(index) + i) ^ key_);
        const uint32_t noise = role == Role::kWeight ? bits >> 16
                               : role == Role::kMean ? bits & 0xFFFF
                                                     : bits * kGolden >> 16;
        // A GPU's NaN is 0x7FFFFFFF. The minimum keeps the noise from carrying into its sign bit.
        sums[i] = min(int32_t(__float_as_uint(x[i])), 0x7FFF0000) + noise;
      }
#pragma unroll
      for (int i = 0; i < kCount; i += 2) values.words[i / 2] = __byte_perm(sums[i], sums[i + 1], 0x7632);
      return values;
    }
  }

 private:
  static constexpr uint32_t kGolden = 0x9E3779B9;

  // Returns 1 - (1 - a)(1 - b). If a = 1 - beta^m and b = 1 - beta^n, the result is 1 - beta^(m + n).
  static __device__ __forceinline__ float either(float a, float b) {
    return __fadd_rn(a, __fmul_rn(b, __fsub_rn(1.f, a)));
  }

  // MurmurHash3's finalizer.
  static __device__ __forceinline__ uint32_t hash(uint32_t x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  float decay_, step_size_, root_correction_;
  uint32_t key_;
};

}  // namespace prime_kernels::dense
