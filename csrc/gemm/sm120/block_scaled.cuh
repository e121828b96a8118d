// sm_120's Format (see sm90/kernel.cuh) for NVFP4, for MXFP8, and for MXFP4 weights by MXFP8 activations, on
// block-scaled mma.sync. kFormat is the format of B. The codes and scales go to the tensor cores with no
// decoding. This code has run in an interpreter and in an emulator, not on the chip.
//
// An Instruction supplies multiply<kFormat>(acc[4], a[4], b[2], a_scales, b_scales), whose arguments
// fragments.cuh lays out. native.cu has the real instruction, and emulated.cu a software one. The operands
// are swapped, so the instruction's `a` is the GEMM's B.
#pragma once

#include "common/packed.cuh"
#include "gemm/sm120/fragments.cuh"
#include "gemm/sm120/warp_tile.cuh"

namespace prime_kernels::gemm::sm120 {

// The instruction takes a byte for each code of MXFP4.
template <PkFormat kFormat>
constexpr int kStepValues = fragments::kStepBytes * (kFormat == PK_NVFP4 ? 2 : 1);

template <class Instruction, PkFormat kFormat, PkProduct kProductValue>
struct BlockScaled : WarpTiling {
  static constexpr PkProduct kProduct = kProductValue;
  using Scaling = std::conditional_t<kFormat == PK_NVFP4, Nvfp4GlobalScales<1>, Unscaled>;
  static constexpr int kStep = kStepValues<kFormat>, kK = kSteps * kStep;
  static constexpr int kStages = 2;
  // A tile of scales covers one K step of NVFP4, or all four of the other formats. A TMA box is at most two
  // tiles wide.
  static constexpr int kScaleTileK = kBlockValues<kFormat> * scale_layout::kTileBlocks;
  static constexpr int kBoxTiles = std::min(kK / kScaleTileK, int{PK_SM120_BOX_SCALE_TILES});
  static constexpr int kScaleBoxes = kK / kScaleTileK / kBoxTiles;
  // A's rows need not start at the start of a tile of scales, so they can touch two. In `Stage::scales`,
  // those two are followed by a tile of B's scales for each consumer.
  static constexpr int kATiles = kTileRows / scale_layout::kTileRows + 1;

  // MXFP4 stays packed in shared memory, where it fills half of each box of `Stage::b`, and the consumers
  // spread its codes in registers. TMA could spread them, but only if K is a multiple of 128. The stage
  // cannot shrink, because the result borrows it.
  static constexpr int kColumnBytes = kFormat == PK_MXFP4 ? kSmemRowBytes / 2 : kSmemRowBytes;

  struct alignas(1024) Stage {
    uint4 a[kTileRows / kBoxRows][kBoxChunks];
    uint4 b[kConsumers][kBoxChunks];
    uint8_t scales[kScaleBoxes][kATiles + kConsumers][kBoxTiles][scale_layout::kTileBytes];
  };
  static constexpr int kLoadedBytes =
      sizeof(Stage::a) + kConsumers * kBoxRows * kColumnBytes + sizeof(Stage::scales);

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& full, Gathered gathered) {
    const uint32_t k = tile.k_begin + index * kK;
    const int byte = k / (kK / kSmemRowBytes), b_byte = k / (kK / kColumnBytes),
              matrix = tile.b_matrix<kProduct>();
    sm90::load_a<kClusterSize>(stage.a, tile, maps.a.data, full, gathered,
                               [&](int row) { return tile.a_box(byte, row); });
#pragma unroll
    for (int i = 0; i < kConsumers; ++i)
      tma::load(stage.b[i], maps.b.data, {b_byte, tile.column_of(i), matrix}, full);
#pragma unroll
    for (int box = 0; box < kScaleBoxes; ++box) {
      const uint32_t block = (k + box * kBoxTiles * kScaleTileK) / kBlockValues<kFormat>;
      tma::load(stage.scales[box], maps.a.block_scales, tma::scale_tile(block, tile.scale_row, 0), full);
#pragma unroll
      for (int i = 0; i < kConsumers; ++i)
        tma::load(stage.scales[box][kATiles + i], maps.b.block_scales,
                  tma::scale_tile(block, tile.column_of(i), matrix), full);
    }
  }

