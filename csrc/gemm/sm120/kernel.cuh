// The GEMM for sm_120 and sm_121 (compiled, not run there), on block-scaled mma.sync. Codes and scales go to
// the tensor cores as they are. Two thread blocks fit a multiprocessor, so one's epilogue hides behind the
// other's mainloop.
//
// An Instruction has multiply<kFormat>(acc[4], a[4], b[2], a_scales, b_scales): see fragments.cuh.
#pragma once

#include "common/launch.cuh"
#include "common/packed.cuh"
#include "gemm/sm120/fragments.cuh"
#include "gemm/warp_tile.cuh"
#include "gemm/window.cuh"

namespace prime_kernels::gemm::sm120 {

using namespace warp_tile;
static_assert(kRows == scale_layout::kTileRows && kColumns == scale_layout::kTileRows);

// A row of shared memory holds four K steps. One half of every row is refilled while the other is multiplied.
constexpr int kHalfSteps = kSteps / 2;
constexpr int kHalfChunks = kSmemRowChunks / 2;

struct OperandBuffer {
  uint4 codes[kRows * kSmemRowChunks];
  // For each K step, the tile that has its scales.
  uint4 scales[kSteps][kWarpSize];
};

template <PkFormat kFormat>
constexpr int kStepValues = fragments::kStepBytes * kCodesPerByte<kFormat>;

// Whatever lies outside the operand becomes zero.
template <PkFormat kFormat>
class Loader {
 public:
  __device__ Loader(const PkOperand& operand, const Window& window)
      : codes_(static_cast<const uint8_t*>(operand.data) +
               ((window.first_row + smem_row()) * window.row_width + window.first_value) /
                   kCodesPerByte<kFormat> +
               chunk() * sizeof(uint4)),
        scales_(operand.block_scales + scale_layout::row_offset(window.scale_row, window.row_width / kBlock) +
                scale_layout::block_offset(window.first_value / kBlock) + lane_index() * sizeof(uint4)),
        row_bytes_(window.row_width / kCodesPerByte<kFormat>),
        rows_(window.mn - smem_row()) {}

  // Fills `half` with the values of K from `first` on. K ends at `k`.
  __device__ __forceinline__ void load(OperandBuffer& buffer, int half, uint32_t first, int k) const {
    const uint8_t* codes = codes_ + first / kCodesPerByte<kFormat>;
    const bool within = first + chunk() * sizeof(uint4) * kCodesPerByte<kFormat> < k;
#pragma unroll
    for (int i = 0; i < kRows; i += kThreads / kHalfChunks) {
      copy_or_zero(buffer.codes + swizzled(i + smem_row(), half * kHalfChunks + chunk()),
                   codes + int64_t(i) * row_bytes_, within && i < rows_);
    }
    if (const int step = threadIdx.x / kWarpSize; step < kHalfSteps) {
      const uint32_t value = first + step * kStepValues<kFormat>;
      const uint32_t tile = value / (kBlock * scale_layout::kTileBlocks);
      copy_or_zero(&buffer.scales[half * kHalfSteps + step][lane_index()],
                   scales_ + int64_t(tile) * scale_layout::kTileBytes, value < k);
    }
  }

 private:
  static constexpr int kBlock = kBlockValues<kFormat>;

  // Eight lanes write two rows that are four apart, which the swizzle sends to different banks.
  static __device__ int smem_row() {
    return threadIdx.x / 32 * 8 + threadIdx.x / 4 % 2 * 4 + threadIdx.x / 8 % 4;
  }
  static __device__ int chunk() { return threadIdx.x % kHalfChunks; }

  const uint8_t* codes_;
  const uint8_t* scales_;
  int row_bytes_;
  int rows_;
};

// One K step of 16 rows or columns, with its scales, in registers.
template <PkFormat kFormat, bool kIsA>
struct ScaledFragment : BoxFragment {
  // B's fragment serves two instructions, of 8 columns each.
  uint32_t scales[kIsA ? 1 : 2];

