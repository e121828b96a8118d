// Finds the amax, or largest magnitude, of a whole tensor. The amax is NaN if any value is NaN.
#pragma once

#include "common/warp.cuh"

namespace prime_kernels {

// One thread's running amax. Magnitudes compare in the same order as their bits, with NaN above Inf. So an
// integer atomicMax can merge the threads' results, in any order.
class Amax {
 public:
  __device__ __forceinline__ void include(float value) { bits_ = max(bits_, __float_as_uint(fabsf(value))); }

  // Merges the warp's amax into `*total`, which must start at zero. The whole warp must call this. If `total`
  // is null, it does nothing.
  __device__ __forceinline__ void add_to(float* total) const {
    if (!total) return;
    constexpr uint32_t kInfinity = 0x7F800000u, kNan = 0x7FFFFFFFu;
    const uint32_t bits = __reduce_max_sync(kWholeWarp, bits_ > kInfinity ? kNan : bits_);
    uint32_t* word = reinterpret_cast<uint32_t*>(total);
    // The total only rises, so a stale read costs at most a needless atomic.
    if (lane_index() == 0 && bits > __ldca(word)) atomicMax(word, bits);
  }

 private:
  uint32_t bits_ = 0;
};

}  // namespace prime_kernels