  template <int kAccs, class Feed>
  static __device__ __forceinline__ void accumulate(float (&acc)[2][kAccs], Feed feed, const Tile& tile,
                                                    int consumer, int first_piece, int first_row) {
    constexpr int kUnits = kAccs / 8;
    constexpr uint32_t kLastRow = scale_layout::kTileRows - 1;
    // scale_offset(r + s) equals scale_offset(r) + scale_offset(s) if r and s share no set bit. So these
    // offsets are computed once, and the mainloop adds constants to them.
    const int pieces_offset =
        scale_offset((kATiles + consumer) * scale_layout::kTileRows + (tile.column_of(consumer) & kLastRow) +
                     16 * first_piece + fragments::a_scale_row(lane_index()));
    int unit_offsets[kUnits];
#pragma unroll
    for (int i = 0; i < kUnits; ++i)
      unit_offsets[i] = scale_offset((tile.scale_row & kLastRow) + i * kUnitStride + first_row +
                                     fragments::b_scale_column(lane_index()));
    for_each_stage<kK>(feed, tile.k, [&](const Stage& stage, int left) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        StepFragments<kProduct, kUnits> operands;
        if constexpr (kFormat == PK_MXFP4) {
#pragma unroll
          for (int i = 0; i < 2; ++i)
            load_spread(operands.pieces[i], stage.b[consumer], first_piece + i, step);
          operands.load_units(stage, step, first_row);
        } else {
          operands.load(stage, step, consumer, first_piece, first_row);
        }
        const auto scales = [&](int offset) { return step_scales(stage, offset, step, left); };
        const uint32_t piece_scales[] = {scales(pieces_offset), scales(pieces_offset + scale_offset(16))};
#pragma unroll
        for (int i = 0; i < 2 * kUnits; ++i) {
          const uint32_t row_scales = scales(unit_offsets[i / 2] + scale_offset(i % 2 * 8));
#pragma unroll
          for (int piece = 0; piece < 2; ++piece) {
            Instruction::template multiply<kFormat>(acc[piece] + 4 * i, operands.pieces[piece].pairs,
                                                    operands.units[i / 2].pairs + i % 2 * 2,
                                                    piece_scales[piece], row_scales);
          }
        }
      }
    });
  }

 private:
  // Loads one K step of a piece of MXFP4, which is one chunk of each column. The box has TMA's 64-byte
  // swizzle, so the eight chunks that a warp reads at once lie in different banks.
  static __device__ __forceinline__ void load_spread(Fragment& fragment, const uint4* box, int piece,
                                                     int step) {
    constexpr int kChunks = kColumnBytes / sizeof(uint4);
    const int lane = lane_index(), chunk = step ^ fragments::a_row(lane, 0) / 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4* codes = box + (16 * piece + fragments::a_row(lane, i)) * kChunks + chunk;
      fragment.pairs[i] =
          fragments::spread(reinterpret_cast<const uint16_t*>(codes)[fragments::a_byte(lane, i) / 4]);
    }
  }

  // The offset of a row's scale word within one box of `Stage::scales`, whose tiles count as one matrix.
  static __device__ int scale_offset(uint32_t row) {
    return scale_layout::row_offset(row, kBoxTiles * scale_layout::kTileBlocks);
  }

  // Returns one row's scales for K step `step`. `left` is the K that remains from the start of this stage.
  // Scales past the end of K are padding, which may hold anything, so they are masked to zero.
  static __device__ __forceinline__ uint32_t step_scales(const Stage& stage, int offset, int step, int left) {
    const int tile = step * kStep / kScaleTileK, live = left - step * kStep;
    const uint32_t word =
        *reinterpret_cast<const uint32_t*>(stage.scales[tile / kBoxTiles][0][tile % kBoxTiles] + offset);
    // For NVFP4, only a tile of scales in which K ends halfway needs the mask. TMA has zero-filled the tiles
    // that lie wholly past the end.
    if constexpr (kFormat == PK_NVFP4) return word & (live < kStep ? 0xFFFFu : ~0u);
    return __byte_perm(word, 0, live > 0 ? 0x4440 + step : 0x4444);
  }
};

template <class Instruction>
cudaError_t launch_block_scaled(const PkGemm& gemm, const PkGemmMaps& maps, int grid, void* stream) {
  using sm90::Activate, sm90::Differentiate, sm90::launch_gemm, sm90::Pointwise, sm90::Store;
  const auto launch_for = [&]<PkFormat kFormat, PkProduct kProduct>() {
    using Format = BlockScaled<Instruction, kFormat, kProduct>;
    if constexpr (kIsWeightGradient<kProduct>) {
      return launch_gemm<Format, Store>(gemm, maps, grid, stream);
    } else if constexpr (kFormat != PK_MXFP8) {
      return launch_gemm<Format, Store, Activate, Pointwise>(gemm, maps, grid, stream);
    } else {
      return launch_gemm<Format, Store, Activate, Pointwise, Differentiate>(gemm, maps, grid, stream);
    }
  };
  if (gemm.format == PK_MXFP4) return launch_for.template operator()<PK_MXFP4, PK_FORWARD>();
  return with_packed_product(gemm, launch_for);
}

}  // namespace prime_kernels::gemm::sm120
