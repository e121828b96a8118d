// BF16 operands, both read by wgmma from where TMA put them.
#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

template <PkProduct kProductValue>
struct Bf16 {
  static constexpr PkProduct kProduct = kProductValue;
  using Epilogue = Unscaled;
  static constexpr int kRows = PK_SM90_BF16_TILE_ROWS;
  static constexpr int kColumns = PK_SM90_BF16_TILE_COLUMNS;
  static constexpr int kSlabs = 1;
  static_assert(kColumns == kMultipliers * kSlabColumns);
  static constexpr int kCluster = PK_SM90_BF16_CLUSTER;
  static constexpr int kStages = 4;
  static constexpr int kOutBoxes = 2;
  static constexpr bool kTwoSyncs = true;
  static constexpr bool kDecodes = false;

  struct Stage {
    uint4 left[kRows / kBoxLines][kBoxChunks];
    uint4 right[kColumns / kBoxLines][kBoxChunks];
  };
  static constexpr int kLoadedBytes = sizeof(Stage);

  // The box of a weight gradient's operand that starts at `outer`. Rows past the group's end become zeros.
  static __device__ int4 group_rows_box(StageContext at, int outer) {
    return tma::ragged(outer, at.tile.depth_begin + at.depth(), at.tile.depth - at.depth());
  }

  static __device__ int4 left_box(StageContext at, int first) {
    if (kProduct == PK_WEIGHT_GRADIENT) return group_rows_box(at, at.tile.row + first);
    return tma::ragged(at.depth(), at.tile.row + first, at.tile.rows - first);
  }

  static __device__ int4 right_box(StageContext at, int first) {
    const int column = at.tile.column + first;
    if (kProduct == PK_WEIGHT_GRADIENT) return group_rows_box(at, column);
    if (kProduct == PK_INPUT_GRADIENT) return {column, at.depth(), at.tile.group};
    return {at.depth(), column, at.tile.group};
  }

  static __device__ __forceinline__ void load(Stage& stage, StageContext at, const PkGemm&, const PkGemmMaps& maps,
                                              int rank, Barrier& loaded) {
#pragma unroll
    for (int i = 0; i < kRows / kBoxLines; i += kCluster) {
      tma::multicast<kCluster>(stage.left[i + rank], maps.left.data, left_box(at, (i + rank) * kBoxLines), loaded);
    }
#pragma unroll
    for (int i = 0; i < kColumns / kBoxLines; ++i) {
      tma::load(stage.right[i], maps.right.data, right_box(at, i * kBoxLines), loaded);
    }
  }

  template <int kSums, class Feed>
  static __device__ __forceinline__ void accumulate(float (&sums)[kSlabs][kSums], Feed feed, int depth,
                                                    int first_slab, int) {
    int previous = -1;
#pragma unroll 1
    for (int done = 0; done < depth; done += kStageDepth) {
      const int slot = feed.take();
      wgmma::begin_batch();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma::issue(sums[0], wgmma::Descriptor<kRightMajor<kProduct>>(feed[slot].right[first_slab], step),
                     wgmma::Descriptor<kLeftMajor<kProduct>>(feed[slot].left[0], step));
      }
      wgmma::commit_batch();
      wgmma::wait<1>();
      if (previous >= 0) feed.free(previous);
      previous = slot;
    }
    wgmma::wait<0>();
    if (previous >= 0) feed.free(previous);
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_bf16(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm90;
  switch (gemm->product) {
    case PK_FORWARD:
      return launch_gemm<Bf16<PK_FORWARD>>(*gemm, *maps, grid, stream);
    case PK_INPUT_GRADIENT:
      return launch_gemm<Bf16<PK_INPUT_GRADIENT>>(*gemm, *maps, grid, stream);
    case PK_WEIGHT_GRADIENT:
      return launch_gemm<Bf16<PK_WEIGHT_GRADIENT>>(*gemm, *maps, grid, stream);
  }
  return cudaErrorInvalidValue;
}
