// The Hopper GEMM: a persistent thread block whose warps each do one job.
//
//   scheduler --tile--> loaders --stage--> (two preparers) --stage--> two multiplier warpgroups --> finish
//       ^                                                                   |
//       +------------------------- result, to store ------------------------+
//
// It computes the transposed product. The right operand (the weights) is wgmma's A, which may come from
// registers; the left operand's rows lie on wgmma's N, which narrows to fit a group's ragged end. Each
// multiplier takes 64 columns, and the thread blocks of a cluster lie side by side and share the left
// operand, unless it is gathered.
//
// A Finish (finish.cuh) takes the rounded result. A Format supplies the rest:
//   kProduct, Epilogue
//   kDepth            the depth of a stage
//   Stage, kStages    the ring in shared memory
//   kResultBoxes      how many runs of 64 rows of the result there is room for beside the ring
//   load              starts the copies that fill a stage, kLoadedBytes in all, but for what is skipped
//   kLeftBoxRows      the left operand comes in runs of this many rows
//   prepare           if kPrepares, one warp's share of the work on a stage that was loaded
//   accumulate        the mainloop: takes each stage of a tile, multiplies and frees it
#pragma once

#include "common/launch.cuh"
#include "gemm/sm90/gather.cuh"
#include "gemm/sm90/pointwise.cuh"
#include "gemm/sm90/slot.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace prime_kernels::gemm::sm90 {

template <class Format, class Finish>
class Kernel {
  static constexpr int kStages = Format::kStages;
  static constexpr int kTileSlots = 3;
  // The mainloop is compiled for each multiple of this.
  static constexpr int kRowStep = kRows / 8;
  // Of the first warpgroup's warps, after the scheduler. All but the first loader only gather.
  static constexpr int kLoaders = Format::kPrepares ? 1 : 2;
  static constexpr int kHelpers = kWarpgroupWarps - 1 - kLoaders;
  // Of 504 for a thread of each warpgroup. A format that prepares holds two sets of sums.
  static constexpr int kMultiplierRegisters = Format::kPrepares ? 232 : 224;
  using TileSlot = sm90::TileSlot<typename Format::Epilogue>;
  using Result = sm90::Result<Format>;
  static constexpr bool kHasResult = Finish::kName != PK_KEEP_SUMS;

 public:
  static constexpr int kThreads = (kMultipliers + 1) * kWarpgroupSize;

  struct Shared {
    typename Format::Stage stages[kStages];
    alignas(1024) typename Result::OwnBoxes result_boxes;
    TileSlot tiles[kTileSlots];
    Sources sources;
    Barrier stage_loaded[kStages], stage_prepared[kStages], stage_freed[kStages];
    Barrier tile_posted[kTileSlots], tile_freed[kTileSlots];
    Barrier result_written[1], result_freed[1];
  };

