// The NVFP4 recipes, operation by operation as docs/numerics.md gives them. src/format/nvfp4.rs does the same
// on the CPU.
#pragma once

#include <cfloat>

#include "common/launch.cuh"
#include "common/nvfp4.cuh"
#include "quantize/nvfp4_blocks.cuh"

namespace prime_kernels::nvfp4 {

// Single FP32 operations that the compiler can neither fuse nor reorder.
template <bool kFlush>
struct Fp32 {
#define PK_FP32_OPERATION(name, instruction)                                      \
  static __device__ __forceinline__ float name(float a, float b) {                \
    float result;                                                                 \
    if constexpr (kFlush) {                                                       \
      asm(instruction ".rn.ftz.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b)); \
    } else {                                                                      \
      asm(instruction ".rn.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));     \
    }                                                                             \
    return result;                                                                \
  }
  PK_FP32_OPERATION(add, "add")
  PK_FP32_OPERATION(sub, "sub")
  PK_FP32_OPERATION(mul, "mul")
  PK_FP32_OPERATION(div, "div")
#undef PK_FP32_OPERATION

  static __device__ __forceinline__ float rcp(float x) {
    float result;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
  }

  static __device__ __forceinline__ bool is_zero(float x) { return kFlush ? fabsf(x) < FLT_MIN : x == 0.f; }
};

struct QuantizedBlock {
  uint2 codes;
  uint32_t scale;
};

enum class Role { kActivations, kWeights };

// Quantizes the blocks of one row of activations, or of one expert's weights.
template <Role kRole, PkArithmetic kArithmetic, bool kFourOverSix>
class Quantizer {
 public:
  // 4over6 is bound by arithmetic, and its code outgrows the instruction cache if it is unrolled.
  static constexpr bool kIsHeavy = kFourOverSix;
  // The thread blocks that share a multiprocessor's registers without spilling.
  static constexpr int kOccupancy = 4 - kFourOverSix - (kArithmetic == PK_FLASHINFER_EXACT);

  __device__ explicit Quantizer(Maximum maximum) : largest_(maximum.largest()), has_nan_(maximum.has_nan()) {
    const float largest = largest_;
    if constexpr (kPrimePlain) {
      global_ = F::div(largest, kRange);
      encode_ = F::rcp(F::mul(6.f, global_));
      decode_ = global_;
    } else if constexpr (kRole == Role::kWeights) {
      encode_ = F::div(kRange, fmaxf(largest, 1e-8f));
      global_ = F::div(1.f, encode_);
      decode_ = kExact ? global_ : F::rcp(encode_);
    } else if constexpr (kExact) {
      const bool empty = kFourOverSix && F::is_zero(largest);
      const float encode = fminf(F::div(kRange, largest), FLT_MAX);
      encode_ = empty ? 0.f : encode == 0.f ? 1.f : encode;
      decode_ = F::div(1.f, encode_);
      global_ = empty ? 0.f : decode_;
    } else if constexpr (kArithmetic == PK_PRIME) {
      global_ = F::mul(largest, 1.f / kRange);
      encode_ = F::rcp(global_);
      decode_ = global_;
    } else {
      global_ = F::mul(largest, 1.f / kRange);
      // The select also keeps ptxas from cancelling the two reciprocals.
      encode_ = global_ == 0.f ? 0.f : F::rcp(global_);
      decode_ = F::rcp(encode_);
    }
  }

  __device__ float global_scale() const { return global_; }

  // `largest` skips NaN, and is NaN only if the whole block is.
  __device__ __forceinline__ QuantizedBlock quantize(const Block& block, float largest) const {
    if (kArithmetic == PK_PRIME) largest = fmaxf(largest, 0.f);
    Choice choice;
    if constexpr (kFourOverSix) {
      if (F::is_zero(largest)) return {};
      choice = choose_four_or_six(block, largest);
    } else {
      choice = choose_plain(largest);
    }
    const uint2 codes = __builtin_expect(saturates(largest, choice), 0)
                            ? encode<true>(block.opaque(), choice.factor)
                            : encode<false>(block, choice.factor);
    return {codes, choice.scale.byte};
  }

 private:
  using F = Fp32<kArithmetic != PK_PRIME>;
  static constexpr bool kExact = kArithmetic == PK_FLASHINFER_EXACT;
  static constexpr bool kPrimePlain = kArithmetic == PK_PRIME && !kFourOverSix;
  static constexpr float kRange = 6.f * 448.f;
  static constexpr float kSixth = 1.f / 6.f;