  // `first` is the warp's first row in the buffer, and `remaining` is what is left of K from this step on.
  __device__ __forceinline__ void load(const OperandBuffer& buffer, int first, int index, int step,
                                       int remaining) {
    BoxFragment::load<Major::kK, kIsA>(buffer.codes + first * kSmemRowChunks, index, step);
    const int smem_row =
        first + (kIsA ? fragments::a_scale_row(lane_index()) : fragments::b_scale_column(lane_index()));
    const uint8_t* own = reinterpret_cast<const uint8_t*>(buffer.scales[step]) +
                         int(scale_layout::row_offset(smem_row, scale_layout::kTileBlocks));
#pragma unroll
    for (int i = 0; i < sizeof(scales) / sizeof(uint32_t); ++i) {
      // The two offsets can be added, as the two parts of the row's index share no bit.
      const uint8_t* bytes =
          own + int(scale_layout::row_offset(16 * index + 8 * i, scale_layout::kTileBlocks));
      // An NVFP4 step may be half padding, whose scales may hold anything.
      scales[i] = kFormat == PK_MXFP8 ? bytes[step]
                                      : *reinterpret_cast<const uint32_t*>(bytes) &
                                            (remaining < kStepValues<kFormat> ? 0xFFFFu : ~0u);
    }
  }
};

template <class Instruction, PkFormat kFormat, PkProduct kProduct>
__global__ __launch_bounds__(kThreads, 2) void grouped_gemm(const __grid_constant__ PkGemm gemm) {
  __shared__ __align__(128) OperandBuffer buffers[2];
  // The tile waits in shared memory for the epilogue, since the mainloop has no registers to spare.
  __shared__ Tile kept_tile;

  fill_uncovered_rows<kProduct>(gemm, threadIdx.x, kThreads);
  const Tile tile = TileScheduler<kProduct, kRows, kRows, kColumns>(gemm).find(blockIdx.x);
  if (tile.rows == 0) return;
  if (threadIdx.x == 0) kept_tile = tile;

  constexpr int kStep = kStepValues<kFormat>;
  const int k = uniform(tile.k);
  const Loader<kFormat> a_loader(gemm.a, a_window<kProduct>(gemm, tile));
  const Loader<kFormat> b_loader(gemm.b, b_window<kProduct>(gemm, tile));
  const auto load = [&](int half, int first) {
    a_loader.load(buffers[0], half, first, k);
    b_loader.load(buffers[1], half, first, k);
  };
  // After this barrier, the other half has landed, and every warp has read this half into registers.
  const auto refill = [&](int half, int first) {
    wait_for_copies();
    __syncthreads();
    load(half, first);
  };

  const int warp = warp_index();
  const int row = warp % (kRows / kWarpSide) * kWarpSide, column = warp / (kRows / kWarpSide) * kWarpSide;
  load(0, 0);
  refill(1, kHalfSteps * kStep);
  ScaledFragment<kFormat, true> a[kFragments];
  ScaledFragment<kFormat, false> b[2][kFragments];
  const auto load_fragments = [&](int step, int i, int done) {
    a[i].load(buffers[0], row, i, step, k - done);
    b[step % 2][i].load(buffers[1], column, i, step, k - done);
  };
#pragma unroll
  for (int i = 0; i < kFragments; ++i) load_fragments(0, i, 0);
  Accumulators acc = {};
#pragma unroll 1
  for (int done = 0; done < k; done += kSteps * kStep) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int next = done + (step + 1) * kStep;
      if ((step + 1) % kHalfSteps == 0) refill(step / kHalfSteps, next + kHalfSteps * kStep);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kFragments; ++j) {
          const auto& pair = b[step % 2][j / 2];
          Instruction::template multiply<kFormat>(acc[i][j], a[i].pairs, pair.pairs + j % 2 * 2,
                                                  a[i].scales[0], pair.scales[j % 2]);
        }
        load_fragments((step + 1) % kSteps, i, next);
      }
    }
  }
  wait_for_copies();
  __syncthreads();
  using Scaling = std::conditional_t<kFormat == PK_NVFP4, Nvfp4GlobalScales<1>, Unscaled>;
  store<Scaling>(gemm, kept_tile, row, column, acc, buffers[warp / 2].codes + warp % 2 * kBoxChunks);
}

template <class Instruction>
cudaError_t launch_gemm(const PkGemm& gemm, int grid, void* stream) {
  return with_packed_product(gemm, [&]<PkFormat kFormat, PkProduct kProduct>() {
    return launch<grouped_gemm<Instruction, kFormat, kProduct>>({grid, kThreads}, stream, gemm);
  });
}

}  // namespace prime_kernels::gemm::sm120
