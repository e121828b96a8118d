// The forward GEMM for few rows a group, which is bound by reading the weights. Several thread blocks share a
// multiprocessor. Each takes every gridDim.x'th tile, and loads the next one while it finishes the last.
//
// It computes the transposed product: weights are the tensor cores' register operand, and rows lie on the
// side that narrows in steps of 8. It gathers, and may finish with an activation.
//
// Beside what stage.cuh asks, a Format supplies:
//   Epilogue
//   Gpu         Maps, limits, `prefetch`, `fence`, and a WeightLoader that arrives kOwnArrivals times a
//               stage, and, if kHasBoxes, a BoxLoader
//   prepare     if it has left scales, the loader's work on a stage that has landed
//   multiply    adds a stage to the sums; the deep tile takes a `Decoded` in its place
#pragma once

#include "common/launch.cuh"
#include "gemm/barrier.cuh"
#include "gemm/narrow/finish.cuh"
#include "gemm/narrow/relay.cuh"
#include "gemm/narrow/rows.cuh"

namespace prime_kernels::gemm::narrow {

template <class Format, class Shape>
class Kernel {
  using Stage = narrow::Stage<Format, Shape>;
  using Finish = narrow::Finish<typename Format::Epilogue, Shape>;
  using Gpu = typename Format::Gpu;
  using Maps = typename Gpu::Maps;
  using OwnRelay = std::conditional_t<Shape::kIsDeep, Relay<Shape>, char>;
  static constexpr int kPieces = Shape::kPieces, kTileSlots = 2;
  static constexpr bool kHasBoxes = Gpu::kHasBoxes && !Format::kHasLeftScales && Shape::kRows > Tiny::kRows;
  static constexpr int kHeaderKib = ceil_div(sizeof(typename Finish::Factors) + sizeof(OwnRelay) + 256, 1024);
  // Of Hopper's 228 KiB, less the driver's share.
  static constexpr int kRingBytes =
      std::min(228 / Shape::kOccupancy - 1 - kHeaderKib, Gpu::kMostRingKib) * 1024;
  static constexpr int kStages = std::clamp(kRingBytes / int(sizeof(Stage)), 2, 8);

 public:
  struct Shared {
    Stage stages[kStages];
    OwnRelay relay;
    typename Finish::Factors factors;
    Tile tiles[kTileSlots];
    Barrier loaded[kStages], freed[kStages], tile_posted[kTileSlots], tile_freed[kTileSlots];
  };

  __device__ Kernel(const PkGemm& gemm, const Maps& maps, Shared& shared)
      : gemm_(gemm), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    if (warp_index() < Shape::kWarps) init_barriers();
    if (Shape::kRows == Tiny::kRows && !gemm_.groups.ends && warp_index() < Shape::kTeamWarps)
      prefetch_weights();
    follow_previous_kernel();
    if (warp_index() == Shape::kWarps) return load_tiles();
    if (warp_index() == 0)
      moe::fill_uncovered(gemm_.step, fill_uncovered_rows<PK_FORWARD>(gemm_, lane_index(), kWarpSize));
    multiply_tiles();
  }

 private:
  // Of this thread block's split.
  __device__ uint32_t depth_begin() const { return blockIdx.y * gemm_.split_depth; }
  __device__ int own_depth() const { return min(gemm_.split_depth, int(gemm_.depth - depth_begin())); }

  __device__ bool takes_boxes() const { return kHasBoxes && !gemm_.gather.sources; }

  static __device__ void sync_multipliers() {
    asm volatile("bar.sync 1, %0;" ::"n"(Shape::kMultipliers) : "memory");
  }

  __device__ __forceinline__ void init_barriers() {
    if constexpr (Shape::kIsDeep) shared_.relay.init();
    if (threadIdx.x < kTileSlots) {
      shared_.tile_posted[threadIdx.x].init(1);
      shared_.tile_freed[threadIdx.x].init(Shape::kMultipliers);
    }
    if (threadIdx.x < kStages) {
      shared_.freed[threadIdx.x].init(Shape::kTeamWarps * kWarpSize);
      shared_.loaded[threadIdx.x].init(Gpu::kOwnArrivals + kWarpSize);
      Gpu::fence();
    }
    if (threadIdx.x == 0) Gpu::prefetch(maps_, takes_boxes());
    asm volatile("bar.arrive 2, %0;" ::"n"(Shape::kThreads) : "memory");
    sync_multipliers();
  }

