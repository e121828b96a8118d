// The 4over6 quantizer of NVFP4. Each block tries two scales, which map its amax to 6 and to 4, and keeps the
// one with the smaller error. docs/numerics.md defines the recipe bit for bit.
#pragma once

#include "quantize/nvfp4_recipe.cuh"

namespace prime_kernels::nvfp4 {

// Computing the two errors exactly as the recipe does costs 16 instructions for each value, but all that
// matters is which error is smaller. So an estimate that costs 11 instructions decides, and the exact errors
// are computed only near a tie. That happens in one block of 1000, unless most values are zero.
template <Role kRole, PkArithmetic kArithmetic>
class FourOverSixQuantizer : public GlobalScale<kRole, kArithmetic, true> {
  using Base = GlobalScale<kRole, kArithmetic, true>;
  using Base::decode_, Base::encode_, Base::with_scale, typename Base::F;

 public:
  static constexpr int kUnroll = 2;
  static constexpr int kOccupancy = 3 - Base::kExact;

  __device__ FourOverSixQuantizer(Maximum maximum, const PkRecipe& recipe)
      : Base(maximum.largest(), recipe.range, recipe.inverse_range),
        range_(recipe.range),
        inverse_range_(recipe.inverse_range),
        squares_(recipe.squares),
        largest_(maximum.largest()),
        moderate_(!maximum.has_nan() && largest_ > 0x1p-32f && largest_ < 0x1p32f) {}

  __device__ __forceinline__ QuantizedBlock quantize(const Block& block, float largest) const {
    if (kArithmetic == PK_PRIME) largest = fmaxf(largest, 0.f);
    const float unrounded = F::mul(encode_, Base::kExact ? F::div(largest, 6.f) : F::mul(largest, kSixth));
    if (__builtin_expect(is_ordinary(unrounded), 1)) {
      const Choice six = with_ordinary_scale(unrounded), four = with_ordinary_scale(F::mul(unrounded, 1.5f));
      const Lead lead = squares_ ? estimate<true>(block, six, four) : estimate<false>(block, six, four);
      if (__builtin_expect(fabsf(lead.of_four) > lead.doubt || four.scale.value == six.scale.value, 1)) {
        return encode_block<F, false>(block, pick(lead.of_four > 0.f, four, six));
      }
    }
    return F::is_zero(largest) ? QuantizedBlock{} : quantize_by_errors(*this, block.opaque(), unrounded);
  }

 private:
  // `of_four` estimates how much smaller the error is with the amax mapped to 4 than with it mapped to 6.
  // `doubt` bounds the error of that estimate.
  struct Lead {
    float of_four, doubt;
  };

  // A block is ordinary if its row or expert has no NaN and an amax between 2^-32 and 2^32, and its own scale
  // is a normal E4M3 number. In such a block, nothing overflows, no value needs `e2m1::saturate`, and
  // flushing subnormals changes no result.
  __device__ bool is_ordinary(float unrounded) const { return moderate_ && unrounded >= e4m3::kLeastNormal; }

  // The slow path, which computes the recipe's exact errors. It is not inlined, so that all of a thread's
  // blocks share one copy of the code.
  static __device__ __noinline__ QuantizedBlock quantize_by_errors(FourOverSixQuantizer self, Block block,
                                                                   float unrounded) {
    const Choice six = self.with_scale(unrounded), four = self.with_scale(F::mul(unrounded, 1.5f));
    const bool four_wins =
        self.is_ordinary(unrounded)
            ? self.error<true>(block, four) < self.error<true>(block, six)
            : self.error<false>(block.opaque(), four) < self.error<false>(block.opaque(), six);
    return encode_block<F, true>(block.opaque(), pick(four_wins, four, six));
  }

  // Selects each field separately. Selecting between whole structs would put both in local memory.
  static __device__ __forceinline__ Choice pick(bool first, Choice a, Choice b) {
    return {{first ? a.scale.byte : b.scale.byte, first ? a.scale.value : b.scale.value},
            first ? a.factor : b.factor};
  }

