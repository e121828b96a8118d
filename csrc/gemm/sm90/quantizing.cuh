// The epilogues that write MXFP8, block FP8 or interleaved FP8. They write the same bytes as running the BF16
// epilogue and then a quantizer would. Both consumers run such an epilogue together, on the whole tile.
//
// A tensor's form along rows has its blocks along each row. Its form along columns has them down each column,
// and is stored transposed. docs/architecture.md defines span and slab, under "Words".
#pragma once

#include "common/fp8_block.cuh"
#include "common/interleaved.cuh"
#include "gemm/sm90/epilogue.cuh"
#include "quantize/mxfp8_slabs.cuh"

namespace prime_kernels::gemm::sm90 {

// These epilogues run only on the FP8 tensor cores, where a tile starts at a multiple of 128 rows within its
// group. The tile therefore starts at the start of a tile of scales, and of a span of the forms along
// columns.
struct Quantizing : Store {
  static constexpr bool kTakesTiles = true;
  static constexpr int kThreads = kConsumers * kWarpgroupSize;

  static __device__ void fill(const PkGemm& gemm, const UncoveredRows& rows) {
    rows.fill_floats(gemm.epilogue.dots, moe::dots_per_row(gemm.epilogue));
  }

 protected:
  // This thread's index among the threads of both consumers.
  static __device__ int own_thread() { return fresh_thread_index() - kWarpgroupSize; }

  // Returns where to write one span of 128 rows of `form`, whose rows are `pitch` codes long. The span starts
  // at code `position`, and the rows start at `row`. Their scales start at `scale_row`, a multiple of 128.
  static __device__ mxfp8::SpanTarget target(const PkOperand& form, int pitch, int row, int scale_row,
                                             uint32_t position) {
    return {static_cast<uint8_t*>(form.data) + int64_t(row) * pitch + position,
            form.block_scales + (int64_t(scale_row) * (pitch / mxfp8::kBlock) +
                                 position / mxfp8::kSpan * scale_layout::kTileBytes),
            pitch};
  }
};

// Applies a gated activation, and quantizes its output along rows. A thread block computes 64 columns of the
// output, which is half of each row's span. So the cluster's two thread blocks exchange the largest scale of
// their halves, or in block FP8 the amax, to agree on one scale for the span.
class ActivateToFp8 : public Quantizing {
  static constexpr int kPassRows = kThreads / 2;

 public:
  static constexpr PkEpilogueKind kName = PK_ACTIVATE_TO_FP8;

  // The other thread block can be one pass of 128 rows ahead, so the values that it sends and their barrier
  // are double-buffered.
  struct Shared {
    int tops[2][kPassRows];
    Barrier sent[2];

    __device__ void init() { sent[0].init(kThreads), sent[1].init(kThreads); }
  };

  static __device__ void place(const PkGemm& gemm, Tile& tile) { Activate::place(gemm, tile); }

  template <class Result>
  __device__ __forceinline__ void take_tile(const PkEpilogue& epilogue, const Tile& tile, Result result,
                                            Shared& shared) {
    const int thread = own_thread(), own_row = thread / 2, block = thread % 2;
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kPassRows, pass_.advance()) {
      const Boxes& boxes = result.boxes_of(first + own_row);
      mxfp8::Block activated;
      moe::with_activation<PK_GATED>(epilogue.activation, [&]<PkActivationKind kKind>() {
#pragma unroll
        for (int i = 0; i < mxfp8::kBlockChunks; ++i) {
          const int index = swizzled(own_row % kBoxRows, block * mxfp8::kBlockChunks + i);
          const moe::GateAndUp hidden{moe::Vector::of(boxes[0][index]), moe::Vector::of(boxes[1][index])};
          activated.set_chunk(i, moe::activate<kKind>(epilogue, hidden, {}).bits());
        }
      });
      const auto largest_in_span = [&](uint32_t value) {
        const int top = largest_among_lanes<2>(value);
        int& other_top = shared.tops[pass_.slot][own_row];
        if (block == 0) shared.sent[pass_.slot].send(cluster_rank() ^ 1, other_top, top);
        shared.sent[pass_.slot].arrive_expecting(block * sizeof(int));
        pass_.wait_full(shared.sent);
        return max(top, other_top);
      };
      mxfp8::BlockCodes codes;
      if (epilogue.quantized.format == PK_FP8_BLOCK) {
        const fp8_block::Quantizer<fp8_block::Role::kActivations> quantizer(
            largest_in_span(fp8_block::amax_of(activated.pairs)));
        quantizer.encode(codes.words, activated.pairs);
        codes.scale = quantizer.scale() >> 8 * (2 * cluster_rank() + block);
      } else {
        const mxfp8::BlockQuantizer quantizer(activated, true);
        const uint32_t top = largest_in_span(quantizer.scale());
        codes = quantizer.under(top);
        if (epilogue.quantized.format == PK_INTERLEAVED_FP8) {
          interleaved::reorder(codes.words);
          codes.scale = interleaved::span_scale(top) >> 8 * (2 * cluster_rank() + block);
        }
      }
      const mxfp8::SpanTarget to = target(epilogue.quantized.rows, epilogue.width, tile.row + first,
                                          tile.scale_row + first, tile.column);
      codes.store(to.codes + int64_t(own_row) * to.pitch, first + own_row < tile.rows ? 2 : 0);
      to.scales[int(scale_layout::row_offset(own_row, mxfp8::kSpanBlocks)) + 2 * cluster_rank() + block] =
          codes.scale;
    }
  }

