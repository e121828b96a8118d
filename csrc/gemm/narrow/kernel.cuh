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
  static constexpr int kHeaderKib = Shape::kColumns > 128 ? 2 : 1;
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
    float column_factors[Epilogue::kHasFactors ? Shape::kColumns : 1];
  };

  __device__ Kernel(const PkGemm& gemm, const Maps& maps, Shared& shared)
      : gemm_(gemm), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    if (threadIdx.x < kStages) {
      shared_.freed[threadIdx.x].init(Shape::kWarps);
      shared_.loaded[threadIdx.x].init(Gpu::kOwnArrivals + kWarpSize);
      Gpu::start(maps_);
    }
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
    sync_multipliers();
    if (gemm_.out) store();
    if (gemm_.step.finish == PK_ACTIVATE) activate();
  }

 private:
  __device__ bool is_gated() const {
    return gemm_.step.finish == PK_ACTIVATE && moe::is_gated(gemm_.step.kind);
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
    const int stages = ceil_div(gemm_.depth, Stage::kDepth);
    RingPosition<kStages> position;
#pragma unroll 1
    for (int index = 0; index < stages + kLag; ++index, position.advance()) {
      if (index < stages) {
        position.wait_freed(shared_.freed);
        weights.load(shared_.stages[position.slot], index, shared_.loaded[position.slot]);
        rows.load(shared_.stages[position.slot], index);
      }
      if constexpr (Format::kHasLeftScales) {
        commit_copies();
        if (index < kLag) continue;
        wait_for_copies_but<kLag>();
        __syncwarp();
        const int slot = (index - kLag) % kStages;
        Format::prepare(shared_.stages[slot], shared_.tile.rows,
                        gemm_.depth - (index - kLag) * Stage::kDepth);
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
    RingPosition<kStages> position;
#pragma unroll 1
    for (int depth = gemm_.depth; depth > 0; depth -= Stage::kDepth, position.advance()) {
      position.wait_filled(shared_.loaded);
      Format::multiply(sums, shared_.stages[position.slot], pieces, depth);
      shared_.freed[position.slot].arrive_as_warp();
    }
    sync_multipliers();
#pragma unroll
    for (int i = 0; i < kPieces; ++i)
      round_piece(sums[i], (warp_index() * kPieces + i) * kPieceColumns + lane_index() / 4);
  }

  // sums[4 i + 2 j + k] is row 8 i + 2 (lane % 4) + k, and 8 j past `column`.
  template <int kSums>
  __device__ __forceinline__ void round_piece(float (&sums)[kSums], int column) {
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int row = i / 2 * kRowStep + 2 * (lane_index() % 4), lower = i % 2;
      float2 row_factors{};
      float column_factor{};
      if constexpr (Epilogue::kHasFactors) {
        row_factors = *reinterpret_cast<const float2*>(shared_.row_factors + row);
        column_factor = shared_.column_factors[column + 8 * lower];
      }
      // Asynchronous tensor cores wrote these behind the compiler's back.
      asm volatile("" : "+f"(sums[2 * i]), "+f"(sums[2 * i + 1]));
      const uint32_t pair = bf16x2::pack(Epilogue::apply(sums[2 * i], row_factors.x, column_factor),
                                         Epilogue::apply(sums[2 * i + 1], row_factors.y, column_factor));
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

  __device__ __forceinline__ void activate() const {
    const PkActivationStep& step = gemm_.step;
    moe::with_activation(step.kind, [&]<PkActivationKind kKind>() {
      constexpr bool kGated = kKind != PK_RELU2;
      constexpr int kChunks = (kGated ? Shape::kHalfColumns : Shape::kColumns) / kChunkValues;
      const int chunk = threadIdx.x % kChunks, column = shared_.tile.column + chunk * kChunkValues;
      if (column >= step.width) return;
      const moe::GateAndUp bias = moe::GateAndUp::bias(step, shared_.tile.group, column);
#pragma unroll 1
      for (int row = threadIdx.x / kChunks; row < shared_.tile.rows; row += Shape::kMultipliers / kChunks) {
        const moe::GateAndUp hidden{moe::Vector::of(shared_.result[row][chunk]),
                                    moe::Vector::of(shared_.result[row][chunk + kGated * kChunks])};
        moe::activate<kKind>(hidden, bias)
            .store(step.out, int64_t(shared_.tile.row + row) * step.width + column);
      }
    });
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
    if (plan.rows != Shape::kRows || plan.columns != Shape::kColumns) return;
    status = launch<narrow_gemm<Format, Shape>, sizeof(typename Kernel<Format, Shape>::Shared)>(
        {.grid = plan.grid, .threads = Shape::kThreads, .follows = true}, stream, gemm, maps);
  };
  (launch_if_named.template operator()<Shapes>(), ...);
  return status;
}

}  // namespace prime_kernels::gemm::narrow
