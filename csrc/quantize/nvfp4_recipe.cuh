// The plain NVFP4 quantizer, and the parts that 4over6 and the scale search share with it. The code follows
// docs/numerics.md operation by operation. src/format/nvfp4.rs does the same on the CPU.
#pragma once

#include <cfloat>

#include "common/nvfp4.cuh"
#include "quantize/nvfp4_blocks.cuh"

namespace prime_kernels::nvfp4 {

// Single FP32 operations that the compiler can neither fuse nor reorder. kFlush flushes subnormals to zero,
// which `rcp` does in any case.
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

constexpr float kPlainRange = 6.f * 448.f;
constexpr float kSixth = 1.f / 6.f;

// A block scale, and the factor by which the block's values are multiplied before they are rounded to codes.
struct Choice {
  e4m3::Rounded scale;
  float factor;
};

template <class F, bool kSaturate, class Values>
__device__ __forceinline__ QuantizedBlock encode_block(const Values& values, const Choice& choice) {
  float scaled[kBlock];
#pragma unroll
  for (int i = 0; i < kBlock; ++i) {
    scaled[i] = F::mul(values[i], choice.factor);
    if (kSaturate) scaled[i] = e2m1::saturate(scaled[i]);
  }
  return {{e2m1::encode(scaled), e2m1::encode(scaled + kBlock / 2)}, choice.scale.byte};
}

// The global scale of one row of activations, or of one expert's weights, and the two factors that follow
// from it: `encode_` scales values for encoding, and `decode_` scales them back. In docs/numerics.md,
// `global_`, `encode_` and `decode_` are g, E and D.
template <Role kRole, PkArithmetic kArithmetic, bool kFourOverSix>
class GlobalScale {
 public:
  __device__ float global_scale() const { return global_; }

 protected:
  using F = Fp32<kArithmetic != PK_PRIME>;
  static constexpr bool kExact = kArithmetic == PK_FLASHINFER_EXACT;
  static constexpr bool kPrimePlain = kArithmetic == PK_PRIME && !kFourOverSix;

  __device__ GlobalScale(float largest, float range, float inverse_range) {
    if constexpr (kPrimePlain) {
      global_ = F::div(largest, range);
      encode_ = F::rcp(F::mul(6.f, global_));
      decode_ = global_;
    } else if constexpr (kRole == Role::kWeights) {
      encode_ = F::div(range, fmaxf(largest, 1e-8f));
      global_ = F::div(1.f, encode_);
      decode_ = kExact ? global_ : F::rcp(encode_);
    } else if constexpr (kExact) {
      const bool empty = kFourOverSix && F::is_zero(largest);
      const float encode = fminf(F::div(range, largest), FLT_MAX);
      encode_ = empty ? 0.f : encode == 0.f ? 1.f : encode;
      decode_ = F::div(1.f, encode_);
      global_ = empty ? 0.f : decode_;
    } else if constexpr (kArithmetic == PK_PRIME) {
      global_ = F::mul(largest, inverse_range);
      encode_ = F::rcp(global_);
      decode_ = global_;
    } else {
      global_ = F::mul(largest, inverse_range);
      // Besides handling zero, this select keeps ptxas from cancelling the two reciprocals, which would
      // change bits.
      encode_ = global_ == 0.f ? 0.f : F::rcp(global_);
      decode_ = F::rcp(encode_);
    }
  }

  __device__ __forceinline__ Choice with_scale(float unrounded) const {
    const e4m3::Rounded scale = e4m3::round_magnitude(unrounded);
    const float combined = F::mul(scale.value, decode_);
    return {scale, kExact ? fminf(F::div(1.f, combined), FLT_MAX) : F::rcp(combined)};
  }

  float global_;
  float encode_;
  float decode_;
};

// A quantizer serves one row of activations, or one expert's weights. The other NVFP4 quantizers have the
// same interface as this one. `quantize` takes a block and the block's amax, which must skip NaN unless the
// whole block is NaN.
template <Role kRole, PkArithmetic kArithmetic>
class PlainQuantizer : public GlobalScale<kRole, kArithmetic, false> {
  using Base = GlobalScale<kRole, kArithmetic, false>;
  using Base::encode_, Base::global_, Base::with_scale, typename Base::F;

 public:
  // How far to unroll the loop over a thread's blocks. A quantizer with more code must unroll less, to fit in
  // the instruction cache.
  static constexpr int kUnroll = kHeld;
  // The number of thread blocks that can share an SM's registers without spilling.
  static constexpr int kOccupancy = 4 - Base::kExact;

  __device__ explicit PlainQuantizer(Maximum maximum, const PkRecipe& = {})
      : Base(maximum.largest(), kPlainRange, 1.f / kPlainRange), has_nan_(maximum.has_nan()) {}

  __device__ __forceinline__ QuantizedBlock quantize(const Block& block, float largest) const {
    if (kArithmetic == PK_PRIME) largest = fmaxf(largest, 0.f);
    const Choice choice = choose(largest);
    // Saturation is rare. It takes a subnormal block scale, a value that is not finite, or a value above a
    // bound that stood in for the row's amax (see moe/bounded.cuh).
    const bool saturates = has_nan_ || !(F::mul(largest, choice.factor) < e2m1::kRoundingLimit);
    return __builtin_expect(saturates, 0) ? encode_block<F, true>(block.opaque(), choice)
                                          : encode_block<F, false>(block, choice);
  }

 private:
  __device__ __forceinline__ Choice choose(float largest) const {
    if constexpr (Base::kExact) {
      return F::is_zero(largest) ? Choice{} : with_scale(F::mul(largest, F::mul(encode_, kSixth)));
    } else if constexpr (Base::kPrimePlain) {
      const Choice choice = with_scale(global_ > 0.f && largest > 0.f ? F::mul(largest, encode_) : 0.f);
      return {choice.scale, F::mul(choice.scale.value, global_) > 0.f ? choice.factor : 0.f};
    } else {
      const Choice choice = with_scale(F::mul(encode_, F::mul(largest, kSixth)));
      return {choice.scale, choice.scale.byte == 0 ? 0.f : choice.factor};
    }
  }

  bool has_nan_;
};

}  // namespace prime_kernels::nvfp4