  struct Choice {
    e4m3::Rounded scale;
    float factor;
  };

  // Rare: it takes a subnormal block scale, or a value that is not finite.
  __device__ __forceinline__ bool saturates(float largest, const Choice& choice) const {
    return has_nan_ || !(F::mul(largest, choice.factor) < e2m1::kRoundingLimit);
  }

  __device__ __forceinline__ Choice with_scale(float unrounded) const {
    const e4m3::Rounded scale = e4m3::round_magnitude(unrounded);
    const float combined = F::mul(scale.value, decode_);
    return {scale, kExact ? fminf(F::div(1.f, combined), FLT_MAX) : F::rcp(combined)};
  }

  __device__ __forceinline__ Choice choose_plain(float largest) const {
    if constexpr (kExact) {
      return F::is_zero(largest) ? Choice{} : with_scale(F::mul(largest, F::mul(encode_, kSixth)));
    } else if constexpr (kPrimePlain) {
      const Choice choice = with_scale(global_ > 0.f && largest > 0.f ? F::mul(largest, encode_) : 0.f);
      return {choice.scale, F::mul(choice.scale.value, global_) > 0.f ? choice.factor : 0.f};
    } else {
      const Choice choice = with_scale(F::mul(encode_, F::mul(largest, kSixth)));
      return {choice.scale, choice.scale.byte == 0 ? 0.f : choice.factor};
    }
  }

  __device__ __forceinline__ Choice choose_four_or_six(const Block& block, float largest) const {
    const float unrounded = F::mul(encode_, kExact ? F::div(largest, 6.f) : F::mul(largest, kSixth));
    const Choice six = with_scale(unrounded), four = with_scale(F::mul(unrounded, 1.5f));
    const bool moderate = kRole == Role::kWeights || (largest_ > 0x1p-64f && largest_ < 0x1p64f);
    const bool ordinary = moderate && !saturates(largest, six) && !saturates(largest, four);
    const bool four_wins = __builtin_expect(ordinary, 1)
                               ? error<true>(block, four) < error<true>(block, six)
                               : error<false>(block.opaque(), four) < error<false>(block.opaque(), six);
    return four_wins ? four : six;
  }

  // A code has its element's sign, so the error can be taken between magnitudes.
  template <bool kOrdinary>
  __device__ __forceinline__ float error(const Block& block, const Choice& choice) const {
    // Activations divide code * scale * largest by 2688. Far from overflow and underflow that product is
    // exact, and the quotient is exact or at least 1/42 ulp from a tie, so a two-term factor rounds alike.
    const float numerator = F::mul(choice.scale.value, largest_);
    const float head = F::mul(numerator, 1.f / kRange);
    const float tail = F::mul(__fmaf_rn(head, -kRange, numerator), 1.f / kRange);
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
        restored = F::div(F::mul(F::mul(code, choice.scale.value), largest_), kRange);
      }
      sum = F::add(sum, fabsf(F::sub(restored, fabsf(x))));
    }
    return sum;
  }

  template <bool kSaturate>
  static __device__ __forceinline__ uint2 encode(const Block& block, float factor) {
    float scaled[kBlock];
#pragma unroll
    for (int i = 0; i < kBlock; ++i) {
      scaled[i] = F::mul(block[i], factor);
      if (kSaturate) scaled[i] = e2m1::saturate(scaled[i]);
    }
    return {e2m1::encode(scaled), e2m1::encode(scaled + kBlock / 2)};
  }

  float largest_;
  bool has_nan_;
  float global_;
  float encode_;
  float decode_;
};

template <class T>
struct Tag {
  using Type = T;
};

// Calls `body` with a Tag of the Quantizer that `recipe` names.
template <Role kRole, class Body>
cudaError_t with_quantizer(PkRecipe recipe, Body body) {
  return dispatch<PK_FLASHINFER, PK_FLASHINFER_EXACT, PK_PRIME>(
      recipe.arithmetic, [&]<PkArithmetic kArithmetic>() {
        return recipe.four_over_six ? body(Tag<Quantizer<kRole, kArithmetic, true>>{})
                                    : body(Tag<Quantizer<kRole, kArithmetic, false>>{});
      });
}

}  // namespace prime_kernels::nvfp4
