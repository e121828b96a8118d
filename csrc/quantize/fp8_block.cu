// Quantizes GEMM operands to block FP8. As for MXFP8, a thread block takes a square of 128 x 128 values at a
// time (see mxfp8_square.cuh). Activations get only a form along their rows. A square of weights has one
// scale, so its forms along rows and along columns hold the same codes.
#include "common/fp8_block.cuh"
#include "common/launch.cuh"
#include "quantize/shared_square.cuh"

namespace prime_kernels::fp8_block {
namespace {

using namespace mxfp8;

constexpr int kWarps = kThreads / kWarpSize;
// A square takes this many turns. In each turn, a lane handles 32 values of one row.
constexpr int kTurns = kSide * kSpanBlocks / kThreads;

__device__ __forceinline__ int row_of_turn(int turn) { return (turn * kThreads + threadIdx.x) / kSpanBlocks; }

// Returns the maximum of `bits` over the thread block. All threads must call this, and at most once for each
// square, because `of_warps` is safe to reuse only after the barrier that `for_each_square` puts between
// squares.
__device__ __forceinline__ uint32_t largest_in_square(uint32_t bits) {
  __shared__ uint32_t of_warps[kWarps];
  bits = __reduce_max_sync(kWholeWarp, bits);
  if (lane_index() == 0) of_warps[threadIdx.x / kWarpSize] = bits;
  __syncthreads();
  return __reduce_max_sync(kWholeWarp, of_warps[lane_index() % kWarps]);
}

// Writes the square's form along rows, or along columns if kIsColumn. `encode(codes, block)` must fill in the
// codes of a lane's 32 values, and return the FP32 bits of their span's scale. Each of the span's four lanes
// stores one byte of that scale.
template <bool kIsColumn, class Encode>
__device__ __forceinline__ void write_form(Square& square, const Target& target, bool valid, Encode encode) {
#pragma unroll 1
  for (int turn = 0; turn < kTurns; ++turn) {
    const int row = row_of_turn(turn);
    BlockCodes codes;
    const uint32_t scale = encode(codes.words, square.read(row, kIsColumn));
    target.store_codes(row, codes, row < target.rows ? target.length / kBlock : 0);
    target.store_scale(row, (!valid ? kNanScale : row < target.live_rows ? scale : 0) >> 8 * own_block());
  }
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void quantize_activations(
    const __grid_constant__ PkMxfp8Operand tensor) {
  __shared__ Square square;
  for_each_square(tensor, [&](const Place& at, bool valid) {
    square.load(tensor, at.band, at.column);
    write_form<false>(square, at.along_rows(tensor), valid, [](auto& codes, const Block& block) {
      const Quantizer<Role::kActivations> quantizer(largest_among_lanes<kSpanBlocks>(amax_of(block.pairs)));
      quantizer.encode(codes, block.pairs);
      return quantizer.scale();
    });
  });
}

__global__ __launch_bounds__(kThreads, kResidentBlocks) void quantize_weights(
    const __grid_constant__ PkMxfp8Operand tensor) {
  __shared__ Square square;
  if (tensor.only_if && !*tensor.only_if) return;
  for_each_square(tensor, [&](const Place& at, bool) {
    square.load(tensor, at.band, at.column);
    uint32_t amax = 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn)
      amax = max(amax, amax_of(square.read(row_of_turn(turn), false).pairs));
    const Quantizer<Role::kWeights> quantizer(largest_in_square(amax));
    const auto encode = [&](auto& codes, const Block& block) {
      quantizer.encode(codes, block.pairs);
      return quantizer.scale();
    };
    if (tensor.along_rows.block_scales) write_form<false>(square, at.along_rows(tensor), true, encode);
    if (tensor.along_columns.block_scales) write_form<true>(square, at.along_columns(tensor), true, encode);
  });
}

// Makes the form along columns of weights that are already in block FP8. Each square takes the largest of its
// rows' scales. If the rows share one scale, no code changes. Otherwise, the codes of the rows that have
// smaller scales are rescaled and rounded again.
__global__ __launch_bounds__(kThreads, kResidentBlocks) void transpose_weights(
    const __grid_constant__ PkMxfp8Operand tensor) {
  __shared__ Square square;
  if (tensor.only_if && !*tensor.only_if) return;
  for_each_square(tensor, [&](const Place& at, bool) {
    const int column = at.column + own_block() * kBlock;
    const uint8_t* tile = tensor.packed.block_scales + int64_t(at.index) * scale_layout::kTileBytes;
    uint4 codes[kTurns][2] = {};
    float scales[kTurns] = {};
    uint32_t top = 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int row = row_of_turn(turn);
      if (row >= at.band.live_rows || column >= tensor.width) continue;
      const auto* source =
          reinterpret_cast<const uint4*>(static_cast<const uint8_t*>(tensor.packed.data) +
                                         int64_t(at.band.first_row + row) * tensor.width + column);
      codes[turn][0] = __ldg(source), codes[turn][1] = __ldg(source + 1);
      scales[turn] = __ldg(reinterpret_cast<const float*>(tile + scale_layout::row_offset(row, kSpanBlocks)));
      top = max(top, __float_as_uint(scales[turn]) & 0x7FFFFFFF);
    }
    top = largest_in_square(top);
    const bool is_finite = top < 0x7F800000u;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const float ratio = top == 0 ? 0.f : __fdiv_rn(scales[turn], __uint_as_float(top));
      Block block;
#pragma unroll
      for (int i = 0; i < kBlockChunks; ++i) {
        const uint4 words = codes[turn][i / 2];
        block.set_chunk(i, dequantize_word(i % 2 ? uint2{words.z, words.w} : uint2{words.x, words.y}, ratio));
      }
      square.write(row_of_turn(turn), block);
    }
    __syncthreads();
    write_form<true>(square, at.along_columns(tensor), true, [&](auto& words, const Block& block) {
      const auto encode_pair = [](uint32_t pair) {
        return e4m3::encode_pair(bf16x2::low(pair), bf16x2::high(pair));
      };
#pragma unroll
      for (int i = 0; i < kBlock / 4; ++i)
        words[i] = is_finite ? BlockCodes::joined(encode_pair(block.pairs[2 * i]),
                                                  encode_pair(block.pairs[2 * i + 1]))
                             : 0;
      return is_finite ? top : kNanScale;
    });
  });
}

}  // namespace
}  // namespace prime_kernels::fp8_block

int pk_quantize_fp8_block(const PkMxfp8Operand* tensor, int32_t grid, void* stream) {
  using namespace prime_kernels;
  const LaunchShape shape{grid, mxfp8::kThreads};
  if (tensor->packed.data) return launch<fp8_block::transpose_weights>(shape, stream, *tensor);
  if (tensor->are_weights) return launch<fp8_block::quantize_weights>(shape, stream, *tensor);
  return launch<fp8_block::quantize_activations>(shape, stream, *tensor);
}
