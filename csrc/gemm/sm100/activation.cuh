// Fuses an activation, or its derivative, into CUTLASS's epilogue. It has run in an interpreter, not on the
// chip.
//
// CUTLASS's epilogue cuts a tile into subtiles. It rounds each to BF16 and writes it to shared memory, for
// TMA to store. Between the two barriers around that store, the epilogue's threads read the subtile back and
// run the code of moe/activation.cuh on it. The unfused pass runs the same code on the same BF16 values, so
// it has the same bits.
//
// For a gated activation, a thread block computes a gate tile and then the matching up tile (see
// scheduler.cuh). In between, the gate's values are kept in `epilogue.out`, which the activation then
// overwrites. The thread that writes a gate value is the one that reads it back, so that needs no
// synchronization.
#pragma once

#include "gemm/sm100/scheduler.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::gemm::sm100 {

namespace fusion = cutlass::epilogue::fusion;

struct ActivationArguments {
  PkEpilogue epilogue;
  PkGroups groups;
};

// The callbacks that CUTLASS's epilogue makes in one thread for one tile. The thread takes eight columns, in
// every eighth row. `Subtile` is the layout of a subtile in shared memory, indexed by (column, row).
template <bool kActivates, bool kDifferentiates, int kTileRows, class Subtile>
class ActivationCallbacks : public fusion::EmptyConsumerStoreCallbacks {
 public:
  __device__ __forceinline__ ActivationCallbacks(const ActivationArguments& arguments, int column_tile,
                                                 int row_tile, int group, int thread)
      : epilogue_(arguments.epilogue), thread_(thread) {
    if (!is_active()) return;
    const RowRange rows = group_rows(arguments.groups, group);
    first_row_ = rows.begin + row_tile * kTileRows, end_row_ = rows.end;
    const bool is_gated = !differentiates() && moe::is_gated(epilogue_.activation);
    const int first_column = column_tile * kBlockColumns;
    is_gate_ = is_gated && first_column < epilogue_.width, is_up_ = is_gated && !is_gate_;
    const int column = first_column - (is_up_ ? epilogue_.width : 0) + column_in_tile();
    column_ = moe::readable(epilogue_, column), has_columns_ = column == column_;
    bias_ = moe::GateAndUp::bias(epilogue_, group, column_);
  }

  // The derivative reads tensors that the forward pass saved long ago, so this prefetches the tile's part of
  // them into L2.
  __device__ __forceinline__ void begin() {
    if (!differentiates()) return;
    const int lane_in_line = thread_ % kLineThreads;
#pragma unroll 1
    for (int row = first_row_ + row_in_step() + lane_in_line * kStepRows;
         row < min(first_row_ + kTileRows, end_row_); row += kLineThreads * kStepRows) {
      const int64_t index = int64_t(row) * moe::hidden_width(epilogue_) + column_;
      prefetch(epilogue_.hidden, index);
      if (moe::is_gated(epilogue_.activation)) prefetch(epilogue_.hidden, index + epilogue_.width);
      if (epilogue_.used) prefetch(epilogue_.used, int64_t(row) * epilogue_.width + column_);
    }
  }

  __device__ __forceinline__ void begin_loop(int, int subtile) {
    if (is_active()) load_ahead(first_row_ + subtile * kSubtileRows);
  }

  template <class Accumulators, class Results>
  __device__ __forceinline__ Results visit(const Accumulators&, int, int, int, const Results& results) {
    return results;
  }

  // Reduces nothing, and only records where the subtile will lie. CUTLASS offers that shared memory as a
  // workspace here, just before it writes the subtile there.
  template <class Workspace, class... Others>
  __device__ __forceinline__ void reduce(Workspace&& workspace, const Others&...) {
    subtile_ = workspace.data();
  }

  // Runs the activation or its derivative on one subtile. The whole subtile is in shared memory now, and
  // stays until every thread has returned from this call.
  __device__ __forceinline__ void tma_store(int, int subtile, int, bool) {
    if (!is_active()) return;
    const int first = first_row_ + subtile * kSubtileRows, rows = min(end_row_ - first, kSubtileRows);
#pragma unroll 1
    for (int done = 0; done < rows; done += kBatchRows) {
      // Only four warps run the epilogue, which is too few to hide a load. So the loads run a batch ahead.
      const Batch batch = ahead_;
      if (done + kBatchRows < rows) load_ahead(first + done + kBatchRows);
#pragma unroll
      for (int step = 0; step < kBatchSteps; ++step) {
        const int row = done + step * kStepRows + row_in_step();
        finish(first + row, has_columns_ && row < rows, result(row), batch[step]);
      }
    }
  }

 private:
  static constexpr int kThreads = 128, kRowThreads = kBlockColumns / moe::kVectorValues;
  // The threads whose columns share a cache line.
  static constexpr int kLineThreads = 128 / sizeof(moe::Vector);
  static constexpr int kStepRows = kThreads / kRowThreads, kBatchSteps = 2,
                       kBatchRows = kBatchSteps * kStepRows;
  static constexpr int kSubtileRows = decltype(cute::size<1>(Subtile{}))::value;
  static_assert(decltype(cute::size<0>(Subtile{}))::value == kBlockColumns && kSubtileRows % kBatchRows == 0);

  // What a thread reads from global memory for kBatchSteps of its rows. The forward activation reads only
  // `hidden.gate`, and only in an up tile.
  using Batch = cute::array<moe::Saved, kBatchSteps>;

