// Quantizes GEMM operands to MXFP8. A thread block reads a square of 128 x 128 values into shared memory
// once, and quantizes it along its rows, its columns or both.
#include "common/launch.cuh"
#include "quantize/four_bit_square.cuh"

namespace prime_kernels::mxfp8 {
namespace {

template <bool kIsColumn>
__device__ __forceinline__ void quantize_rows(Square& square, const Target& target,
                                              const PkMxfp8Recipe& recipe, bool valid, bool in_slabs) {
  write_square(target, valid, [&](int row, bool live, auto slab_top) {
    const BlockQuantizer quantizer(square.read(row, kIsColumn), recipe.inf_is_nan);
    return in_slabs && recipe.rebase != PK_REBASE_NEVER
               ? quantizer.in_slab(slab_top(quantizer.scale()), live, recipe.rebase)
               : quantizer.in_span(recipe.rebase);
  });
}

// Ampere converts to E4M3 in software. With four-bit weights to decode as well, it would spill registers.
#if __CUDA_ARCH__ < 890
constexpr int kDecodingBlocks = kResidentBlocks - 1;
#else
constexpr int kDecodingBlocks = kResidentBlocks;
#endif

template <PkFormat kSource>
__global__ __launch_bounds__(
    kThreads, kSource == PK_BF16
                  ? kResidentBlocks
                  : kDecodingBlocks) void quantize_operand(const __grid_constant__ PkMxfp8Operand tensor,
                                                           const __grid_constant__ PkMxfp8Recipe recipe) {
  __shared__ Square square;
  if (tensor.only_if && !*tensor.only_if) return;
  for_each_square(tensor, [&](const Place& at, bool valid) {
    if constexpr (kSource == PK_BF16) {
      square.load(tensor, at.band, at.column);
    } else {
      const FourBitSquare<kSource> weights(tensor, at.band, at.column);
      if (weights.write_under_one_scale(square, at.along_columns(tensor))) return;
      weights.dequantize(square);
    }
    // Along rows, only weights are rebased in slabs (see common/mxfp8.cuh). A slab covers 32 rows, and a
    // token's codes must not depend on the other tokens.
    if (kSource == PK_BF16 && tensor.along_rows.block_scales)
      quantize_rows<false>(square, at.along_rows(tensor), recipe, valid, tensor.are_weights);
    if (tensor.along_columns.block_scales)
      quantize_rows<true>(square, at.along_columns(tensor), recipe, valid, true);
  });
}

}  // namespace
}  // namespace prime_kernels::mxfp8

int pk_quantize_mxfp8_operand(const PkMxfp8Operand* tensor, PkMxfp8Recipe recipe, int32_t grid,
                              void* stream) {
  using namespace prime_kernels;
  return dispatch<PK_BF16, PK_NVFP4, PK_ROUNDED_NVFP4, PK_MXFP4>(
      tensor->packed.data ? tensor->packed_format : PK_BF16, [&]<PkFormat kSource>() {
        return launch<mxfp8::quantize_operand<kSource>>({grid, mxfp8::kThreads}, stream, *tensor, recipe);
      });
}
