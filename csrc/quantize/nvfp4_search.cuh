// The scale search of NVFP4. Each block of a weight tries seven scales, and keeps the one with the smallest
// squared error. docs/numerics.md defines the recipe bit for bit.
#pragma once

#include "quantize/nvfp4_recipe.cuh"

namespace prime_kernels::nvfp4 {

// With kRounds, the error is that of rounded NVFP4 (see nvfp4::rounded).
template <bool kRounds>
class SearchQuantizer {
  using F = Fp32<false>;

 public:
  static constexpr int kUnroll = 1;
  static constexpr int kOccupancy = 3;

  __device__ SearchQuantizer(Maximum maximum, const PkRecipe&)
      : encode_(F::div(kPlainRange, fmaxf(maximum.largest(), 1e-8f))) {}

  __device__ float global_scale() const { return F::div(1.f, encode_); }

  __device__ __forceinline__ QuantizedBlock quantize(const Block& block, float largest) const {
    if (!(largest > 0.f)) return {};
    float values[kBlock];
#pragma unroll
    for (int i = 0; i < kBlock; ++i) values[i] = F::mul(block[i], encode_);
    const int plain = e4m3::round_magnitude(F::mul(encode_, F::mul(largest, kSixth))).byte;
    Choice best = candidate(plain);
    float least = error(values, best, true);
#pragma unroll
    for (const int step : {-1, 1, 3, 4, 5, 6}) {
      const Choice choice = candidate(plain + step);
      const float candidate_error = error(values, choice, step < 0);
      if (candidate_error < least) best = choice, least = candidate_error;
    }
    return encode_block<F, true>(values, best);
  }

 private:
  static __device__ __forceinline__ Choice candidate(int unclamped) {
    const uint32_t byte = min(max(unclamped, 1), int(e4m3::kNan) - 1);
    // Shifted so that its exponent lies in FP32's lowest exponent bits, a byte reads as its value times
    // 2^-120. This holds for subnormals too.
    const float scale = F::mul(__uint_as_float(byte << 20), 0x1p120f);
    return {{byte, scale}, __frcp_rn(scale)};
  }

  // Returns a candidate's squared error. No value saturates under a scale that is larger than the plain one,
  // so those candidates pass false for `saturates` and skip the clamp.
  static __device__ __forceinline__ float error(const float (&values)[kBlock], const Choice& choice,
                                                bool saturates) {
    float sum = 0.f;
#pragma unroll
    for (const float value : values) {
      const float scaled = F::mul(value, choice.factor);
      const float code = e2m1::nearest_magnitude(saturates ? fminf(fabsf(scaled), 6.f) : scaled);
      // A code times a scale is exact, so this FMA gives the same bits as the recipe's two operations.
      const float miss =
          kRounds
              ? __fmaf_rn(e4m3::round_magnitude(F::mul(code, choice.scale.value / kRoundingDivisor)).value,
                          kRoundingDivisor, -fabsf(value))
              : __fmaf_rn(code, choice.scale.value, -fabsf(value));
      sum = F::add(sum, F::mul(miss, miss));
    }
    return sum;
  }

  float encode_;
};

}  // namespace prime_kernels::nvfp4
