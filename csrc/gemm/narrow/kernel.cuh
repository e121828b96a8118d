// The forward GEMM for few rows a group, which is bound by reading the weights. A thread block takes one
// tile, and several share a multiprocessor, so that one's start and end hide behind the others' reads.
//
// It computes the transposed product: weights are the tensor cores' register operand, and rows lie on the
// side that narrows in steps of 8. It gathers, and may finish with an activation.
//
// Beside what stage.cuh asks, a Format supplies:
//   Epilogue
//   Gpu         its Maps and limits, `start`, and a WeightLoader that arrives kOwnArrivals times a stage
//   prepare     if it has left scales, the loader's work on a stage that has landed
//   multiply    adds a stage to the sums
#pragma once

#include "common/launch.cuh"
#include "gemm/barrier.cuh"
#include "gemm/narrow/rows.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::gemm::narrow {

template <class Format, class Shape>
class Kernel {
  using Stage = narrow::Stage<Format, Shape>;
  using Epilogue = typename Format::Epilogue;
  using Gpu = typename Format::Gpu;
  using Maps = typename Gpu::Maps;
  static constexpr int kPieces = Shape::kPieces;
  static constexpr int kHeaderKib = Shape::kColumns * sizeof(typename Epilogue::Column) > 512 ? 2 : 1;
  // Of Hopper's 228 KiB, less the driver's share.
  static constexpr int kRingBytes =
      std::min(228 / Shape::kOccupancy - 1 - kHeaderKib, Gpu::kMostRingKib) * 1024;
  static constexpr int kStages = std::clamp(kRingBytes / int(sizeof(Stage)), 2, 8);
  // The padding frees the transposing writes of bank conflicts.
  static constexpr int kResultChunks = Shape::kColumns / kChunkValues + 1;

 public:
  struct Shared {
    union {
      Stage stages[kStages];
      uint4 result[Shape::kRows][kResultChunks];
    };
    Barrier loaded[kStages], freed[kStages];
    Tile tile;
    alignas(8) float row_factors[Epilogue::kHasFactors ? Shape::kRows : 1];
    typename Epilogue::Column column_factors[Epilogue::kHasFactors ? Shape::kColumns : 1];
  };

  __device__ Kernel(const PkGemm& gemm, const Maps& maps, Shared& shared)
      : gemm_(gemm), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kStages) {
      shared_.freed[threadIdx.x].init(Shape::kWarps);
      shared_.loaded[threadIdx.x].init(Gpu::kOwnArrivals + kWarpSize);
      Gpu::start(maps_);
    }
    if (Shape::kRows == Tiny::kRows && !gemm_.groups.ends) prefetch_weights();
    follow_previous_kernel();
    const bool is_loader = warp_index() == Shape::kWarps;
    if (is_loader) find_tile();
    __syncthreads();
    const int rows = uniform(shared_.tile.rows);
    if (warp_index() == 0)
      moe::fill_uncovered(gemm_.step, fill_uncovered_rows<PK_FORWARD>(gemm_, lane_index(), kWarpSize));
    if (rows == 0) return;
    if (is_loader) return load_stages();

    if constexpr (Epilogue::kHasFactors) post_factors();
    multiply_narrowest<Shape::kRows>(rows);
    if (gemm_.sums) return;
    sync_multipliers();
    if (gemm_.out) store();
    if (gemm_.step.finish == PK_ACTIVATE) is_gated() ? activate<PK_GATED>() : activate<PK_UNGATED>();
  }

 private:
  // Of this thread block's split.
  __device__ uint32_t depth_begin() const { return blockIdx.y * gemm_.split_depth; }
  __device__ int own_depth() const { return min(gemm_.split_depth, int(gemm_.depth - depth_begin())); }

  __device__ bool is_gated() const {
    return gemm_.step.finish == PK_ACTIVATE && moe::is_gated(gemm_.step.kind);
  }

  // With one group the columns are known already, so their first weights can come into L2 while the kernel
  // before this one ends. More would hold up the first stage.
  __device__ __forceinline__ void prefetch_weights() const {
#if __CUDA_ARCH__ >= 900
    constexpr int kPrefetchedDepth = 1024;
    const int column = blockIdx.x * Shape::kColumns + threadIdx.x, first = depth_begin();
    if (threadIdx.x >= Shape::kColumns || column >= gemm_.columns) return;
    const char* weights =
        static_cast<const char*>(gemm_.right.data) + uint64_t(column) * Stage::weight_bytes(gemm_.depth);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights + Stage::weight_bytes(first)),
                 "r"(Stage::weight_bytes(min(gemm_.depth - first, kPrefetchedDepth))));
