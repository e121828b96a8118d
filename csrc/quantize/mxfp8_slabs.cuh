// Quantizes to MXFP8 with a whole block of 32 values in each lane. Large operands need this layout: with
// fewer values in a lane, quantizing is bound by instruction issue. Four neighbouring lanes hold a span, and
// four warps hold a slab (common/mxfp8.cuh defines both). All lanes of a warp must call each function.
#pragma once

#include "quantize/mxfp8_blocks.cuh"

namespace prime_kernels::mxfp8 {

// A chunk is eight 16-bit values, which is 16 bytes.
constexpr int kBlockPairs = kBlock / 2, kBlockChunks = kBlock / 8, kSpanChunks = kSpan / 8;
constexpr int kSlabThreads = kSlabRows * kSpanBlocks;

// The number of thread blocks of 256 threads that share an SM's registers. Four blocks leave 64 registers for
// a thread, with which the code for Blackwell (not run on the chip) would spill.
#if __CUDA_ARCH__ >= 1000
constexpr int kResidentBlocks = 2;
#else
constexpr int kResidentBlocks = 4;
#endif

// Returns which of its span's four blocks this lane holds.
__device__ __forceinline__ int own_block() { return lane_index() % kSpanBlocks; }

// Returns where a chunk is stored among the 16 chunks of its span in shared memory. With this swizzle,
// neither `read_row` nor `read_column` has a bank conflict. A chunk stays within its half of the span.
__device__ __forceinline__ int swizzled_chunk(int row, int chunk) {
  return chunk ^ chunk / 8 * 2 ^ (row / kBlock % kSpanBlocks * 2 + row % 2);
}

// Reads four 8 x 8 matrices of 16-bit values, and transposes each. Every lane passes the address of one row.
__device__ __forceinline__ uint4 load_transposed(const uint4* row) {
  uint4 pairs;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
               : "r"(shared_address(row))
               : "memory");
  return pairs;
}

// A lane's block of 32 values, in BF16 or FP16. The methods take a function `at(row, swizzled_chunk)`, which
// returns the address of a chunk in shared memory.
struct Block {
  uint32_t pairs[kBlockPairs];

  __device__ __forceinline__ uint4 chunk(int i) const {
    return {pairs[4 * i], pairs[4 * i + 1], pairs[4 * i + 2], pairs[4 * i + 3]};
  }

  __device__ __forceinline__ void set_chunk(int i, uint4 bits) {
    pairs[4 * i] = bits.x, pairs[4 * i + 1] = bits.y, pairs[4 * i + 2] = bits.z, pairs[4 * i + 3] = bits.w;
  }

  template <class At>
  __device__ __forceinline__ void read_row(int row, At at) {
#pragma unroll
    for (int i = 0; i < kBlockChunks; ++i)
      set_chunk(i, *at(row, swizzled_chunk(row, own_block() * kBlockChunks) ^ i));
  }

  template <class At>
  __device__ __forceinline__ void write_row(int row, At at) const {
#pragma unroll
    for (int i = 0; i < kBlockChunks; ++i)
      *at(row, swizzled_chunk(row, own_block() * kBlockChunks) ^ i) = chunk(i);
  }

  // Reads the lane's block of a column that is 128 rows tall. A warp reads the eight columns of one chunk
  // together, with a transposing ldmatrix. Each 8 x 8 matrix is made of two rows from each of the four
  // blocks.
  template <class At>
  __device__ __forceinline__ void read_column(int column, At at) {
    const int lane = lane_index(), row = lane % 8 / 2 * kBlock + lane / 8 * 2 + lane % 2;
#pragma unroll
    for (int i = 0; i < kBlockChunks; ++i)
      set_chunk(i, load_transposed(at(row + 8 * i, swizzled_chunk(row, column / 8))));
  }
};

// The 32 codes of a block, and its scale byte.
struct BlockCodes {
  uint32_t words[kBlock / 4];
  uint32_t scale;

