// Loads, stores and converts a few consecutive values of any floating-point type.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "abi/tensors.h"
#include "prime_kernels/e4m3.cuh"
#include "prime_kernels/e5m2.cuh"

namespace prime_kernels {

template <PkFloat kType>
constexpr int kFloatBytes = kType == PK_FLOAT_FP32                             ? 4
                            : kType == PK_FLOAT_BF16 || kType == PK_FLOAT_FP16 ? 2
                                                                               : 1;

// Calls `body` with `type` as its template argument. It does nothing if `type` is not one of kTypes.
template <PkFloat... kTypes, class Body>
__device__ __forceinline__ void with_float(PkFloat type, Body body) {
  ((type == kTypes ? body.template operator()<kTypes>() : void()), ...);
}

#define PK_WIDE_FLOATS PK_FLOAT_BF16, PK_FLOAT_FP16, PK_FLOAT_FP32
#define PK_ALL_FLOATS PK_WIDE_FLOATS, PK_FLOAT_E4M3, PK_FLOAT_E5M2

// kCount consecutive values of a tensor, packed in registers as they are in memory.
template <PkFloat kType, int kCount>
struct alignas(std::min(kCount* kFloatBytes<kType>, 16)) Values {
  static constexpr int kBytes = kFloatBytes<kType>, kWordValues = 4 / kBytes;
  using Bits = std::conditional_t<kBytes == 4, uint32_t, std::conditional_t<kBytes == 2, uint16_t, uint8_t>>;

  uint32_t words[kCount / kWordValues];

  // Loads the values that start at element `index` of a tensor. The address must be aligned for this struct.
  static __device__ __forceinline__ Values load(const void* tensor, int64_t index) {
    return *reinterpret_cast<const Values*>(static_cast<const Bits*>(tensor) + index);
  }

  // Loads one element at a time from a tensor that has `end` elements. Values past the end are zero.
  static __device__ __forceinline__ Values load_before(const void* tensor, int64_t index, int64_t end) {
    Values values{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (index + i < end)
        values.words[i / kWordValues] |= uint32_t(static_cast<const Bits*>(tensor)[index + i]) << shift(i);
    }
    return values;
  }

  __device__ __forceinline__ void store(void* tensor, int64_t index) const {
    *reinterpret_cast<Values*>(static_cast<Bits*>(tensor) + index) = *this;
  }

  __device__ __forceinline__ void store_before(void* tensor, int64_t index, int64_t end) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (index + i < end) static_cast<Bits*>(tensor)[index + i] = words[i / kWordValues] >> shift(i);
    }
  }

  // Rounds to nearest even. The FP8 types saturate.
  static __device__ __forceinline__ Values round(const float (&x)[kCount]) {
    Values values{};
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      uint32_t& word = values.words[i / kWordValues];
      if constexpr (kType == PK_FLOAT_FP32) {
        word = __float_as_uint(x[i]), values.words[i + 1] = __float_as_uint(x[i + 1]);
      } else if constexpr (kType == PK_FLOAT_BF16) {
        word = bf16x2::pack(x[i], x[i + 1]);
      } else if constexpr (kType == PK_FLOAT_FP16) {
        reinterpret_cast<__half2&>(word) = __floats2half2_rn(x[i], x[i + 1]);
      } else {
        word |=
            (kType == PK_FLOAT_E4M3 ? e4m3::encode_pair(x[i], x[i + 1]) : e5m2::encode_pair(x[i], x[i + 1]))
            << shift(i);
      }
    }
    return values;
  }

  __device__ __forceinline__ float operator[](int i) const {
    const uint32_t word = words[i / kWordValues], bytes = word >> shift(i & ~1);
    if constexpr (kType == PK_FLOAT_FP32) return __uint_as_float(word);
    if constexpr (kType == PK_FLOAT_FP16) return __half2float(__ushort_as_half(word >> shift(i)));
    const uint32_t pair = kType == PK_FLOAT_BF16   ? word
                          : kType == PK_FLOAT_E4M3 ? e4m3::to_bf16_pair(bytes)
                                                   : e5m2::to_bf16_pair(bytes);
    return i % 2 == 0 ? bf16x2::low(pair) : bf16x2::high(pair);
  }

 private:
  static __device__ constexpr int shift(int i) { return i % kWordValues * kBytes * 8; }
};

// Loads one value of a BF16, FP16 or FP32 tensor.
__device__ __forceinline__ float load_value(const PkValues& tensor, int64_t index) {
  if (tensor.type == PK_FLOAT_FP32) return __ldg(static_cast<const float*>(tensor.data) + index);
  const uint16_t bits = __ldg(static_cast<const uint16_t*>(tensor.data) + index);
  return tensor.type == PK_FLOAT_BF16 ? bf16x2::low(bits) : __half2float(__ushort_as_half(bits));
}

}  // namespace prime_kernels