  __device__ Kernel(const PkGemm& gemm, const PkGemmMaps& maps, Shared& shared)
      : gemm_(gemm), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    init_barriers();
    const int warp = warp_index() % kWarpgroupWarps, warpgroup = warp_index() / kWarpgroupWarps;
    if (warpgroup > 0) {
      take_registers<kMultiplierRegisters>();
      multiply_tiles(warpgroup - 1, warp);
    } else {
      give_up_registers<504 - kMultipliers * kMultiplierRegisters>();
      if (warp == 0) {
        schedule_tiles();
      } else if (warp <= kLoaders) {
        load_tiles(warp - 1);
      } else {
        const int thread = threadIdx.x % (kHelpers * kWarpSize);
        Finish::fill(gemm_, fill_uncovered_rows<Format::kProduct>(gemm_, thread, kHelpers * kWarpSize));
        if constexpr (Format::kPrepares) prepare_tiles(warp % kPreparers);
      }
    }
    // A thread block must outlive its neighbour's signals to it.
    sync_cluster();
  }

 private:
  __device__ __forceinline__ void init_barriers() {
    if (threadIdx.x == 0) {
      for (int i = 0; i < kStages; ++i) {
        shared_.stage_loaded[i].init(1 + (gemm_.gather.sources ? kLoaders * kWarpSize : 0));
        shared_.stage_prepared[i].init(kPreparers * kWarpSize);
        shared_.stage_freed[i].init(kCluster * kMultipliers * kWarpgroupWarps);
      }
      for (int i = 0; i < kTileSlots; ++i) {
        shared_.tile_posted[i].init(kWarpSize);
        shared_.tile_freed[i].init((kLoaders + Format::kPrepares * kPreparers) * kWarpSize +
                                   kMultipliers * kWarpgroupSize);
      }
      shared_.result_written->init(kMultipliers * kWarpgroupSize);
      shared_.result_freed->init(kWarpSize);
      fence_for_async_readers();
    }
    sync_cluster();
  }

  __device__ __forceinline__ void schedule_tiles() {
    TileScheduler<Format::kProduct, kRows, kRowStep, kCluster * kColumns> scheduler(gemm_);
    RingPosition<kTileSlots> position;
    // A slot's tile is retired when the slot comes round again, so the end is posted in every slot.
#pragma unroll 1
    for (int turn = 0, ends = 0; ends < kTileSlots; ++turn, position.advance()) {
      if (turn >= kTileSlots) retire(position);
      Tile tile{{scheduler.find((blockIdx.x + turn * gridDim.x) / kCluster), kMultiplierColumns}, 0};
      tile.readable_rows =
          (kIsWeightGradient<Format::kProduct> ? gemm_.rows_per_group : gemm_.groups.rows) - tile.row;
      tile.column += cluster_rank() * kColumns;
      Finish::place(gemm_, tile);
      shared_.tiles[position.slot].post(gemm_, tile);
      shared_.tile_posted[position.slot].arrive();
      ends += tile.rows == 0;
    }
  }

  // Stores the result of the tile at `position`, and waits until no warp needs either.
  __device__ __forceinline__ void retire(RingPosition<kTileSlots> position) {
    if constexpr (!kHasResult) return position.wait_freed(shared_.tile_freed);
    const Tile tile = uniform_words(shared_.tiles[position.slot].tile);
    const int multipliers =
        gemm_.out ? Finish::has_work(gemm_, tile, 0) + Finish::has_work(gemm_, tile, 1) : 0;
    stage_.advance(stages_of(tile) % kStages);
    result_.wait_filled(shared_.result_written);
    result_in(stage_.slot).store(maps_.out, tile, multipliers);
    Result::wait_for_stage();
    position.wait_freed(shared_.tile_freed);
    // In the name of each multiplying warp.
    if (lane_index() < kCluster * kMultipliers * kWarpgroupWarps)
      shared_.stage_freed[stage_.slot].arrive_at(lane_index() % kCluster);
    Result::wait_for_all();
    shared_.result_freed->arrive();
    stage_.advance();
    result_.advance();
  }

  static __device__ int stages_of(const Tile& tile) { return ceil_div(tile.depth, Format::kDepth); }

  __device__ Result result_in(int slot) const { return {shared_.result_boxes, shared_.stages[slot]}; }

  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) {
    for (RingPosition<kTileSlots> position;; position.advance()) {
      position.wait_filled(shared_.tile_posted);
      const TileSlot& slot = shared_.tiles[position.slot];
      if (uniform(slot.tile.rows) == 0) return;
      body(slot);
      shared_.tile_freed[position.slot].arrive();
    }
  }

  __device__ __forceinline__ void load_tiles(int loader) {
    const Gathered gathered = gathered_operand(gemm_);
    for_each_tile([&](const TileSlot& slot) {
      if (loader > 0 && gathered == Gathered::kNone) return;
      // Read again for each copy, it would cost a stage more than the tensor cores do.
      const Tile tile = uniform_words(slot.tile);
      const int stages = stages_of(tile);
      Gatherer<Format, kLoaders> gatherer(gemm_, tile, loader, shared_.sources);
#pragma unroll 1
      for (int index = 0; index < stages; ++index, stage_.advance()) {
        stage_.wait_freed(shared_.stage_freed);
        typename Format::Stage& stage = shared_.stages[stage_.slot];
        Barrier& loaded = shared_.stage_loaded[stage_.slot];
        if (loader == 0 && is_elected()) {
          loaded.arrive_expecting(Format::kLoadedBytes - skipped_bytes<Format>(tile, gathered));
          Format::load(stage, tile, index, maps_, loaded, gathered);
        }
        if (gathered != Gathered::kNone) {
          gatherer.load(stage, index);
          loaded.arrive_after_copies();
        }
        if (loader == 0) Finish::prefetch(gemm_, tile, stages - 1 - index);
      }
      if constexpr (kHasResult) {
        stage_.wait_freed(shared_.stage_freed);
        if (loader == 0 && is_elected()) shared_.stage_loaded[stage_.slot].arrive();
        if (gathered != Gathered::kNone) shared_.stage_loaded[stage_.slot].arrive();
        stage_.advance();
      }
    });
    wait_for_copies();
  }

  __device__ __forceinline__ void prepare_tiles(int preparer) {
    for_each_tile([&](const TileSlot& slot) {
      const Tile tile = slot.tile;
      const int stages = uniform(stages_of(tile));
#pragma unroll 1
      for (int index = 0; index < stages + kHasResult; ++index, stage_.advance()) {
        stage_.wait_filled(shared_.stage_loaded);
        if (index < stages) Format::prepare(shared_.stages[stage_.slot], tile, index, preparer);
        shared_.stage_prepared[stage_.slot].arrive();
      }
    });
  }

  __device__ __forceinline__ void multiply_tiles(int multiplier, int warp) {
    // Inlined any later, it would keep the sums in memory.
    for_each_tile([&](const TileSlot& slot) __attribute__((always_inline)) {
      const int lent = multiply_narrowest<kRows>(slot, uniform(slot.tile.rows), multiplier, warp);
      if constexpr (kHasResult) {
        shared_.result_written->arrive();
        result_.advance();
      }
      if constexpr (std::is_base_of_v<Step, Finish>) finish(result_in(lent), slot.tile, multiplier);
    });
  }

  // Returns the slot of the stage that the result has borrowed.
  template <int kWidth>
  __device__ __forceinline__ int multiply_narrowest(const TileSlot& slot, int rows, int multiplier,
                                                    int warp) {
    if constexpr (kWidth > kRowStep) {
      if (rows <= kWidth - kRowStep)
        return multiply_narrowest<kWidth - kRowStep>(slot, rows, multiplier, warp);
    }
    Feed feed{gemm_, shared_, stage_};
    float sums[kWidth / 2] = {};
    wgmma::pin(sums);
    Format::accumulate(sums, feed, slot.tile, multiplier, warp);
    wgmma::pin(sums);
    const int column = own_column(multiplier, warp);
    slot.apply_epilogue(sums, column);
    if constexpr (kHasResult) {
      const int lent = feed.take();
      result_.wait_freed(shared_.result_freed);
      result_in(lent).write(sums, multiplier, warp);
      return lent;
    } else {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 2) {
        keep_pair(gemm_, slot.tile, i / 4 * 8 + lane_index() % 4 * 2, slot.tile.column + column + i % 4 * 4,
                  {sums[i], sums[i + 1]});
      }
      return 0;
    }
  }

  // A multiplier's end of the ring.
  struct Feed {
    const PkGemm& gemm;
    Shared& shared;
    RingPosition<kStages>& position;

    // Waits for the next stage, and returns its slot.
    __device__ __forceinline__ int take() {
      position.wait_filled(Format::kPrepares ? shared.stage_prepared : shared.stage_loaded);
      const int slot = position.slot;
      position.advance();
      return slot;
    }

    __device__ __forceinline__ const typename Format::Stage& operator[](int slot) const {
      return shared.stages[slot];
    }

    __device__ __forceinline__ void free(int slot) {
      if (lane_index() < kCluster) shared.stage_freed[slot].arrive_at(lane_index());
    }
  };

  __device__ __forceinline__ void finish(Result result, const Tile& posted, int multiplier) {
    const Tile tile = uniform_words(posted);
    if (!Finish::has_work(gemm_, tile, multiplier)) return;
    Finish finish(gemm_, tile, multiplier);
    sync_warpgroups<Finish::kTeamSize>(multiplier / Finish::kTeamSize);
    // Unrolled, it would outgrow the instruction cache.
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kBoxLines) finish.take(result.boxes_of(first), first);
  }

  const PkGemm& gemm_;
  const PkGemmMaps& maps_;
  Shared& shared_;
  RingPosition<kStages> stage_;
  RingPosition<1> result_;
};

template <class Format, class Finish>
__global__ __launch_bounds__((Kernel<Format, Finish>::kThreads),
                             1) void grouped_gemm(const __grid_constant__ PkGemm gemm,
                                                  const __grid_constant__ PkGemmMaps maps) {
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) uint4 shared[];
  using Own = Kernel<Format, Finish>;
  Own(gemm, maps, *reinterpret_cast<typename Own::Shared*>(shared)).run();
}

// Launches the Format with the Finish that the GEMM names, which is one of Finishes.
template <class Format, class... Finishes>
cudaError_t launch_gemm(const PkGemm& gemm, const PkGemmMaps& maps, int grid, void* stream) {
  return dispatch_by_name<Finishes...>(gemm.step.finish, [&]<class Finish>() {
    using Own = Kernel<Format, Finish>;
    constexpr int kSharedBytes = sizeof(typename Own::Shared);
    static_assert(kSharedBytes <= 227 * 1024);
    return launch<grouped_gemm<Format, Finish>, kSharedBytes>({grid, Own::kThreads, kCluster}, stream, gemm,
                                                              maps);
  });
}

}  // namespace prime_kernels::gemm::sm90