#endif
  }

  __device__ __forceinline__ void find_tile() {
    const uint32_t column_tiles = ceil_div(gemm_.columns, Shape::kColumns);
    find_rows<Shape::kRows>(shared_.tile, gemm_.groups, blockIdx.x / column_tiles);
    if (lane_index() > 0) return;
    shared_.tile.column = blockIdx.x % column_tiles * (is_gated() ? Shape::kHalfColumns : Shape::kColumns);
    shared_.tile.column_step = is_gated() ? gemm_.step.width : Shape::kHalfColumns;
  }

  static __device__ void sync_multipliers() {
    asm volatile("bar.sync 1, %0;" ::"n"(Shape::kMultipliers) : "memory");
  }

  __device__ __forceinline__ void load_stages() {
    const typename Gpu::template WeightLoader<Stage> weights(gemm_, maps_, shared_.tile);
    const RowLoader<Format, Shape> rows(gemm_, shared_.tile);
    // How far the preparing lags behind the copies.
    constexpr int kLag = Format::kHasLeftScales ? (kStages - 1) / 2 : 0;
    const int depth = own_depth(), stages = ceil_div(depth, Stage::kDepth);
    const int first = depth_begin() / Stage::kDepth;
    RingPosition<kStages> position;
#pragma unroll 1
    for (int index = 0; index < stages + kLag; ++index, position.advance()) {
      if (index < stages) {
        position.wait_freed(shared_.freed);
        weights.load(shared_.stages[position.slot], first + index, shared_.loaded[position.slot]);
        rows.load(shared_.stages[position.slot], first + index);
      }
      if constexpr (Format::kHasLeftScales) {
        commit_copies();
        if (index < kLag) continue;
        wait_for_copies_but<kLag>();
        __syncwarp();
        const int slot = (index - kLag) % kStages;
        Format::prepare(shared_.stages[slot], shared_.tile.rows, depth - (index - kLag) * Stage::kDepth);
        shared_.loaded[slot].arrive();
      } else {
        shared_.loaded[position.slot].arrive_after_copies();
      }
    }
    wait_for_copies();
  }

  // Of the GEMM, for one of the tile's.
  __device__ int column_of(uint32_t own) const {
    return shared_.tile.column_of(own / Shape::kHalfColumns) + own % Shape::kHalfColumns;
  }

  __device__ __forceinline__ void post_factors() {
    const int own = threadIdx.x;
    if (own < Shape::kRows) shared_.row_factors[own] = Epilogue::row_factor(gemm_, shared_.tile, own);
    if (own < Shape::kColumns)
      shared_.column_factors[own] = Epilogue::column_factor(gemm_, shared_.tile, column_of(own));
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply_narrowest(int rows) {
    constexpr int kNarrower = kWidth - (kWidth > 32 ? 2 : 1) * kRowStep;
    if constexpr (kNarrower > 0) {
      if (rows <= kNarrower) return multiply_narrowest<kNarrower>(rows);
    }
    Piece<Stage> pieces[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = {shared_.tile, int(threadIdx.x / kWarpSize * kPieces + i)};
    float sums[kPieces][kWidth / 2] = {};
    int previous = -1;
    RingPosition<kStages> position;
#pragma unroll 1
    for (int depth = own_depth(); depth > 0; depth -= Stage::kDepth, position.advance()) {
      position.wait_filled(shared_.loaded);
      // The compiler may put an arrival before an mma.sync, and so before the end of the reads that feed it.
      if (Shape::kIsDeep && previous >= 0) shared_.freed[previous].arrive_as_warp();
      Format::multiply(sums, shared_.stages[position.slot], pieces, depth);
      if (!Shape::kIsDeep) shared_.freed[position.slot].arrive_as_warp();
      previous = position.slot;
    }
    sync_multipliers();
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = (warp_index() * kPieces + i) * Shape::kPieceColumns + lane_index() / 4;
      gemm_.sums ? finish_piece<true>(sums[i], column) : finish_piece<false>(sums[i], column);
    }
  }

  // sums[4 i + 2 j + k] is row 8 i + 2 (lane % 4) + k, and 8 j past `column`.
  template <bool kKeepsSums, int kSums>
  __device__ __forceinline__ void finish_piece(float (&sums)[kSums], int column) {
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int row = i / 2 * kRowStep + 2 * (lane_index() % 4), lower = i % 2;
      if (lower >= Stage::kLaneColumns) continue;
      float2 row_factors{};
      typename Epilogue::Column column_factor{};
      if constexpr (Epilogue::kHasFactors) {
        row_factors = *reinterpret_cast<const float2*>(shared_.row_factors + row);
        column_factor = shared_.column_factors[column + 8 * lower];
      }
      // Asynchronous tensor cores wrote these behind the compiler's back.
      asm volatile("" : "+f"(sums[2 * i]), "+f"(sums[2 * i + 1]));
      const float2 result{Epilogue::apply(sums[2 * i], row_factors.x, column_factor),
                          Epilogue::apply(sums[2 * i + 1], row_factors.y, column_factor)};
      if constexpr (kKeepsSums) {
        keep_pair(gemm_, shared_.tile, row, shared_.tile.column + column + 8 * lower, result);
        continue;
      }
      const uint32_t pair = bf16x2::pack(result.x, result.y);
      reinterpret_cast<uint16_t*>(shared_.result[row])[column + 8 * lower] = pair;
      reinterpret_cast<uint16_t*>(shared_.result[row + 1])[column + 8 * lower] = pair >> 16;
    }
  }

  __device__ __forceinline__ void store() const {
    constexpr int kChunks = Shape::kColumns / kChunkValues;
    const int chunk = threadIdx.x % kChunks, column = column_of(chunk * kChunkValues);
    if (column >= gemm_.columns) return;
    for (int row = threadIdx.x / kChunks; row < shared_.tile.rows; row += Shape::kMultipliers / kChunks) {
      moe::Vector::of(shared_.result[row][chunk])
          .store(gemm_.out, int64_t(shared_.tile.row + row) * gemm_.columns + column);
    }
  }

  template <PkActivationKind... kKinds>
  __device__ __forceinline__ void activate() const {
    constexpr bool kGated = (moe::is_gated(kKinds) && ...);
    constexpr int kChunks = (kGated ? Shape::kHalfColumns : Shape::kColumns) / kChunkValues;
    const PkActivationStep& step = gemm_.step;
    const int chunk = threadIdx.x % kChunks, column = shared_.tile.column + chunk * kChunkValues;
    static_assert(Shape::kRows % (kWarpSize / kChunks) == 0);
    const int rows = shared_.tile.rows, in_warp = lane_index() / kChunks;
    const moe::GateAndUp bias =
        moe::GateAndUp::bias(step, shared_.tile.group, min(column, step.width - kChunkValues));
#pragma unroll 1
    for (int row = threadIdx.x / kChunks; row - in_warp < rows; row += Shape::kMultipliers / kChunks) {
      const moe::GateAndUp hidden{moe::Vector::of(shared_.result[row][chunk]),
                                  moe::Vector::of(shared_.result[row][chunk + kGated * kChunks])};
      moe::Vector activated;
      moe::with_activation<kKinds...>(
          step.kind, [&]<PkActivationKind kKind>() { activated = moe::activate<kKind>(hidden, bias); });
      const bool live = row < rows && column < step.width;
      if constexpr (!kGated) {
        moe::write_activated(step, shared_.tile.row + row, column, live, activated);
      } else if (live) {
        activated.store(step.out, int64_t(shared_.tile.row + row) * step.width + column);
      }
    }
  }

  const PkGemm& gemm_;
  const Maps& maps_;
  Shared& shared_;
};

