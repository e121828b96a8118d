// Divides an MXFP8 or block FP8 operand into squares of 128 x 128 values. A thread block quantizes one square
// at a time. In the form along rows and in the form along columns alike, a square's scales are exactly one
// scale tile, including any padding.
#pragma once

#include "common/groups.cuh"
#include "common/interleaved.cuh"
#include "quantize/mxfp8_slabs.cuh"

namespace prime_kernels::mxfp8 {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kSide = kSpan;
static_assert(kSide == scale_layout::kTileRows);

// A band is the rows of the source whose scales lie in one row of scale tiles. It starts at `first_row`.
// `rows` counts the rows from there to the end of the group, and may be more than 128. `live_rows` is the
// same, except that it is zero in the bands past the last group, which are only zeroed.
struct Band {
  int first_row;
  int rows;
  int live_rows;
  // The form along columns is a stack of transposed matrices. The band's values go to matrix number `matrix`,
  // and start at `position` in each of its rows.
  int matrix;
  int position;
};

__device__ __forceinline__ Band band_of_activations(const PkGroups& groups, const GroupTable& table,
                                                    int scale_row) {
  if (scale_row < table.used_scale_rows()) {
    const RowRange rest = table.rest_of_group(scale_row);
    return {rest.begin, rest.size(), rest.size(), 0, scale_row};
  }
  // The bands that no group uses take the rows past the last group, in order to zero them. There are always
  // enough such bands, because the scales are allocated for the worst split into groups.
  const int first_row = table.live_rows() + scale_row - table.used_scale_rows();
  return {first_row, groups.rows - first_row, 0, 0, scale_row};
}

__device__ __forceinline__ Band band_of_weights(int rows, int scale_row) {
  const int expert = scale_row / scale_layout::padded_rows(rows),
            row = scale_row % scale_layout::padded_rows(rows);
  return {expert * rows + row, rows - row, rows - row, expert, row};
}

// The destination of a square in one of the two forms. The counts run from the square's corner to the end of
// the group or the matrix, so they may be more than 128.
struct Target : SpanTarget {
  int rows;          // the rows to write
  int live_rows;     // the rows that hold data; the rest are padding
  int length;        // the codes to write in each row
  int live_length;   // the codes that hold data; the rest are padding
  bool interleaves;  // whether the target is interleaved FP8
};

// The place of a square in the source: its band, its first column, and its index in row-major order.
struct Place {
  Band band;
  int column;
  uint32_t index;

  __device__ __forceinline__ Target along_rows(const PkMxfp8Operand& tensor) const {
    const PkOperand& out = tensor.along_rows;
    const int pitch = ceil_div(tensor.width, kBlock) * kBlock;
    return {{static_cast<uint8_t*>(out.data) + int64_t(band.first_row) * pitch + column,
             out.block_scales + int64_t(index) * scale_layout::kTileBytes, pitch},
            band.rows,
            band.live_rows,
            pitch - column,
            tensor.width - column,
            tensor.interleaves};
  }

  __device__ __forceinline__ Target along_columns(const PkMxfp8Operand& tensor) const {
    const PkOperand& out = tensor.along_columns;
    const uint32_t across = ceil_div(tensor.width, kSide);
    const int pitch = tensor.transposed_width;
    const int64_t scale_tile =
        int64_t(band.matrix * across + column / kSide) * ceil_div(pitch, kSide) + band.position / kSide;
    return {{static_cast<uint8_t*>(out.data) + int64_t(band.matrix * tensor.width + column) * pitch +
                 band.position,
             out.block_scales + scale_tile * scale_layout::kTileBytes, pitch},
            tensor.width - column,
            tensor.width - column,
            pitch - band.position,
            band.live_rows,
            false};
  }
};

// Calls `body(place, valid)` for each of this thread block's squares. `valid` says whether the groups'
// offsets are valid.
template <class Body>
__device__ __forceinline__ void for_each_square(const PkMxfp8Operand& tensor, Body body) {
  __shared__ GroupTable table;
  const bool grouped = tensor.groups.ends != nullptr;
  if (grouped) table.build(tensor.groups);
  const bool valid = !grouped || table.valid();
  const uint32_t across = ceil_div(tensor.width, kSide), down = tensor.scale_rows / kSide;
  for (uint32_t turn = blockIdx.x; turn < across * down; turn += gridDim.x) {
    // With a gather, the squares are taken in column-major order. One span of every token then stays in L2
    // while all of the token's `top_k` copies are read.
    const uint32_t index = tensor.gather.sources ? turn % down * across + turn / down : turn;
    const int scale_row = index / across * kSide;
    const Band band = grouped ? band_of_activations(tensor.groups, table, scale_row)
                              : band_of_weights(tensor.groups.rows, scale_row);
    body(Place{band, int(index % across * kSide), index}, valid);
    __syncthreads();
  }
}

// Writes a square to `target` in MXFP8. `encode(row, live, slab_top)` must return the lane's BlockCodes for
// that row of the target. It may call `slab_top(scale)` once, to get the largest scale in the slab.
template <class Encode>
__device__ __forceinline__ void write_square(const Target& target, bool valid, Encode encode) {
  constexpr int kTeams = kThreads / kSlabThreads;
  __shared__ SlabTop tops[kTeams];
  const int team = warp_index() * kWarpSize / kSlabThreads;
#pragma unroll 1
  for (int turn = 0; turn < kSide / kSlabRows / kTeams; ++turn) {
    const int row = (turn * kThreads + threadIdx.x) / kSpanBlocks;
    const bool live = row < target.rows && own_block() * kBlock < target.live_length;
    BlockCodes codes = encode(row, live, [&](uint32_t scale) { return tops[team].find(scale, team, turn); });
    if (target.interleaves) {
      interleaved::reorder(codes.words);
      codes.scale = interleaved::span_scale(codes.scale) >> 8 * own_block();
    }
    target.store_codes(row, codes, row < target.rows ? target.length / kBlock : 0);
    target.store_scale(row, !valid ? e8m0::kNan : live || target.interleaves ? codes.scale : 0);
  }
}

}  // namespace prime_kernels::mxfp8
