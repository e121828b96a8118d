// An activation or its derivative, after a GEMM that has no such epilogue.
#include "common/launch.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;

// A warp takes a row at a time.
template <PkFinish kFinish>
__global__ __launch_bounds__(kThreads) void finish_rows(const __grid_constant__ PkActivationStep step,
                                                        const PkGroups groups, const void* result) {
  constexpr int kWarps = kThreads / kWarpSize;
  const UncoveredRows uncovered(groups, groups.rows, live_rows(groups), threadIdx.x, kThreads);
  fill_uncovered(step, uncovered);
  with_activation(step.kind, [&]<PkActivationKind kKind>() {
    for (int row = blockIdx.x * kWarps + warp_index(); row < uncovered.covered(); row += gridDim.x * kWarps) {
      const int group = step.bias ? group_of_row(groups, row) : 0;
#pragma unroll 1
      for (int first = 0; first < step.width; first += kWarpSize * kVectorValues) {
        const int own = first + lane_index() * kVectorValues, column = min(own, step.width - kVectorValues);
        const int64_t index = int64_t(row) * step.width + column;
        const GateAndUp bias = GateAndUp::bias(step, group, column);
        if constexpr (kFinish == PK_DIFFERENTIATE) {
          differentiate<kKind>(step, row, column, own == column, Vector::load(result, index),
                               Saved::load(step, row, column), bias);
        } else if (own == column) {
          activate<kKind>(GateAndUp::load(step, result, row, column), bias).store(step.out, index);
        }
      }
    }
  });
}

}  // namespace
}  // namespace prime_kernels::moe

int pk_finish_rows(const PkActivationStep* step, PkGroups groups, const void* result, int32_t grid,
                   void* stream) {
  using namespace prime_kernels;
  const LaunchShape shape{grid, moe::kThreads};
  if (step->finish == PK_ACTIVATE)
    return launch<moe::finish_rows<PK_ACTIVATE>>(shape, stream, *step, groups, result);
  return launch<moe::finish_rows<PK_DIFFERENTIATE>>(shape, stream, *step, groups, result);
}