template <class Format, class Shape>
__global__ __launch_bounds__(Shape::kThreads, Shape::kOccupancy - Format::Gpu::kSpareBlocks) void narrow_gemm(
    const __grid_constant__ PkGemm gemm, const __grid_constant__ typename Format::Gpu::Maps maps) {
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) uint4 shared[];
  using Own = Kernel<Format, Shape>;
  Own(gemm, maps, *reinterpret_cast<typename Own::Shared*>(shared)).run();
}

// Launches the Format with the Shape that the plan names, which is one of Shapes.
template <class Format, class... Shapes>
cudaError_t launch_gemm(const PkGemm& gemm, const typename Format::Gpu::Maps& maps, PkNarrowPlan plan,
                        void* stream) {
  cudaError_t status = cudaErrorInvalidValue;
  const auto launch_if_named = [&]<class Shape>() {
    if (plan.rows != Shape::kRows || plan.columns != Shape::kColumns || plan.deep != Shape::kIsDeep) return;
    status = launch<narrow_gemm<Format, Shape>, sizeof(typename Kernel<Format, Shape>::Shared)>(
        {.grid = dim3(plan.grid, plan.splits), .threads = Shape::kThreads, .follows = true}, stream, gemm,
        maps);
  };
  (launch_if_named.template operator()<Shapes>(), ...);
  return status;
}

}  // namespace prime_kernels::gemm::narrow
