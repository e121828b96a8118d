// A square of 128 x 128 four-bit weights in registers, on its way to MXFP8 along its columns.
//
// That form is defined by dequantizing the weights to BF16 and quantizing them again. There is a much shorter
// way to the same values, because rounding to E4M3 does not depend on the scale as long as no code is
// subnormal. If one scale keeps every value of the square normal, each block rounds only its eight magnitudes
// and looks its codes up. Such a scale exists unless the source's block scales differ by more than about 1000
// times within the square.
#pragma once

#include "common/byte_table.cuh"
#include "common/mxfp4.cuh"
#include "common/nvfp4.cuh"
#include "quantize/shared_square.cuh"

namespace prime_kernels::mxfp8 {

// A thread holds 32 consecutive values of each of two neighbouring rows. The whole thread block must call
// each method.
template <PkFormat kFormat>
class FourBitSquare {
  static constexpr int kSourceBlock = kFormat == PK_MXFP4 ? kBlock : nvfp4::kBlock;
  static constexpr int kRows = 2, kWords = kBlock / 8, kBlocks = kBlock / kSourceBlock;
  static constexpr int kWarps = kThreads / kWarpSize;
  static_assert(kThreads / kSpanBlocks * kRows == kSide);
  // For each block, the BF16 values of the eight codes that have no sign bit.
  using Magnitudes = uint4[kRows][kBlocks];

 public:
  // Values past the live rows or the width become zero.
  __device__ __forceinline__ FourBitSquare(const PkMxfp8Operand& tensor, const Band& band, int column) {
    const PkOperand& source = tensor.packed;
    column += own_block() * kBlock;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const int row = kRows * row_pair() + i, position = band.position + row;
      if (row >= band.live_rows || column >= tensor.width) continue;
      const uint4 codes = __ldg(static_cast<const uint4*>(source.data) +
                                (int64_t(band.first_row + row) * tensor.width + column) / kBlock);
      words_[i][0] = codes.x, words_[i][1] = codes.y, words_[i][2] = codes.z, words_[i][3] = codes.w;
      const int scale_row = band.matrix * scale_layout::padded_rows(tensor.groups.rows) + position;
      const uint8_t* bytes = source.block_scales +
                             scale_layout::row_offset(scale_row, tensor.width / kSourceBlock) +
                             scale_layout::block_offset(column / kSourceBlock);
      if constexpr (kFormat == PK_MXFP4) {
        scales_[i] = __ldg(bytes);
      } else {
        scales_[i] = __ldg(reinterpret_cast<const uint16_t*>(bytes));
        global_scales_[i] = nvfp4::weight_global_scale(source, band.matrix, position, tensor.groups.rows);
      }
    }
  }

  // Writes the square to `target` under one scale, and returns true. If no scale keeps all values normal, it
  // writes nothing and returns false. `square` is scratch memory.
  __device__ __forceinline__ bool write_under_one_scale(Square& square, const Target& target) const {
    constexpr uint32_t kUnsignedCodes = 0x76543210u;
    Magnitudes magnitudes;
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int block = 0; block < kBlocks; ++block)
        magnitudes[i][block] = values_of(kUnsignedCodes, i, block);
    }
    const uint32_t scale = common_scale(magnitudes);
    if (scale == e8m0::kNan) return false;
    stage_row_pair(square, magnitudes, e8m0::encode_factor(scale));
    __syncthreads();
    store_columns(square, target);
    store_scales(target, scale);
    return true;
  }

  // Writes the square's values to `square` in BF16.
  __device__ __forceinline__ void dequantize(Square& square) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      Block values;