  // Joins two pairs of codes into a word. A byte permute would first need each half widened to 32 bits.
  static __device__ __forceinline__ uint32_t joined(uint16_t first, uint16_t second) {
    uint32_t word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(first), "h"(second));
    return word;
  }

  // Two neighbouring lanes store their two blocks at `target`, or only the first `blocks` of them. The lanes
  // trade halves first, so that each store instruction fills whole 32-byte sectors.
  __device__ __forceinline__ void store(uint8_t* target, int blocks) const {
    const bool is_odd = lane_index() % 2;
    uint32_t first[4], second[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, is_odd ? words[i] : words[4 + i], 1);
      first[i] = is_odd ? traded : words[i], second[i] = is_odd ? words[4 + i] : traded;
    }
    uint4* chunks = reinterpret_cast<uint4*>(target) + is_odd;
    if (blocks > 0) chunks[0] = {first[0], first[1], first[2], first[3]};
    if (blocks > 1) chunks[2] = {second[0], second[1], second[2], second[3]};
  }
};

// Finds the largest scale of a slab, ignoring NaN. Each team, which is the four warps that hold a slab, has
// one of these objects in shared memory.
class SlabTop {
 public:
  // The whole team must call this. `team` is 0 or 1. `turn` must alternate between even and odd, so that a
  // call does not overwrite the values that a slower warp is still reading from the call before.
  __device__ __forceinline__ uint32_t find(uint32_t scale, int team, int turn) {
    uint4& tops = of_warps_[turn % 2];
    const uint32_t warp_top = __reduce_max_sync(kWholeWarp, scale == e8m0::kNan ? 0 : scale);
    if (lane_index() == 0) (&tops.x)[threadIdx.x / kWarpSize % 4] = warp_top;
    // The barrier's number must be a constant. If it were in a register, the kernel would reserve all 16
    // barriers.
    if (team == 0) {
      asm volatile("bar.sync 3, %0;" ::"n"(kSlabThreads) : "memory");
    } else {
      asm volatile("bar.sync 4, %0;" ::"n"(kSlabThreads) : "memory");
    }
    const uint4 all = tops;
    return max(max(all.x, all.y), max(all.z, all.w));
  }

 private:
  uint4 of_warps_[2];
};

// Quantizes a lane's block under the block's own scale. The methods then return the codes rebased in one of
// several ways.
class BlockQuantizer {
 public:
  __device__ __forceinline__ BlockQuantizer(const Block& block, bool inf_is_nan) {
    scale_ =
        block_scale(__float_as_uint(bf16x2::largest_magnitude<bf16x2::Nan::kKeep>(block.pairs)), inf_is_nan);
    // The BF16 product is exact unless it is far below the smallest code, so there is no double rounding.
    const uint32_t factor = __byte_perm(__float_as_uint(e8m0::encode_factor(scale_)), 0, 0x3232);
#pragma unroll
    for (int i = 0; i < kBlockPairs; ++i) {
      const uint32_t scaled = bf16x2::multiply(block.pairs[i], factor);
      codes_[i] = e4m3::encode_pair(bf16x2::low(scaled), bf16x2::high(scaled));
    }
  }

  __device__ uint32_t scale() const { return scale_; }

  // Rebases the block as PK_REBASE_ALWAYS does, given that its span's largest scale is `top`.
  __device__ __forceinline__ BlockCodes under(uint32_t top) const {
    BlockCodes result;
    lower(result, top == e8m0::kNan ? scale_ : top);
    return result;
  }

  // Rebases the block to its span's largest scale, if `mode` allows.
  __device__ __forceinline__ BlockCodes in_span(PkRebase mode) const {
    if (mode == PK_REBASE_NEVER) return plain();
    const uint32_t top = largest_among_lanes<kSpanBlocks>(scale_);
    if (mode == PK_REBASE_ALWAYS) return under(top);
    BlockCodes result;
    return any_in_span(!lower(result, top) || top == e8m0::kNan) ? plain() : result;
  }

