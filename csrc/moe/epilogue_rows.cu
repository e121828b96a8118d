// Runs the activation or its derivative as a separate kernel, after a GEMM that does not fuse its epilogue.
#include "common/launch.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::moe {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;

// Each warp takes 256 consecutive values of a row at a time.
template <PkEpilogueKind kEpilogue>
__global__ __launch_bounds__(kThreads) void epilogue_rows(const __grid_constant__ PkEpilogue epilogue,
                                                          const PkGroups groups, const void* result) {
  constexpr int kWarps = kThreads / kWarpSize, kRun = kWarpSize * kVectorValues;
  pdl_wait();
  const UncoveredRows uncovered(groups, groups.rows, live_rows(groups), threadIdx.x, kThreads);
  fill_uncovered(epilogue, uncovered);
  // If there are fewer rows than warps, several warps share each row.
  const int warps = gridDim.x * kWarps, sharers = max(warps / max(groups.rows, 1), 1),
            rows_at_once = warps / sharers;
  const int warp = blockIdx.x * kWarps + warp_index();
  if (warp >= rows_at_once * sharers) return;
  for (int row = warp / sharers; row < uncovered.covered(); row += rows_at_once) {
    const int group = epilogue.bias ? group_of_row(groups, row) : 0;
#pragma unroll 1
    for (int first = warp % sharers * kRun; first < epilogue.width; first += sharers * kRun) {
      const int lane_column = first + lane_index() * kVectorValues,
                column = min(lane_column, epilogue.width - kVectorValues);
      const GateAndUp bias = GateAndUp::bias(epilogue, group, column);
      if constexpr (kEpilogue == PK_DIFFERENTIATE) {
        const Vector gradient = Vector::load(result, int64_t(row) * epilogue.width + column);
        const Saved saved = Saved::load(epilogue, row, column);
        with_activation<PK_OF_EXPERTS>(epilogue.activation, [&]<PkActivationKind kKind>() {
          differentiate<kKind>(epilogue, row, column, lane_column == column, gradient, saved, bias);
        });
      } else {
        const GateAndUp hidden = GateAndUp::load(epilogue, result, row, column);
        Vector activated;
        with_activation<PK_OF_EXPERTS, PK_IDENTITY>(epilogue.activation, [&]<PkActivationKind kKind>() {
          activated = activate<kKind>(epilogue, hidden, bias);
        });
        write_activated(epilogue, row, column, lane_column == column, activated);
      }
    }
  }
}

}  // namespace
}  // namespace prime_kernels::moe

int pk_epilogue_rows(const PkEpilogue* epilogue, PkGroups groups, const void* result, int32_t grid,
                     void* stream) {
  using namespace prime_kernels;
  const LaunchShape shape{.grid = grid, .threads = moe::kThreads, .pdl = true};
  if (epilogue->kind != PK_DIFFERENTIATE)
    return launch<moe::epilogue_rows<PK_ACTIVATE>>(shape, stream, *epilogue, groups, result);
  return launch<moe::epilogue_rows<PK_DIFFERENTIATE>>(shape, stream, *epilogue, groups, result);
}
