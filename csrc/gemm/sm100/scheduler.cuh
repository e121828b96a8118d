// The order in which the thread blocks of CUTLASS's grouped GEMM take their tiles. It has run in an
// interpreter, not on the chip.
//
// A gated activation needs the same columns of the gate projection and of the up projection, which lie half a
// matrix apart. CUTLASS cannot load one tile from two places. So its scheduler is shown only the gate's
// columns, and each thread block follows a gate tile with the matching up tile.
#pragma once

#include "gemm/sm100/cutlass.cuh"

// arguments.cuh includes CuTe, so it must come after cutlass.cuh.
#include "gemm/sm100/arguments.cuh"

namespace prime_kernels::gemm::sm100 {

// The columns of a thread block's tile. A pair of thread blocks has twice as many.
constexpr int kBlockColumns = PK_SM100_BLOCK_COLUMNS;

// Each group's shape, which the mainloop, the scheduler and the epilogue may each see differently.
struct GroupShapes : cutlass::gemm::GroupProblemShape<ProblemShape> {
  // The width of the gate projection if a gated activation is fused, and otherwise 0. The host makes sure
  // that it is a multiple of the tile's columns.
  int gate_columns = 0;
  // Whether the GEMM's result is stored, and not only its activation.
  bool stores_result = true;
  int max_columns = INT_MAX, max_rows = INT_MAX;

  __host__ __device__ ProblemShape get_problem_shape(int group) const {
    const auto [columns, rows, k] = problem_shapes[group];
    return {min(columns, max_columns), min(rows, max_rows), k};
  }

  // The part of each group that CUTLASS's scheduler cuts into tiles.
  GroupShapes scheduled() const {
    GroupShapes shapes = *this;
    if (gate_columns > 0) shapes.max_columns = gate_columns;
    return shapes;
  }

  // The part of each group that TMA stores. CUTLASS cannot turn its stores off at run time, but TMA skips
  // whatever lies outside the tensor. A tensor cannot be empty, so an unwanted result is shrunk to eight
  // values, which land in `Arguments::discarded`.
  __device__ GroupShapes stored() const {
    GroupShapes shapes = *this;
    if (!stores_result) shapes.max_columns = kChunkValues, shapes.max_rows = 1;
    return shapes;
  }
};

template <int kStages>
class GateThenUpScheduler
    : public cutlass::gemm::kernel::detail::PersistentTileSchedulerSm100Group<GroupShapes, kStages> {
  using Base = cutlass::gemm::kernel::detail::PersistentTileSchedulerSm100Group<GroupShapes, kStages>;

 public:
  template <class... Others>
  static auto to_underlying_arguments(const GroupShapes& shapes, const Others&... others) {
    return Base::to_underlying_arguments(shapes.scheduled(), others...);
  }

  __device__ GateThenUpScheduler(typename Base::CLCResponse* responses, const typename Base::Params& params,
                                 dim3 block_in_cluster)
      : Base(responses, params, block_in_cluster),
        gate_tiles_(params.params_sm90_.problem_shapes_.gate_columns / kBlockColumns) {}

  // Returns the next tile, and whether that tile came out of the scheduler warp's pipeline. The scheduler
  // warp hands out only gate tiles if the activation is gated. Each warp that loads, multiplies or stores
  // then derives the up tile from the gate tile that it has. CUTLASS's stream-K scheduler also returns work
  // that did not come from the pipeline.
  template <class Pipeline, class State>
  __device__ __forceinline__ auto fetch_next_work(typename Base::WorkTileInfo tile, Pipeline& pipeline,
                                                  State state) {
    if (tile.M_idx >= gate_tiles_) return Base::fetch_next_work(tile, pipeline, state);
    tile.M_idx += gate_tiles_;
    return cute::make_tuple(tile, false);
  }

 private:
  int gate_tiles_;
};

}  // namespace prime_kernels::gemm::sm100

// CUTLASS picks a grouped kernel's scheduler by the type of its shapes.
template <class TileShape, class ClusterShape, uint32_t kStages>
struct cutlass::gemm::kernel::detail::TileSchedulerSelector<
    cutlass::gemm::GroupScheduler, cutlass::arch::Sm100, TileShape, ClusterShape, kStages,
    prime_kernels::gemm::sm100::GroupShapes> {
  using Scheduler = prime_kernels::gemm::sm100::GateThenUpScheduler<kStages>;
};