#pragma unroll
      for (int word = 0; word < kWords; ++word)
        values.set_chunk(word, values_of(words_[i][word], i, word * kBlocks / kWords));
      square.write(kRows * row_pair() + i, values);
    }
    __syncthreads();
  }

 private:
  static __device__ int row_pair() { return threadIdx.x / kSpanBlocks; }

  // Returns the BF16 values of eight codes under the scales of one of this thread's blocks.
  __device__ __forceinline__ uint4 values_of(uint32_t codes, int row, int block) const {
    const uint32_t scale = scales_[row] >> 8 * block & 0xFF;
    if (kFormat == PK_MXFP4) return mxfp4::Codec::decode_word(codes, mxfp4::Codec::decode_scales(scale));
    return kFormat == PK_NVFP4 ? nvfp4::dequantize_word(codes, scale, global_scales_[row])
                               : nvfp4::dequantize_rounded_word(codes, scale, global_scales_[row]);
  }

  // Returns whether a block has a code other than zero. MXFP4 has no zero scale to say so.
  __device__ __forceinline__ bool has_codes(int row, int block) const {
    uint32_t all = 0;
#pragma unroll
    for (int word = 0; word < kWords / kBlocks; ++word) all |= words_[row][block * kWords / kBlocks + word];
    return all & 0x77777777u;
  }

  // Returns the scale byte under which every magnitude of the square is zero or a normal E4M3 value, or the
  // NaN byte if there is none. It compares the bits of BF16, in which a negative magnitude lies above Inf.
  __device__ __forceinline__ uint32_t common_scale(const Magnitudes& magnitudes) const {
    constexpr uint32_t kInfinity = 0x7F80, kLeastNormalExponent = 6;
    // Under a smaller scale, a block could be so small that its own scale byte would be 0. MXFP8 defines the
    // codes of such a block to be zero.
    constexpr uint32_t kLeastScale = 15;
    __shared__ uint2 of_warps[kWarps];
    uint32_t least = kInfinity, largest = 0;
#pragma unroll
    for (int i = 0; i < kRows * kBlocks; ++i) {
      const uint4& block = magnitudes[i / kBlocks][i % kBlocks];
      largest = max(largest, block.w >> 16);
      if (block.w >> 16 && has_codes(i / kBlocks, i % kBlocks)) least = min(least, block.x >> 16);
    }
    const auto merge_lanes = [](uint2 range) {
      return uint2{__reduce_min_sync(kWholeWarp, range.x), __reduce_max_sync(kWholeWarp, range.y)};
    };
    const uint2 of_warp = merge_lanes({least, largest});
    if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = of_warp;
    __syncthreads();
    const uint2 range = merge_lanes(of_warps[lane_index() % kWarps]);
    const uint32_t scale = e8m0::for_largest(range.y << 16);
    const bool fits =
        range.y < kInfinity && scale >= kLeastScale && (range.x >> 7) + kLeastNormalExponent >= scale;
    return fits ? scale : e8m0::kNan;
  }

  // ldmatrix transposes only 16-bit values, so the two rows' codes of each column are staged as one such
  // value. With this swizzle, neither `stage_row_pair` nor `store_columns` has a bank conflict.
  static __device__ __forceinline__ uint4* staged(Square& square, int pair, int chunk) {
    return square.at(pair, chunk ^ chunk / 8 * 2 ^ (pair / 8 % 4 * 2 + pair % 2));
  }

  __device__ __forceinline__ void stage_row_pair(Square& square, const Magnitudes& magnitudes,
                                                 float factor) const {
    const auto encoded = [&](uint32_t first, uint32_t second) {
      const float values[] = {bf16x2::low(first), bf16x2::high(first), bf16x2::low(second),
                              bf16x2::high(second)};
      return e4m3::encode_scaled(values, factor);
    };
#pragma unroll
    for (int word = 0; word < kWords; ++word) {
      uint2 rows[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const uint4& block = magnitudes[i][word * kBlocks / kWords];
        rows[i] = look_up_bytes(words_[i][word], {encoded(block.x, block.y), encoded(block.z, block.w)});
      }
      *staged(square, row_pair(), own_block() * kWords + word) = {
          __byte_perm(rows[0].x, rows[1].x, 0x5140), __byte_perm(rows[0].x, rows[1].x, 0x7362),
          __byte_perm(rows[0].y, rows[1].y, 0x5140), __byte_perm(rows[0].y, rows[1].y, 0x7362)};
    }
  }

  // A warp reads eight columns by 64 rows at a time. The rows of its four matrices are ordered so that each
  // lane gets 16 consecutive codes of one column.
  static __device__ __forceinline__ void store_columns(Square& square, const Target& target) {
    constexpr int kHalfRows = kSide / 2;
    const int lane = lane_index(), pair = lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2;
#pragma unroll
    for (int turn = 0; turn < kSpanChunks / kWarps; ++turn) {
      const int chunk = turn * kWarps + threadIdx.x / kWarpSize, column = chunk * kChunkValues + lane / 4;
#pragma unroll
      for (int first = 0; first < kSide; first += kHalfRows) {
        const uint4 codes = load_transposed(staged(square, first / kRows + pair, chunk));
        const int row = first + lane % 4 * sizeof(uint4);
        if (column < target.rows && row < target.length)
          *reinterpret_cast<uint4*>(target.codes + int64_t(column) * target.pitch + row) = codes;
      }
    }
  }

  // The scales of padding are zero, as `write_square` leaves them.
  static __device__ __forceinline__ void store_scales(const Target& target, uint32_t scale) {
    if (threadIdx.x >= kSide) return;
    const int column = threadIdx.x;
    const uint32_t blocks = column < target.rows ? min(ceil_div(target.live_length, kBlock), kSpanBlocks) : 0;
    *reinterpret_cast<uint32_t*>(target.scales + scale_layout::row_offset(column, kSpanBlocks)) =
        __funnelshift_lc(scale * 0x01010101u, 0, 8 * blocks);
  }

  uint32_t words_[kRows][kWords] = {};
  // Each row's scale bytes.
  uint32_t scales_[kRows] = {};
  float global_scales_[kRows] = {};
};

}  // namespace prime_kernels::mxfp8
