// Quantizing much of an operand to MXFP8, which is bound by instruction issue unless a lane has a whole
// block. Four neighbouring lanes then have a span, and four warps a slab. All lanes of a warp call each
// function.
#pragma once

#include "quantize/mxfp8_blocks.cuh"

namespace prime_kernels::mxfp8 {

constexpr int kBlockPairs = kBlock / 2, kBlockChunks = kBlock / 8, kSpanChunks = kSpan / 8;
constexpr int kSlabThreads = kSlabRows * kSpanBlocks;

// How many thread blocks of 256 a multiprocessor has registers for. Blackwell's code spills with 64 a thread.
#if __CUDA_ARCH__ >= 1000
constexpr int kResidentBlocks = 2;
#else
constexpr int kResidentBlocks = 4;
#endif

// The lane's block of its span.
__device__ __forceinline__ int own_block() { return lane_index() % kSpanBlocks; }

// Where a chunk of eight values lies among a span's BF16 chunks in shared memory. Neither `read_row` nor
// `read_column` then has a bank conflict. The chunk stays in its half of the span.
__device__ __forceinline__ int swizzled_chunk(int row, int chunk) {
  return chunk ^ chunk / 8 * 2 ^ (row / kBlock % kSpanBlocks * 2 + row % 2);
}

// 32 values of 16 bits. `at(row, swizzled_chunk)` gives an address in shared memory.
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

  // From 128 rows. A warp takes the eight columns of one chunk. Each of ldmatrix's matrices is two rows of
  // each block.
  template <class At>
  __device__ __forceinline__ void read_column(int column, At at) {
    const int lane = lane_index(), row = lane % 8 / 2 * kBlock + lane / 8 * 2 + lane % 2;
#pragma unroll
    for (int i = 0; i < kBlockPairs; i += 4) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[i]), "=r"(pairs[i + 1]), "=r"(pairs[i + 2]), "=r"(pairs[i + 3])
                   : "r"(shared_address(at(row + 2 * i, swizzled_chunk(row, column / 8))))
                   : "memory");
    }
  }
};

struct BlockCodes {
  uint32_t words[kBlock / 4];
  uint32_t scale;

  // Unlike a permute, this needs neither half widened first.
  static __device__ __forceinline__ uint32_t joined(uint16_t first, uint16_t second) {
    uint32_t word;
    asm("mov.b32 %0, {%1, %2};" : "=r"(word) : "h"(first), "h"(second));
    return word;
  }

  // Two neighbouring lanes write their two blocks, or the first `blocks` of them, from `target` on. They
  // trade halves first, so that each store fills whole sectors.
  __device__ __forceinline__ void store(uint8_t* target, int blocks) const {
    const bool is_odd = lane_index() % 2;
    uint32_t first[4], second[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t traded = __shfl_xor_sync(kWholeWarp, is_odd ? words[i] : words[4 + i], 1);
      first[i] = is_odd ? traded : words[i], second[i] = is_odd ? words[4 + i] : traded;
    }
    uint4* own = reinterpret_cast<uint4*>(target) + is_odd;
    if (blocks > 0) own[0] = {first[0], first[1], first[2], first[3]};
    if (blocks > 1) own[2] = {second[0], second[1], second[2], second[3]};
  }
};

