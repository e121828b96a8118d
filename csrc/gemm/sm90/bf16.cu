// BF16 operands, both read by wgmma from where TMA put them.
#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

template <PkProduct kProductValue>
struct Bf16 : Bf16Tiling {
  static constexpr PkProduct kProduct = kProductValue;
  using Epilogue = Unscaled;
  static constexpr int kStages = 4;

  struct Stage {
    uint4 left[kRows / kBoxLines][kBoxChunks];
    uint4 right[kMultipliers][kBoxChunks];
  };
  static constexpr int kLoadedBytes = sizeof(Stage);

  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& loaded, Gathered gathered) {
    const int depth = index * kStageDepth;
    // A weight gradient sums over the group's rows. Those past its end become zeros.
    const auto group_rows_box = [&](int outer) {
      return tma::ragged(outer, tile.depth_begin + depth, tile.depth - depth);
    };
    load_left(stage.left, tile, maps.left.data, loaded, gathered, [&](int row) {
      return kProduct == PK_WEIGHT_GRADIENT ? group_rows_box(tile.row + row) : tile.left_box(depth, row);
    });
    if (gathered == Gathered::kRight) return;
#pragma unroll
    for (int i = 0; i < kMultipliers; ++i) {
      const int column = tile.column_of(i);
      const tma::Corner box = kProduct == PK_WEIGHT_GRADIENT  ? group_rows_box(column)
                              : kProduct == PK_INPUT_GRADIENT ? tma::Corner(column, depth, tile.group)
                                                              : tma::Corner(depth, column, tile.group);
      tma::load(stage.right[i], maps.right.data, box, loaded);
    }
  }

  template <int kSums, class Feed>
  static __device__ __forceinline__ void accumulate(float (&sums)[kSums], Feed feed, const Tile& tile,
                                                    int multiplier, int) {
    const int depth = uniform(tile.depth);
    int previous = -1;
#pragma unroll 1
    for (int done = 0; done < depth; done += kStageDepth) {
      const int slot = feed.take();
      wgmma::begin_batch();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        wgmma::issue(sums, wgmma::Descriptor<kRightMajor<kProduct>>(feed[slot].right[multiplier], step),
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
      return launch_gemm<Bf16<PK_FORWARD>, Store, Activate, Pointwise>(*gemm, *maps, grid, stream);
    case PK_INPUT_GRADIENT:
      return launch_gemm<Bf16<PK_INPUT_GRADIENT>, Store, Differentiate>(*gemm, *maps, grid, stream);
    case PK_WEIGHT_GRADIENT:
      return launch_gemm<Bf16<PK_WEIGHT_GRADIENT>, Store>(*gemm, *maps, grid, stream);
    default:
      return cudaErrorInvalidValue;
  }
}