 private:
  RingPosition<2> pass_;
};

// The activation's backward pass, with its three outputs in MXFP8: the gate's gradient, the up projection's
// gradient, and the activation times the routing weight. A lane computes one block of a row, and quantizes
// the two gradients along rows straight from its registers. Quantizing along columns needs a transpose, so
// each of the three outputs in turn is written to shared memory, 128 rows at a time, where it overwrites the
// GEMM's result.
class DifferentiateToMxfp8 : public Quantizing {
 public:
  static constexpr PkEpilogueKind kName = PK_DIFFERENTIATE_TO_MXFP8;

  struct Shared {
    mxfp8::SlabTop tops[kConsumers];

    __device__ void init() {}
  };

  static __device__ void prefetch(const PkGemm& gemm, const Tile& tile, int stages_left) {
    Differentiate::prefetch(gemm, tile, stages_left);
  }

  template <class Result>
  __device__ __forceinline__ void take_tile(const PkEpilogue& epilogue, const Tile& tile, Result result,
                                            Shared& shared) {
    if (tile.column >= epilogue.width) return;
    const int own_row = own_thread() / mxfp8::kSpanBlocks;
    Inputs inputs;
#pragma unroll
    for (int i = 0; i < mxfp8::kBlockChunks; ++i) inputs.fetch(epilogue, tile, own_row, i);
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += mxfp8::kSpan) {
      const auto at = [&](uint32_t row, uint32_t chunk) {
        return &result.boxes_of(
            first + row)[chunk / kSmemRowChunks][row % kBoxRows * kSmemRowChunks + chunk % kSmemRowChunks];
      };
      Waiting upper{}, lower{};
#pragma unroll 1
      for (int row = own_row; row < mxfp8::kSpan; row += kBoxRows) {
        upper = lower;
        lower = take_row(epilogue, tile, first, row, inputs, at);
      }
#pragma unroll 1
      for (int output = 0; output < 3; ++output) {
        if (output > 0) {
          sync_warpgroups<kConsumers>(0);
          upper.grad_up.write_row(own_row, at), lower.grad_up.write_row(kBoxRows + own_row, at);
          upper.grad_up = upper.weighted, lower.grad_up = lower.weighted;
        }
        sync_warpgroups<kConsumers>(0);
        const PkQuantized& forms = epilogue.quantized;
        const int column = tile.column + output % 2 * epilogue.width;
        take_columns(target(output < 2 ? forms.grad_hidden_columns : forms.out_columns,
                            forms.transposed_width, column, column, tile.scale_row + first),
                     tile.rows - first, shared, at);
      }
    }
    // Part of the result lies in a stage of the ring (see result.cuh). The writes above must be ordered
    // before TMA's next load into that stage.
    fence_for_async_readers();
  }

 private:
  // The saved values that a lane reads from global memory. It fetches them one row before it needs them.
  struct Inputs {
    moe::GateAndUp hidden[mxfp8::kBlockChunks];
    float weight;

    __device__ __forceinline__ void fetch(const PkEpilogue& epilogue, const Tile& tile, int own_row,
                                          int chunk) {
      const int row = tile.row + min(own_row, tile.rows - 1);
      const int64_t index = int64_t(row) * 2 * epilogue.width + tile.column +
                            mxfp8::own_block() * mxfp8::kBlock + chunk * kChunkValues;
      hidden[chunk] = {moe::Vector::load(epilogue.hidden, index),
                       moe::Vector::load(epilogue.hidden, index + epilogue.width)};
      if (chunk == mxfp8::kBlockChunks - 1) weight = __ldg(epilogue.row_weights + row);
    }
  };

  // The two outputs that wait in registers while the gate's gradient occupies shared memory.
  struct Waiting {
    mxfp8::Block grad_up, weighted;
  };

  // Differentiates this lane's block of one row, and stores the forms along rows. It leaves the gate's
  // gradient in shared memory, and returns the other two outputs. A row past the tile's end gives zeros.
  template <class At>
  static __device__ __forceinline__ Waiting take_row(const PkEpilogue& epilogue, const Tile& tile, int first,
                                                     int row, Inputs& inputs, At at) {
    const bool live = first + row < tile.rows;
    mxfp8::Block grad_gate{};
    Waiting others{};
    if (!__any_sync(kWholeWarp, live)) return grad_gate.write_row(row, at), others;
    float dots[mxfp8::kBlockChunks];
    moe::with_activation<PK_GATED>(epilogue.activation, [&]<PkActivationKind kKind>() {
#pragma unroll
      for (int i = 0; i < mxfp8::kBlockChunks; ++i) {
        const moe::Vector gradient =
            moe::Vector::of(*at(row, (mxfp8::own_block() * mxfp8::kBlockChunks + i) ^ row % 8));
        const moe::Derivatives outputs =
            moe::derivatives<kKind>(epilogue, gradient, {inputs.hidden[i], {}, inputs.weight}, false, {});
        grad_gate.set_chunk(i, outputs.grad_gate.bits());
        others.grad_up.set_chunk(i, outputs.grad_up.bits());
        others.weighted.set_chunk(i, outputs.weighted.bits());
        dots[i] = outputs.dot;
      }
    });
#pragma unroll
    for (int i = 0; i < mxfp8::kBlockChunks; ++i) inputs.fetch(epilogue, tile, first + row + kBoxRows, i);
    if (!__all_sync(kWholeWarp, live) && !live) grad_gate = {}, others = {};
    // The terms are added in the order that `sum_among_lanes` uses in the BF16 epilogue, so the bits match.
    const float dot = sum_among_lanes<2>(__fadd_rn(__fadd_rn(dots[0], dots[1]), __fadd_rn(dots[2], dots[3])));
    if (live && lane_index() % 2 == 0) {
      epilogue.dots[int64_t(tile.row + first + row) * moe::dots_per_row(epilogue) +
                    tile.column / PK_DOT_VALUES + mxfp8::own_block() / 2] = dot;
    }
    __syncwarp();
    grad_gate.write_row(row, at);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const mxfp8::SpanTarget to = target(epilogue.quantized.rows, 2 * epilogue.width, tile.row + first,
                                          tile.scale_row + first, tile.column + half * epilogue.width);
      const mxfp8::BlockCodes codes =
          mxfp8::BlockQuantizer(half == 0 ? grad_gate : others.grad_up, true).in_span(PK_REBASE_ALWAYS);
      to.store_codes(row, codes, live ? mxfp8::kSpanBlocks : 0);
      to.store_scale(row, codes.scale);
    }
    return others;
  }

  // Quantizes the 128 x 128 values in shared memory along their columns, and stores them transposed.
  template <class At>
  static __device__ __forceinline__ void take_columns(const mxfp8::SpanTarget& to, int live_rows,
                                                      Shared& shared, At at) {
    const int thread = own_thread(), team = uniform(thread / kWarpgroupSize);
    const bool live = mxfp8::own_block() * mxfp8::kBlock < live_rows;
#pragma unroll 1
    for (int turn = 0; turn < 2; ++turn) {
      const int column = (turn * kThreads + thread) / mxfp8::kSpanBlocks;
      mxfp8::Block block;
      block.read_column(column, at);
      const mxfp8::BlockQuantizer quantizer(block, true);
      const mxfp8::BlockCodes codes =
          quantizer.in_slab(shared.tops[team].find(quantizer.scale(), team, turn), live, PK_REBASE_ALWAYS);
      to.store_codes(column, codes);
      to.store_scale(column, live ? codes.scale : 0);
    }
  }
};

}  // namespace prime_kernels::gemm::sm90