// Finds the largest scale of a slab, leaving out NaN. In shared memory, for one team of four warps.
class SlabTop {
 public:
  // `team` is 0 or 1, and `turn` differs in its low bit from one call to the next.
  __device__ __forceinline__ uint32_t find(uint32_t scale, int team, int turn) {
    uint4& tops = of_warps_[turn % 2];
    const uint32_t own = __reduce_max_sync(kWholeWarp, scale == e8m0::kNan ? 0 : scale);
    if (lane_index() == 0) (&tops.x)[threadIdx.x / kWarpSize % 4] = own;
    // With its number in a register, the barrier would reserve all sixteen.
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

class BlockQuantizer {
 public:
  __device__ __forceinline__ BlockQuantizer(const Block& block, bool inf_is_nan) {
    scale_ =
        block_scale(__float_as_uint(bf16x2::largest_magnitude<bf16x2::Nan::kKeep>(block.pairs)), inf_is_nan);
    // BF16 rounds only products that are far below the least code.
    const uint32_t factor = __byte_perm(__float_as_uint(e8m0::encode_factor(scale_)), 0, 0x3232);
#pragma unroll
    for (int i = 0; i < kBlockPairs; ++i) {
      const uint32_t scaled = bf16x2::multiply(block.pairs[i], factor);
      codes_[i] = e4m3::encode_pair(bf16x2::low(scaled), bf16x2::high(scaled));
    }
  }

  __device__ uint32_t scale() const { return scale_; }

  // PK_REBASE_ALWAYS, in a span whose largest scale is `top`.
  __device__ __forceinline__ BlockCodes under(uint32_t top) const {
    BlockCodes result;
    lower(result, top == e8m0::kNan ? scale_ : top);
    return result;
  }

  __device__ __forceinline__ BlockCodes in_span(PkRebase mode) const {
    if (mode == PK_REBASE_NEVER) return plain();
    const uint32_t top = largest_among_lanes<kSpanBlocks>(scale_);
    if (mode == PK_REBASE_ALWAYS) return under(top);
    BlockCodes result;
    return any_in_span(!lower(result, top) || top == e8m0::kNan) ? plain() : result;
  }

  // Blocks of padding are not `live`, and get any scale.
  //
  // A lossless rebase moves only the blocks that lose nothing. The span's largest scale is then the slab's,
  // so the GEMM moves the others there too, and gets the codes of PK_REBASE_ALWAYS.
  __device__ __forceinline__ BlockCodes in_slab(uint32_t top, bool live, PkRebase mode) const {
    const uint32_t own_top = largest_among_lanes<kSpanBlocks>(scale_);
    BlockCodes result;
    const bool is_exact = lower(result, top) && live;
    const bool joins = any_in_span(is_exact) && (own_top == 0 || top - own_top <= kSlabReach);
    const bool moves = joins && (mode == PK_REBASE_ALWAYS || is_exact);
    if (__builtin_expect(__all_sync(kWholeWarp, moves || !live), true)) return result;
    if (!moves) result = plain();
    if (__all_sync(kWholeWarp, joins || !live)) return result;
    const BlockCodes alone = in_span(mode);
    return joins ? result : alone;
  }

 private:
  static __device__ __forceinline__ bool any_in_span(bool own) {
    return __ballot_sync(kWholeWarp, own) >> (lane_index() & -kSpanBlocks) & 0xF;
  }

  __device__ __forceinline__ BlockCodes plain() const {
    BlockCodes result{.scale = scale_};
#pragma unroll
    for (int i = 0; i < kBlockPairs; i += 2)
      result.words[i / 2] = BlockCodes::joined(codes_[i], codes_[i + 1]);
    return result;
  }

  // Returns whether that lost nothing.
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

  // Zero if `halved` has the values of `codes`, halved without rounding. The compiler shares that product.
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
  // Two codes in each, under `scale_`.
  uint32_t codes_[kBlockPairs];
};

// Where 128 rows of one span go, with their tile of scales.
struct SpanTarget {
  uint8_t* codes;
  uint8_t* scales;
  int pitch;

  // The codes of the span's first `blocks` blocks.
  __device__ __forceinline__ void store_codes(int row, const BlockCodes& own,
                                              int blocks = kSpanBlocks) const {
    const int first = own_block() & ~1;
    own.store(codes + int64_t(row) * pitch + first * kBlock, blocks - first);
  }

  __device__ __forceinline__ void store_scale(int row, uint32_t scale) const {
    scales[int(scale_layout::row_offset(row, kSpanBlocks)) + own_block()] = scale;
  }
};

}  // namespace prime_kernels::mxfp8