  __device__ bool is_active() const { return epilogue_.kind != PK_STORE; }
  __device__ bool differentiates() const { return kDifferentiates && epilogue_.kind == PK_DIFFERENTIATE; }
  __device__ int column_in_tile() const { return thread_ % kRowThreads * moe::kVectorValues; }
  __device__ int row_in_step() const { return thread_ / kRowThreads; }

  __device__ moe::Vector* output(int row) const {
    return reinterpret_cast<moe::Vector*>(static_cast<uint16_t*>(epilogue_.out) +
                                          int64_t(row) * epilogue_.width + column_);
  }

  static __device__ void prefetch(const void* tensor, int64_t index) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(static_cast<const uint16_t*>(tensor) + index));
  }

  __device__ __forceinline__ moe::Vector result(int row) const {
    const auto subtile = cute::as_position_independent_swizzle_tensor(
        cute::make_tensor(cute::make_smem_ptr(subtile_), Subtile{}));
    return *reinterpret_cast<const moe::Vector*>(&subtile(column_in_tile(), row));
  }

  __device__ __forceinline__ void load_ahead(int first) {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) {
      const int row = first + step * kStepRows + row_in_step();
      if (row >= end_row_) continue;
      if (differentiates()) {
        ahead_[step] = moe::Saved::load(epilogue_, row, column_);
      } else if (is_up_) {
        // This kernel wrote the gate, so the read-only cache that `Vector::load` uses could be stale.
        ahead_[step].hidden.gate = *output(row);
      }
    }
  }

  // Whole warps call this, since the derivative sums across lanes. Only lanes that are `live` write.
  __device__ __forceinline__ void finish(int row, bool live, moe::Vector values,
                                         const moe::Saved& saved) const {
    if constexpr (kDifferentiates) {
      if (differentiates()) {
        return moe::with_activation<PK_OF_EXPERTS>(epilogue_.activation, [&]<PkActivationKind kKind>() {
          moe::differentiate<kKind>(epilogue_, row, column_, live, values, saved, bias_);
        });
      }
    }
    if constexpr (kActivates) {
      if (!is_gate_) {
        const moe::GateAndUp hidden{is_up_ ? saved.hidden.gate : values, values};
        moe::with_activation<PK_OF_EXPERTS, PK_IDENTITY>(epilogue_.activation, [&]<PkActivationKind kKind>() {
          values = moe::activate<kKind>(epilogue_, hidden, bias_);
        });
      }
      if (live) *output(row) = values;
    }
  }

  const PkEpilogue& epilogue_;
  int thread_, first_row_ = 0, end_row_ = 0, column_ = 0;
  bool has_columns_ = false, is_gate_ = false, is_up_ = false;
  moe::GateAndUp bias_{};
  Batch ahead_{};
  const cutlass::bfloat16_t* subtile_ = nullptr;
};

// How CUTLASS's builder lays out a subtile of this shape in shared memory.
template <class SubtileShape>
using SubtileAtom =
    decltype(cutlass::epilogue::collective::detail::sm100_get_epilogue_smem_swizzle_layout_atom<
             Stride<Major::kMN>, cutlass::bfloat16_t, SubtileShape>());

// The root of an epilogue visitor tree. It passes the result of its child through unchanged. With an epilogue
// of the kind PK_STORE, it does nothing else.
template <bool kActivates, bool kDifferentiates>
struct Activation : fusion::Sm90VisitorImpl<> {
  using Arguments = ActivationArguments;
  using Params = ActivationArguments;

  template <class Shapes>
  static Params to_underlying_arguments(const Shapes&, const Arguments& arguments, void*) {
    return arguments;
  }

  template <class Shapes>
  static bool can_implement(const Shapes&, const Arguments&) {
    return true;
  }

  template <class Shapes>
  static size_t get_workspace_size(const Shapes&, const Arguments&) {
    return 0;
  }

  template <class... Others>
  static cutlass::Status initialize_workspace(const Others&...) {
    return cutlass::Status::kSuccess;
  }

  Activation() = default;
  __host__ __device__ Activation(const Params& params, const SharedStorage&) : params_(&params) {}

  template <bool, class... Types>
  __device__ __forceinline__ auto get_consumer_store_callbacks(
      const fusion::ConsumerStoreArgs<Types...>& tile) {
    using SubtileShape = decltype(tile.epi_tile);
    using Subtile = decltype(cute::tile_to_shape(SubtileAtom<SubtileShape>{},
                                                 cute::product_each(cute::shape(SubtileShape{})),
                                                 cute::Step<cute::_2, cute::_1>{}));
    constexpr int kTileRows = decltype(cute::size<1>(tile.tile_shape_mnk))::value;
    const auto [column_tile, row_tile, k, group] = tile.tile_coord_mnkl;
    return ActivationCallbacks<kActivates, kDifferentiates, kTileRows, Subtile>(
        *params_, column_tile, row_tile, group, tile.thread_idx);
  }

  const Params* params_;
};

}  // namespace prime_kernels::gemm::sm100

// CUTLASS unrolls its loop over subtiles, and delays each subtile's store to the next iteration, unless the
// activation is "heavy". This marks ours as heavy. ActivationCallbacks needs `begin_loop` and `tma_store` to
// see the same subtile, and is too long to be unrolled.
template <bool kActivates, bool kDifferentiates, class Child>
struct cutlass::epilogue::fusion::FusionCallbacksTraits<cutlass::epilogue::fusion::Sm90EVT<
    prime_kernels::gemm::sm100::Activation<kActivates, kDifferentiates>, Child>>
    : FusionCallbacksTraits<Child> {
  struct Operation : FusionOperation {
    struct ActivationFn {
      static constexpr bool kIsHeavy = true;
    };
  };
};
