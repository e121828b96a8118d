// Issues wgmma through CuTe's instruction wrappers. One instruction is one K step: 64 x kWidth results, over
// 32 bytes of K. In this file `a` and `b` name the instruction's operands, so a kernel that swaps the
// operands passes the GEMM's B as `a`.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "abi/tensors.h"
#include "gemm/mma.cuh"
#include "gemm/sm90/sync.cuh"
#include "gemm/stage.cuh"

namespace prime_kernels::gemm::sm90::wgmma {

// wgmma's shared-memory descriptor for one K step of an operand that lies in swizzled boxes.
template <Major kMajor>
struct Descriptor {
  uint64_t bits;

  __device__ Descriptor(const uint4* boxes, int step) {
    // The fields are the start address, the stride between boxes, and the stride between runs of 8 rows. All
    // three count 16-byte chunks.
    constexpr uint32_t kSwizzle128 = 1u << 30, kHigh = 8 * kSmemRowChunks | kSwizzle128,
                       kLow = kBoxChunks << 16;
    constexpr int kStepChunks = kMajor == Major::kK ? kStepK / kChunkValues : kStepK * kSmemRowChunks;
    bits = uint64_t{kHigh} << 32 | ((shared_address(boxes) & 0x3FFFF) / 16 + (kLow + step * kStepChunks));
  }
};

namespace detail {

namespace gmma = cute::SM90::GMMA;
using cute::bfloat16_t;

template <int kWidth>
using Shape = cute::Shape<cute::_64, cute::Int<kWidth>, cute::_16>;
template <int kWidth>
using Fp8Shape = cute::Shape<cute::_64, cute::Int<kWidth>, cute::_32>;
template <PkFormat kFormat>
using Fp8 = std::conditional_t<kFormat == PK_E5M2, cute::float_e5m2_t, cute::float_e4m3_t>;
template <Major kMajor>
constexpr gmma::Major kCuteMajor = kMajor == Major::kK ? gmma::Major::K : gmma::Major::MN;

template <Major kB, int... kI>
__device__ __forceinline__ void issue(float* acc, const Fragment& a, Descriptor<kB> b,
                                      std::integer_sequence<int, kI...>) {
  using Op = decltype(gmma::rs_op_selector<bfloat16_t, bfloat16_t, float, Shape<2 * sizeof...(kI)>,
                                           gmma::Major::K, kCuteMajor<kB>>());
  Op::fma(a.pairs[0], a.pairs[1], a.pairs[2], a.pairs[3], b.bits, acc[kI]...);
}

template <Major kA, Major kB, int... kI>
__device__ __forceinline__ void issue(float* acc, Descriptor<kA> a, Descriptor<kB> b,
                                      std::integer_sequence<int, kI...>) {
  using Op = decltype(gmma::ss_op_selector<bfloat16_t, bfloat16_t, float, Shape<2 * sizeof...(kI)>,
                                           kCuteMajor<kA>, kCuteMajor<kB>>());
  Op::fma(a.bits, b.bits, acc[kI]...);
}

template <PkFormat kA, PkFormat kB, int... kI>
__device__ __forceinline__ void issue_fp8(float* acc, Descriptor<Major::kK> a, uint64_t b, bool add,
                                          std::integer_sequence<int, kI...>) {
  using Op = decltype(gmma::ss_op_selector<Fp8<kA>, Fp8<kB>, float, Fp8Shape<2 * sizeof...(kI)>>());
  Op::fma(a.bits, b, acc[kI]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

template <PkFormat kA, PkFormat kB, int... kI>
__device__ __forceinline__ void issue_fp8(float* acc, const Fragment& a, uint64_t b, bool add,
                                          std::integer_sequence<int, kI...>) {
  using Op = decltype(gmma::rs_op_selector<Fp8<kA>, Fp8<kB>, float, Fp8Shape<2 * sizeof...(kI)>>());
  Op::fma(a.pairs[0], a.pairs[1], a.pairs[2], a.pairs[3], b, acc[kI]...,
          add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

}  // namespace detail

// Starts acc += a * b in BF16, asynchronously. `a` is a Fragment or a Descriptor.
//
// kRegisters is the number of registers that a thread has at launch. ptxas refuses an instruction that needs
// more, even if setmaxnreg raises the limit later. Such an instruction is cut in two along N, which changes
// no bit of the result.
template <int kRegisters = 255, int kAccs, class A, Major kB>
__device__ __forceinline__ void issue(float (&acc)[kAccs], const A& a, Descriptor<kB> b) {
  constexpr int kFirst = kAccs + 32 > kRegisters ? kBoxRows : kAccs;
  detail::issue(acc, a, b, std::make_integer_sequence<int, kFirst>{});
  if constexpr (kFirst < kAccs) {
    b.bits += 2 * kBoxChunks;
    detail::issue(acc + kFirst, a, b, std::make_integer_sequence<int, kAccs - kFirst>{});
  }
}

// The counterpart of `issue` for FP8. If `add` is false, the product overwrites the accumulators.
template <PkFormat kA = PK_E4M3, PkFormat kB = PK_E4M3, int kAccs, class A>
__device__ __forceinline__ void issue_fp8(float (&acc)[kAccs], const A& a, Descriptor<Major::kK> b,
                                          bool add) {
  detail::issue_fp8<kA, kB>(acc, a, b.bits, add, std::make_integer_sequence<int, kAccs>{});
}

// Keeps the compiler from moving work on these registers past this point.
__device__ __forceinline__ void pin(float& acc) { cute::warpgroup_fence_operand(acc); }

__device__ __forceinline__ void pin(Fragment& fragment) {
#pragma unroll
  for (uint32_t& pair : fragment.pairs) cute::warpgroup_fence_operand(pair);
}

template <class T, int kCount>
__device__ __forceinline__ void pin(T (&items)[kCount]) {
#pragma unroll
  for (T& item : items) pin(item);
}

__device__ __forceinline__ void begin_batch() { cute::warpgroup_arrive(); }

__device__ __forceinline__ void commit_batch() { cute::warpgroup_commit_batch(); }

template <int kPendingBatches>
__device__ __forceinline__ void wait() {
  cute::warpgroup_wait<kPendingBatches>();
}

}  // namespace prime_kernels::gemm::sm90::wgmma