  // Rebases the block to `top`, its slab's largest scale, if its span joins the slab (common/mxfp8.cuh gives
  // the conditions). Otherwise it does what `in_span` does. `live` is false for a block of padding, which may
  // get any scale.
  //
  // With PK_REBASE_LOSSLESS, only the blocks that need no rounding move to `top`. At least one block moves,
  // so `top` becomes the span's largest scale. The GEMM later rebases the other blocks to that scale, and so
  // multiplies the same codes as PK_REBASE_ALWAYS would have written.
  __device__ __forceinline__ BlockCodes in_slab(uint32_t top, bool live, PkRebase mode) const {
    const uint32_t span_top = largest_among_lanes<kSpanBlocks>(scale_);
    BlockCodes result;
    const bool is_exact = lower(result, top) && live;
    const bool joins = any_in_span(is_exact) && (span_top == 0 || top - span_top <= kSlabReach);
    const bool moves = joins && (mode == PK_REBASE_ALWAYS || is_exact);
    if (__builtin_expect(__all_sync(kWholeWarp, moves || !live), true)) return result;
    if (!moves) result = plain();
    if (__all_sync(kWholeWarp, joins || !live)) return result;
    const BlockCodes alone = in_span(mode);
    return joins ? result : alone;
  }

 private:
  static __device__ __forceinline__ bool any_in_span(bool condition) {
    return __ballot_sync(kWholeWarp, condition) >> (lane_index() & -kSpanBlocks) & 0xF;
  }

  __device__ __forceinline__ BlockCodes plain() const {
    BlockCodes result{.scale = scale_};
#pragma unroll
    for (int i = 0; i < kBlockPairs; i += 2)
      result.words[i / 2] = BlockCodes::joined(codes_[i], codes_[i + 1]);
    return result;
  }

  // Writes the block's codes under the larger `scale` to `result`. Returns whether no code was rounded. A
  // block that is not all zeros also counts as rounded after more than kMostExactHalvings.
  __device__ __forceinline__ bool lower(BlockCodes& result, uint32_t scale) const {
    const uint32_t times = min(scale - scale_, e4m3::kMostHalvings);
    uint32_t lost = 0;
#pragma unroll
    for (int i = 0; i < kBlockPairs; i += 2) {
      const uint32_t first = e4m3::halve_pair(codes_[i], times),
                     second = e4m3::halve_pair(codes_[i + 1], times);
      result.words[i / 2] = BlockCodes::joined(first, second);
      lost |= difference(codes_[i], times, first) | difference(codes_[i + 1], times, second);
    }
    result.scale = scale;
    return scale_ == 0 || (lost == 0 && times <= kMostExactHalvings);
  }

  // Returns zero if `halved` holds exactly the values of `codes` divided by 2^times. `halve_pair` computes
  // the same product, and the compiler reuses it.
  static __device__ __forceinline__ uint32_t difference(uint32_t codes, uint32_t times, uint32_t halved) {
#if __CUDA_ARCH__ >= 890
    const __half2 wanted =
        __hmul2_rn(e4m3::to_half_pair(codes), __float2half2_rn(__uint_as_float((127 - times) << 23)));
    const __half2 got = e4m3::to_half_pair(halved);
    return reinterpret_cast<const uint32_t&>(wanted) ^ reinterpret_cast<const uint32_t&>(got);
#else
    return bf16x2::multiply(e4m3::to_bf16_pair(codes), bf16x2::power_of_two(-int(times))) ^
           e4m3::to_bf16_pair(halved);
#endif
  }

  uint32_t scale_;
  // Each element holds two codes under the block's own scale, `scale_`.
  uint32_t codes_[kBlockPairs];
};

// The destination of up to 128 spans, one from each row, whose scales form one scale tile. `pitch` is the
// number of bytes from one row of codes to the next.
struct SpanTarget {
  uint8_t* codes;
  uint8_t* scales;
  int pitch;

  // Stores the codes of the span's first `blocks` blocks. Each lane passes its own block.
  __device__ __forceinline__ void store_codes(int row, const BlockCodes& block,
                                              int blocks = kSpanBlocks) const {
    const int first = own_block() & ~1;
    block.store(codes + int64_t(row) * pitch + first * kBlock, blocks - first);
  }

  __device__ __forceinline__ void store_scale(int row, uint32_t scale) const {
    scales[int(scale_layout::row_offset(row, kSpanBlocks)) + own_block()] = scale;
  }
};

}  // namespace prime_kernels::mxfp8