  __device__ __forceinline__ Choice with_ordinary_scale(float unrounded) const {
    const e4m3::Rounded scale = e4m3::round_normal(unrounded);
    const float combined = F::mul(scale.value, decode_);
    return {scale, Base::kExact ? F::div(1.f, combined) : F::rcp(combined)};
  }

  // Estimates both candidates' errors, and returns their difference. Each value's distance from its code is
  // measured in units of the block's scale, in which the values are below 6.4. That distance is within 15
  // FP32 roundings of the one that the recipe computes. With the roundings of the sums, the two absolute
  // errors are off by at most 2^-12 units together, and the squared errors by 2^-11. `doubt` is twice these
  // bounds.
  template <bool kSquares>
  __device__ __forceinline__ Lead estimate(const Block& block, const Choice& six, const Choice& four) const {
    // As in e2m1::nearest_magnitude, a scaled value is rounded to a code by subtracting it from a large
    // number, `anchor`, whose ulp is the distance between codes. Codes under 2 are all 0.5 apart, so the
    // anchor is made from at least `least_anchor`, which must scale to a value in [1, 2). It scales to 1.875
    // under `six`, and to at least 1.1 under `four`, whose scale is at most 1.7 times as large.
    const float least_anchor = 1.875f * six.scale.value * decode_;
    const auto sum_misses = [&](const Choice& choice) {
      float sum = 0.f;
#pragma unroll
      for (int i = 0; i < kBlock; ++i) {
        const float x = fabsf(block[i]), anchor = __fmul_rn(fmaxf(x, least_anchor), choice.factor * 0x1p22f);
        const float code = __fsub_rn(anchor, __fmaf_rn(x, -choice.factor, anchor));
        const float miss = __fmaf_rn(x, -choice.factor, code);
        sum = kSquares ? __fmaf_rn(miss, miss, sum) : i == 0 ? fabsf(miss) : sum + fabsf(miss);
      }
      return sum;
    };
    const auto unit = [](const Choice& choice) {
      return choice.scale.value * (kSquares ? choice.scale.value : 1.f);
    };
    return {__fmul_rn(sum_misses(six), unit(six)) - __fmul_rn(sum_misses(four), unit(four)),
            unit(four) * (kSquares ? 0x1p-10f : 0x1p-11f)};
  }

  // Computes a candidate's error exactly as the recipe does. A code has the sign of its value, so the
  // difference can be taken between magnitudes.
  template <bool kOrdinary>
  __device__ __forceinline__ float error(const Block& block, const Choice& choice) const {
    // For activations, the recipe restores a value as code * scale * amax / range. An ordinary block avoids
    // the division, and multiplies the code by `head` + `tail`, which is scale * amax / range to twice FP32's
    // precision. The result is the same. The recipe's product is exact, and `range` is 21 or 3 times a power
    // of two, so the quotient is at least 1/42 ulp away from any rounding tie.
    const float numerator = F::mul(choice.scale.value, largest_);
    const float head = F::mul(numerator, inverse_range_);
    const float tail = F::mul(__fmaf_rn(head, -range_, numerator), inverse_range_);
    float sum = 0.f;
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      const float x = block[i];
      const float scaled = F::mul(x, choice.factor);
      const float code = e2m1::nearest_magnitude(kOrdinary ? scaled : e2m1::saturate(scaled));
      float restored;
      if constexpr (kRole == Role::kWeights) {
        restored = F::mul(F::mul(code, choice.scale.value), decode_);
      } else if constexpr (kOrdinary) {
        restored = __fmaf_rn(code, head, F::mul(code, tail));
      } else {
        restored = F::div(F::mul(F::mul(code, choice.scale.value), largest_), range_);
      }
      const float miss = F::sub(restored, fabsf(x));
      sum = F::add(sum, squares_ ? F::mul(miss, miss) : fabsf(miss));
    }
    return sum;
  }

  float range_;
  float inverse_range_;
  bool squares_;
  float largest_;
  bool moderate_;
};

}  // namespace prime_kernels::nvfp4
