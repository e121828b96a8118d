// An activation or its derivative, after a GEMM that has no such epilogue.
#include "common/launch.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;

// A warp takes a run of a row at a time.
template <PkFinish kFinish>
__global__ __launch_bounds__(kThreads) void finish_rows(const __grid_constant__ PkActivationStep step,
                                                        const PkGroups groups, const void* result) {
  constexpr int kWarps = kThreads / kWarpSize, kRun = kWarpSize * kVectorValues;
  follow_previous_kernel();
  const UncoveredRows uncovered(groups, groups.rows, live_rows(groups), threadIdx.x, kThreads);
  fill_uncovered(step, uncovered);
  // With fewer rows than warps, several share each.
  const int warps = gridDim.x * kWarps, sharers = max(warps / max(groups.rows, 1), 1),
            rows_at_once = warps / sharers;
  const int warp = blockIdx.x * kWarps + warp_index();
  if (warp >= rows_at_once * sharers) return;
  for (int row = warp / sharers; row < uncovered.covered(); row += rows_at_once) {
    const int group = step.bias ? group_of_row(groups, row) : 0;
#pragma unroll 1
    for (int first = warp % sharers * kRun; first < step.width; first += sharers * kRun) {
      const int own = first + lane_index() * kVectorValues, column = min(own, step.width - kVectorValues);
      const GateAndUp bias = GateAndUp::bias(step, group, column);
      if constexpr (kFinish == PK_DIFFERENTIATE) {
        const Vector gradient = Vector::load(result, int64_t(row) * step.width + column);
        const Saved saved = Saved::load(step, row, column);
        with_activation<PK_OF_EXPERTS>(step.kind, [&]<PkActivationKind kKind>() {
          differentiate<kKind>(step, row, column, own == column, gradient, saved, bias);
        });
      } else {
        const GateAndUp hidden = GateAndUp::load(step, result, row, column);
        Vector activated;
        with_activation<PK_OF_EXPERTS, PK_OF_DENSE>(
            step.kind, [&]<PkActivationKind kKind>() { activated = activate<kKind>(hidden, bias); });
        write_activated(step, row, column, own == column, activated);
      }
    }
  }
}

}  // namespace
}  // namespace prime_kernels::moe

int pk_finish_rows(const PkActivationStep* step, PkGroups groups, const void* result, int32_t grid,
                   void* stream) {
  using namespace prime_kernels;
  const LaunchShape shape{.grid = grid, .threads = moe::kThreads, .follows = true};
  if (step->finish != PK_DIFFERENTIATE)
    return launch<moe::finish_rows<PK_ACTIVATE>>(shape, stream, *step, groups, result);
  return launch<moe::finish_rows<PK_DIFFERENTIATE>>(shape, stream, *step, groups, result);
}
