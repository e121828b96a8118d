// Expands four-bit weights to E4M3 in registers, for Hopper's FP8 tensor cores. The wide and the narrow GEMM
// share this code, and so give a token the same bits. A is in interleaved FP8 (common/interleaved.cuh).
//
// A block's scale picks a table entry that holds the E4M3 bytes of E2M1's eight magnitudes, and byte permutes
// look the codes up in that entry. The entries hold:
//
//   rounded NVFP4   e4m3(magnitude * scale / 8). The epilogue applies 8 times the global scale
//   MXFP4           e4m3(magnitude * 64 / 2^i), for a block whose scale is 2^i times below the largest of its
//                   span. That is exact up to i = 14. The span's sum is then multiplied by 1 / 64 of that
//                   largest scale
#pragma once

#include "common/byte_table.cuh"
#include "common/mxfp4.cuh"
#include "gemm/mma.cuh"
#include "gemm/scaling.cuh"
#include "gemm/sm90/span.cuh"

namespace prime_kernels::gemm {

// Expands one span of the two columns of weights that a lane works on.
template <PkFormat kFormat>
class Expander {
  static constexpr bool kIsMxfp4 = kFormat == PK_MXFP4;
  static constexpr int kEntries = 256;
  // The largest power of two by which E2M1's 6 stays within E4M3.
  static constexpr float kMxfp4Gain = 64.f;

 public:
  static constexpr int kBlock = kIsMxfp4 ? mxfp4::Codec::kBlock : nvfp4::kBlock;
  // The tiles of scales that one span takes.
  static constexpr int kScaleTiles = mxfp8::kSpan / kBlock / scale_layout::kTileBlocks;
  using Scaling = std::conditional_t<kIsMxfp4, Unscaled, Nvfp4GlobalScales<nvfp4::kRoundingDivisor>>;

  struct Table {
    uint2 entries[kEntries];
  };

  // kThreads threads call this, numbered by `thread`. They must synchronize before any of them expands.
  template <int kThreads>
  static __device__ __forceinline__ void fill(Table& table, int thread) {
    constexpr float kMagnitudes[] = {0.f, .5f, 1.f, 1.5f, 2.f, 3.f, 4.f, 6.f};
#pragma unroll
    for (int first = 0; first < kEntries; first += kThreads) {
      const int entry = first + thread;
      if (kEntries % kThreads && entry >= kEntries) break;
      const float factor = kIsMxfp4 ? kMxfp4Gain * __uint_as_float(max(127 - entry, 0) << 23)
                                    : bf16x2::low(e4m3::to_bf16_pair(entry)) / nvfp4::kRoundingDivisor;
      table.entries[entry] = {e4m3::encode_scaled(kMagnitudes, factor),
                              e4m3::encode_scaled(kMagnitudes + 4, factor)};
    }
  }

  // `scales` points to the first column's word in the span's first tile of scales. `k` is the K that is left
  // from the start of the span, and may be zero or less.
  __device__ __forceinline__ Expander(const Table& table, const uint8_t* scales, int k)
      : table_(shared_address(&table)) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
#pragma unroll
      for (int tile = 0; tile < kScaleTiles; ++tile) {
        keys_[lower][tile] = *reinterpret_cast<const uint32_t*>(
            scales + int(scale_layout::row_offset(8, scale_layout::kTileBlocks)) * lower +
            tile * scale_layout::kTileBytes);
      }
    }
    // Scales past the end of K are padding, which may hold anything.
    if (__builtin_expect(k < mxfp8::kSpan, false)) {
#pragma unroll
      for (int tile = 0; tile < kScaleTiles; ++tile) {
        const int live_bytes = max(k / kBlock - tile * scale_layout::kTileBlocks, 0);
        const uint32_t live = __funnelshift_lc(~0u, 0, 8 * live_bytes);
        keys_[0][tile] &= live, keys_[1][tile] &= live;
      }
    }
    if constexpr (kIsMxfp4) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const uint32_t top = sm90::largest_scale(keys_[lower][0]);
        keys_[lower][0] = top * 0x01010101u - keys_[lower][0];
        factors_[lower] = __fmul_rn(e8m0::decode(top), 1.f / kMxfp4Gain);
      }
    }
  }

  // Expands one K step. `words` are the codes of the two steps around it, as ldmatrix reads them.
  __device__ __forceinline__ void expand(Fragment& fragment, const Fragment& words, int step) const {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint2 entry = entry_of(lower, step),
                  bytes = look_up_bytes(words.pairs[step % 2 * 2 + lower], entry);
      fragment.pairs[lower] = bytes.x, fragment.pairs[2 + lower] = bytes.y;
    }
  }

  // What the sum of one span must be multiplied by, in the lane's first or second column.
  struct Factors {
    float of_columns[2];

    __device__ __forceinline__ float of(float row_factor, int lower) const {
      return kIsMxfp4 ? __fmul_rn(row_factor, of_columns[lower]) : row_factor;
    }
  };

  __device__ Factors factors() const { return {factors_[0], factors_[1]}; }

 private:
  // One dp4a both selects the byte of `keys_` and turns it into the entry's address. In NVFP4, the first two
  // lanes of a quad have the step's first block, and the other two its second.
  __device__ __forceinline__ uint2 entry_of(int lower, int step) const {
    const uint32_t pick = kIsMxfp4 ? uint32_t{sizeof(uint2)} << 8 * step
                                   : uint32_t{sizeof(uint2)} << 8 * (step % 2 * 2 + lane_index() / 2 % 2);
    const uint32_t address = __dp4a(keys_[lower][step * kScaleTiles / kSteps], pick, table_);
    return *static_cast<const uint2*>(__cvta_shared_to_generic(address));
  }

  uint32_t table_;
  // Each block's index in the table, one in each byte.
  uint32_t keys_[2][kScaleTiles];
  float factors_[2] = {};
};

}  // namespace prime_kernels::gemm