  // The loader reads the offsets meanwhile.
  static __device__ void wait_for_init() {
    asm volatile("bar.sync 2, %0;" ::"n"(Shape::kThreads) : "memory");
  }

  // With one group the columns are known already, so their first weights can come into L2 while the kernel
  // before this one ends. More would hold up the first stage.
  __device__ __forceinline__ void prefetch_weights() const {
#if __CUDA_ARCH__ >= 900
    constexpr int kPrefetchedDepth = 1024;
    // A warp issues these one at a time.
    constexpr int kLanes = kPieceColumns * kPieces;
    const int column = blockIdx.x * Shape::kColumns + warp_index() * kLanes + lane_index(),
              first = depth_begin();
    if (lane_index() >= kLanes || column >= gemm_.columns) return;
    const char* weights =
        static_cast<const char*>(gemm_.right.data) + uint64_t(column) * Stage::weight_bytes(gemm_.depth);
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights + Stage::weight_bytes(first)),
                 "r"(Stage::weight_bytes(min(gemm_.depth - first, kPrefetchedDepth))));
#endif
  }

  __device__ __forceinline__ void load_tiles() {
    const RowTiles<Shape::kRows, Format::kHasLeftScales> row_tiles(gemm_.groups);
    wait_for_init();
    const uint32_t column_tiles = ceil_div(gemm_.columns, Shape::kColumns);
    const bool is_gated = Finish::is_gated(gemm_);
    RingPosition<kTileSlots> position;
#pragma unroll 1
    for (uint32_t index = blockIdx.x;; index += gridDim.x, position.advance()) {
      Tile tile = row_tiles.find(index / column_tiles);
      tile.column = index % column_tiles * (is_gated ? Shape::kHalfColumns : Shape::kColumns);
      tile.column_step = is_gated ? gemm_.step.width : Shape::kHalfColumns;
      position.wait_freed(shared_.tile_freed);
      if (lane_index() == 0) {
        shared_.tiles[position.slot] = tile;
        shared_.tile_posted[position.slot].arrive();
      }
      if (tile.rows == 0) break;
      load_tile(tile);
      if (Shape::kIsDeep) break;
    }
    wait_for_copies();
  }

  __device__ __forceinline__ void load_tile(const Tile& tile) {
    const typename Gpu::template WeightLoader<Stage> weights(gemm_, maps_, tile);
    if constexpr (kHasBoxes) {
      if (takes_boxes())
        return load_stages(tile, weights, typename Gpu::template BoxLoader<Stage>(maps_, tile));
    }
    load_stages(tile, weights, RowLoader<Format, Shape>(gemm_, tile));
  }

  template <class Weights, class Rows>
  __device__ __forceinline__ void load_stages(const Tile& tile, const Weights& weights, const Rows& rows) {
    // How far the preparing lags behind the copies.
    constexpr int kLag = Format::kHasLeftScales ? (kStages - 1) / 2 : 0;
    const int depth = own_depth(), stages = ceil_div(depth, Stage::kDepth),
              first = depth_begin() / Stage::kDepth;
    RingPosition<kStages> landed = stage_;
#pragma unroll 1
    for (int index = 0; index < stages + kLag; ++index) {
      if (index < stages) {
        stage_.wait_freed(shared_.freed);
        weights.load(shared_.stages[stage_.slot], first + index, shared_.loaded[stage_.slot]);
        rows.load(shared_.stages[stage_.slot], first + index, shared_.loaded[stage_.slot]);
        stage_.advance();
      }
      if constexpr (Format::kHasLeftScales) {
        commit_copies();
        if (index < kLag) continue;
        wait_for_copies_but<kLag>();
        __syncwarp();
        Format::prepare(shared_.stages[landed.slot], tile.rows, depth - (index - kLag) * Stage::kDepth);
        shared_.loaded[landed.slot].arrive();
        landed.advance();
      }
    }
  }

  // A tile's last stage is kept, to hold its result.
  __device__ __forceinline__ typename Finish::Result& result() {
    static_assert(sizeof(typename Finish::Result) <= sizeof(Stage));
    return reinterpret_cast<typename Finish::Result&>(shared_.stages[Shape::kIsDeep ? 0 : stage_.slot]);
  }

  __device__ __forceinline__ void multiply_tiles() {
#pragma unroll 1
    for (RingPosition<kTileSlots> position;; position.advance(), stage_.advance()) {
      position.wait_filled(shared_.tile_posted);
      const Tile& tile = shared_.tiles[position.slot];
      const int rows = uniform(tile.rows);
      if (rows == 0) return;
      const Finish finish(gemm_, tile, shared_.factors);
      finish.post_factors();
      multiply_narrowest<Shape::kRows>(tile, rows, finish);
      Gpu::fence();
      sync_multipliers();
      finish.write(result());
      if (Shape::kIsDeep) return;
      shared_.freed[stage_.slot].arrive();
      shared_.tile_freed[position.slot].arrive();
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply_narrowest(const Tile& tile, int rows, const Finish& finish) {
    constexpr int kNarrower = kWidth - (kWidth > 32 ? 2 : 1) * kRowStep;
    if constexpr (kNarrower > 0) {
      if (rows <= kNarrower) return multiply_narrowest<kNarrower>(tile, rows, finish);
    }
    const int first_piece = warp_index() % Shape::kTeamWarps * kPieces;
    Piece<Stage> pieces[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = {tile, first_piece + i};
    float sums[kPieces][kWidth / 2] = {};
    bool has_sums = true;
    if constexpr (Shape::kIsDeep) {
      has_sums = accumulate_by_turns(sums[0], pieces[0]);
    } else {
      accumulate(sums, pieces);
    }
    sync_multipliers();
    if (!has_sums) return;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = (first_piece + i) * kPieceColumns + lane_index() / 4;
      gemm_.sums ? finish.template take_piece<true>(sums[i], column, result())
                 : finish.template take_piece<false>(sums[i], column, result());
    }
  }

  template <int kSums>
  __device__ __forceinline__ void accumulate(float (&sums)[kPieces][kSums],
                                             const Piece<Stage> (&pieces)[kPieces]) {
#pragma unroll 1
    for (int depth = own_depth();; stage_.advance()) {
      stage_.wait_filled(shared_.loaded);
      Format::multiply(sums, shared_.stages[stage_.slot], pieces, depth);
      if ((depth -= Stage::kDepth) <= 0) return;
      shared_.freed[stage_.slot].arrive();
    }
  }

  // Returns whether this warp ends with the sums.
  template <int kSums>
  __device__ __forceinline__ bool accumulate_by_turns(float (&sums)[kSums], Piece<Stage> piece) {
    const int team = warp_index() / Shape::kTeamWarps;
    int depth = own_depth();
    const auto skip = [&](int stages) { stage_.advance(stages), depth -= stages * Stage::kDepth; };
    if (team == Shape::kTeams - 1) shared_.relay.give(sums);
    skip(team);
    typename Format::template Decoded<Stage> decoded;
    const auto decode_next = [&] {
      if (depth <= 0) return false;
      stage_.wait_filled(shared_.loaded);
      decoded.decode(shared_.stages[stage_.slot], piece, depth);
      return true;
    };
    if (!decode_next()) return false;
    // Within one turn, ptxas would move the decoding past the wait for the sums.
#pragma unroll 1
    for (uint32_t turn = 0;; ++turn) {
      shared_.relay.take(sums, turn);
      decoded.multiply(sums, shared_.stages[stage_.slot]);
      if (depth <= Stage::kDepth) return true;
      shared_.relay.give(sums);
      shared_.freed[stage_.slot].arrive();
      skip(Shape::kTeams);
      if (!decode_next()) return false;
    }
  }

  const PkGemm& gemm_;
  const Maps& maps_;
  Shared& shared_;
  RingPosition<kStages> stage_;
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
  return dispatch_by_name<Shapes...>(ShapeName{plan.rows, plan.columns, plan.deep}, [&]<class Shape>() {
    return launch<narrow_gemm<Format, Shape>, sizeof(typename Kernel<Format, Shape>::Shared)>(
        {.grid = dim3(plan.grid, plan.splits), .threads = Shape::kThreads, .follows = true}, stream, gemm,
        maps);
  });
}

}  // namespace prime_kernels::gemm::narrow
