// The wide GEMM of Hopper: a persistent, warp-specialized thread block. sm_120 uses it too (run in an
// interpreter, not on the chip). docs/architecture.md follows a call through it, and defines its words.
//
//   scheduler --tile--> producers --stage--> (two preparers) --stage--> two consumer warpgroups --> epilogue
//       ^                                                                    |
//       +-------------------------- result, to store ------------------------+
//
// On the BF16 tensor cores the kernel swaps the operands. B (the weights) is wgmma's first operand, which may
// come from registers. A's rows lie on wgmma's N, which narrows to fit the end of a group. Each consumer
// takes 64 columns. The same holds for four-bit weights on the FP8 tensor cores. With FP8 weights on those
// cores, the operands are not swapped, and each consumer takes all columns of every other box of 64 rows. The
// thread blocks of a cluster take neighbouring columns, and share A by multicast unless A is gathered.
//
// An Epilogue (epilogue.cuh) takes the rounded result. A Format supplies the rest:
//   kProduct          which of the GEMMs in abi/gemm.h's PkProduct this is
//   Scaling           the factors on the accumulators: see gemm/scaling.cuh
//   kSwaps            whether the operands are swapped
//   kTileRows         the most rows in a tile
//   kClusterSize      the thread blocks in a cluster
//   kHasWarpTiles     whether it multiplies by mma.sync, as gemm/sm120/warp_tile.cuh lays out
//   kK                the K of a stage
//   Stage, kStages    the ring in shared memory
//   kResultBoxes      how many runs of 64 rows of the result have room of their own, beside the ring. If all
//                     do, a fourth warpgroup runs a fused epilogue during the next tile's mainloop
//   kRegisters        the registers that a consumer thread needs
//   load              starts the TMA copies of a stage: kLoadedBytes, less `skipped_bytes`
//   kABoxRows         the rows in one TMA box of A
//   prepare           if kPrepares, one preparer warp's work on a full stage, before the consumers get it
//   accumulate        the mainloop: takes each stage of a tile, multiplies it and frees it
//
// A Format may also supply:
//   kStartMultiple    a multiple of rows, within the group, at which each tile must start
//   Table, fill       a table in shared memory, and the function by which all threads fill it at the start
#pragma once

#include "common/launch.cuh"
#include "gemm/sm90/claims.cuh"
#include "gemm/sm90/gather.cuh"
#include "gemm/sm90/pointwise.cuh"
#include "gemm/sm90/slot.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace prime_kernels::gemm::sm90 {

template <class Format>
struct TableOf {
  struct Type {};
};
template <class Format>
  requires requires { typename Format::Table; }
struct TableOf<Format> {
  using Type = typename Format::Table;
};

template <class Format, class Epilogue>
class Kernel {
  static constexpr int kStages = Format::kStages, kRows = Format::kTileRows, kCluster = Format::kClusterSize;
  static constexpr int kTileSlots = PK_SM90_TILE_SLOTS;
  // The mainloop is compiled once for each multiple of this many rows. With unswapped operands the two
  // consumers take boxes alternately, so a tile of three boxes would take as long as one of four.
  static constexpr int kRowMultiple = Format::kSwaps ? 32 : kConsumers * kBoxRows;
  static constexpr int kStartMultiple = [] {
    if constexpr (requires { Format::kStartMultiple; }) return Format::kStartMultiple;
    return kRowMultiple;
  }();
  // The first warpgroup holds the scheduler warp, the producers and the helpers. A second producer only helps
  // to gather. The helpers fill the rows that no tile covers, and then act as the preparers if the Format has
  // any.
  static constexpr int kProducers = Format::kPrepares ? 1 : 2;
  static constexpr int kHelpers = kWarpgroupWarps - 1 - kProducers;
  using TileSlot = sm90::TileSlot<typename Format::Scaling, kRows>;
  using Result = sm90::Result<Format>;
  static constexpr bool kHasResult = Epilogue::kName != PK_STORE_PARTIALS;
  static constexpr bool kIsFused = std::is_base_of_v<FusedEpilogue, Epilogue>;
  // Whether part of the result lies in a stage that is borrowed from the ring: see result.cuh.
  static constexpr bool kBorrows = kHasResult && Format::kResultBoxes < kRows / kBoxRows;
  // Whether a fourth warpgroup runs the epilogue during the next tile's mainloop.
  static constexpr bool kOverlaps = kIsFused && !kBorrows;
  static constexpr bool kAddsLowRank =
      kHasResult && Format::kSwaps && !kIsWeightGradient<Format::kProduct> && Epilogue::kName != PK_POINTWISE;
  static constexpr int kWarpgroups = 1 + kConsumers + kOverlaps;
  // An SM has 512 registers for each of a warpgroup's 128 threads. Every warpgroup starts with an even share
  // of the 512, rounded down to a multiple of 8, and `run` then redistributes them by setmaxnreg.
  static constexpr int kStartRegisters = 512 / kWarpgroups / 8 * 8;
  static constexpr int kConsumerRegisters = Format::kRegisters;
  static constexpr int kSpareRegisters = kWarpgroups * kStartRegisters - kConsumers * kConsumerRegisters;
  static constexpr int kProducerRegisters = kOverlaps ? 40 : kSpareRegisters;

 public:
  static constexpr int kThreads = kWarpgroups * kWarpgroupSize;

  struct Shared {
    typename Format::Stage stages[kStages];
    alignas(1024) typename Result::OwnBoxes result_boxes;
    TileSlot tiles[kTileSlots];
    Sources sources;
    Barrier stage_full[kStages], stage_prepared[kStages], stage_empty[kStages];
    Barrier tile_full[kTileSlots], tile_empty[kTileSlots];
    Barrier result_full[1], result_empty[1];
    Claims claims;
    typename Epilogue::Shared epilogue;
    typename TableOf<Format>::Type table;
  };

  __device__ Kernel(const PkGemm& gemm, const PkGemmMaps& maps, Shared& shared)
      : gemm_(gemm), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    if constexpr (requires { typename Format::Table; }) Format::template fill<kThreads>(shared_.table);
    init_barriers();
    const int warp = warp_index() % kWarpgroupWarps, warpgroup = warp_index() / kWarpgroupWarps;
    if (kOverlaps && warpgroup > kConsumers) {
      if constexpr (kOverlaps) {
        set_registers<kStartRegisters, kSpareRegisters - kProducerRegisters>();
        run_epilogues();
      }
    } else if (warpgroup > 0) {
      set_registers<kStartRegisters, kConsumerRegisters>();
      consume(warpgroup - 1, warp);
    } else {
      set_registers<kStartRegisters, kProducerRegisters>();
      if (warp == 0) {
        schedule_tiles();
      } else if (warp <= kProducers) {
        produce(warp - 1);
      } else {
        const int thread = threadIdx.x % (kHelpers * kWarpSize);
        Epilogue::fill(gemm_, fill_uncovered_rows<Format::kProduct>(gemm_, thread, kHelpers * kWarpSize));
        if constexpr (Format::kPrepares) prepare_tiles(warp % kPreparers);
      }
    }
    // A thread block must not exit while its neighbour may still arrive on its barriers.
    sync_cluster<kCluster>();
  }

 private:
  __device__ __forceinline__ void init_barriers() {
    if (threadIdx.x == 0) {
      for (int i = 0; i < kStages; ++i) {
        shared_.stage_full[i].init(1 + (gemm_.gather.sources ? kProducers * kWarpSize : 0));
        shared_.stage_prepared[i].init(kPreparers * kWarpSize);
        shared_.stage_empty[i].init(kCluster * kConsumers * kWarpgroupWarps);
      }
      for (int i = 0; i < kTileSlots; ++i) {
        shared_.tile_full[i].init(kWarpSize);
        shared_.tile_empty[i].init((kProducers + Format::kPrepares * kPreparers) * kWarpSize +
                                   (kConsumers + kOverlaps) * kWarpgroupSize);
      }
      shared_.result_full->init(kConsumers * kWarpgroupSize);
      shared_.result_empty->init(kWarpSize);
      shared_.claims.init();
      shared_.epilogue.init();
      fence_for_async_readers();
    }
    sync_cluster<kCluster>();
  }

  __device__ __forceinline__ void schedule_tiles() {
    TileScheduler<Format::kProduct, kRows, kStartMultiple, kCluster * kColumns> scheduler(gemm_);
    // Clusters claim tiles from a counter only if there are many tiles. A cluster claims kTileSlots tiles at
    // the start, so with few tiles the first clusters would claim them all and leave the others idle.
    const bool claims =
        kCluster > 1 && gemm_.tile_counter && scheduler.count() > kTileSlots * gridDim.x / kCluster;
    RingPosition<kTileSlots> position;
    // A tile is retired when its slot is about to be reused. The loop runs until it has posted the end marker
    // (a tile with no rows) in every slot, so that the last tiles are retired too.
#pragma unroll 1
    for (int turn = 0, ends = 0; ends < kTileSlots; ++turn, position.advance()) {
      if (turn >= kTileSlots) retire(position);
      const int index =
          claims ? shared_.claims.next(gemm_.tile_counter, turn) : (blockIdx.x + turn * gridDim.x) / kCluster;
      Tile tile{{scheduler.find(index), kConsumerColumns}, 0};
      tile.readable_rows =
          (kIsWeightGradient<Format::kProduct> ? gemm_.rows_per_group : gemm_.groups.rows) - tile.row;
      tile.column += cluster_rank<kCluster>() * kColumns;
      Epilogue::place(gemm_, tile);
      shared_.tiles[position.slot].post(gemm_, tile);
      shared_.tile_full[position.slot].arrive();
      ends += tile.rows == 0;
    }
  }

  // Stores the result of the tile at `position`, and waits until no warp needs the tile or the result.
  __device__ __forceinline__ void retire(RingPosition<kTileSlots> position) {
    if constexpr (!kHasResult) return position.wait_empty(shared_.tile_empty);
    const Tile tile = uniform_words(shared_.tiles[position.slot].tile);
    const int consumers =
        gemm_.out ? Epilogue::has_work(gemm_, tile, 0) + Epilogue::has_work(gemm_, tile, 1) : 0;
    stage_.advance(stages_of(tile) % kStages);
    result_.wait_full(shared_.result_full);
    result_in(stage_.slot).store(maps_.out, tile, consumers);
    if constexpr (kBorrows) Result::wait_for_stage();
    position.wait_empty(shared_.tile_empty);
    // Frees the stage that held the result, by arriving once for each consumer warp.
    if (kBorrows && lane_index() < kCluster * kConsumers * kWarpgroupWarps)
      arrive_at(shared_.stage_empty[stage_.slot], lane_index() % kCluster);
    Result::wait_for_all();
    shared_.result_empty->arrive();
    stage_.advance();
    result_.advance();
  }

  static __device__ void arrive_at(Barrier& barrier, int rank) {
    if constexpr (kCluster == 1)
      barrier.arrive();
    else
      barrier.arrive_at(rank);
  }

  static __device__ int stages_of(const Tile& tile) { return ceil_div(tile.k, Format::kK); }

  __device__ Result result_in(int slot) const { return {shared_.result_boxes, shared_.stages[slot]}; }

  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) {
    for (RingPosition<kTileSlots> position;; position.advance()) {
      position.wait_full(shared_.tile_full);
      const TileSlot& slot = shared_.tiles[position.slot];
      if (uniform(slot.tile.rows) == 0) return;
      body(slot);
      shared_.tile_empty[position.slot].arrive();
    }
  }

  __device__ __forceinline__ void produce(int producer) {
    const Gathered gathered = gathered_operand(gemm_);
    for_each_tile([&](const TileSlot& slot) {
      if (producer > 0 && gathered == Gathered::kNone) return;
      // The tile is copied to registers. Reading it from shared memory for each TMA copy would make the
      // producer slower than the tensor cores.
      const Tile tile = uniform_words(slot.tile);
      const int stages = stages_of(tile);
      Gatherer<Format, kProducers> gatherer(gemm_, tile, producer, shared_.sources);
#pragma unroll 1
      for (int index = 0; index < stages; ++index, stage_.advance()) {
        stage_.wait_empty(shared_.stage_empty);
        typename Format::Stage& stage = shared_.stages[stage_.slot];
        Barrier& full = shared_.stage_full[stage_.slot];
        if (producer == 0 && is_elected()) {
          full.arrive_expecting(Format::kLoadedBytes - skipped_bytes<Format>(tile, gathered));
          Format::load(stage, tile, index, maps_, full, gathered);
        }
        if (gathered != Gathered::kNone) {
          gatherer.load(stage, index);
          full.arrive_after_copies();
        }
        if (producer == 0) Epilogue::prefetch(gemm_, tile, stages - 1 - index);
      }
      // After each tile, one stage is marked full with nothing loaded. The consumers write the result there.
      if constexpr (kBorrows) {
        stage_.wait_empty(shared_.stage_empty);
        if (producer == 0 && is_elected()) shared_.stage_full[stage_.slot].arrive();
        if (gathered != Gathered::kNone) shared_.stage_full[stage_.slot].arrive();
        stage_.advance();
      }
    });
    wait_for_copies();
  }

  // The preparers' loop. A stage that the result borrows is passed on untouched.
  __device__ __forceinline__ void prepare_tiles(int preparer) {
    for_each_tile([&](const TileSlot& slot) {
      const Tile tile = slot.tile;
      const int stages = uniform(stages_of(tile));
#pragma unroll 1
      for (int index = 0; index < stages + kBorrows; ++index, stage_.advance()) {
        stage_.wait_full(shared_.stage_full);
        if (index < stages) Format::prepare(gemm_, shared_.stages[stage_.slot], tile, index, preparer);
        shared_.stage_prepared[stage_.slot].arrive();
      }
    });
  }

  __device__ __forceinline__ void consume(int consumer, int warp) {
    [[maybe_unused]] std::conditional_t<Epilogue::kTakesTiles, Epilogue, Store> tile_epilogue;
    // The lambda must be inlined early, or the compiler puts the accumulators in local memory.
    for_each_tile([&](const TileSlot& slot) __attribute__((always_inline)) {
      const int rows = uniform(slot.tile.rows);
      if (kAddsLowRank && gemm_.low_rank.rank > 0) Result::prefetch_low_rank(gemm_, slot.tile, consumer);
      int lent;
      if constexpr (Format::kSwaps) {
        lent = multiply_narrowest<kRows>(slot, rows, consumer, warp);
      } else {
        lent = multiply_boxes<kRows / kBoxRows / kConsumers>(slot, rows, consumer, warp);
      }
      if constexpr (kHasResult) {
        if (kAddsLowRank && gemm_.low_rank.rank > 0)
          result_in(lent).add_low_rank(gemm_, slot.tile, consumer, warp);
        shared_.result_full->arrive();
        result_.advance();
      }
      // These epilogues read boxes that the other consumer wrote, so both must wait here.
      if constexpr ((!Format::kSwaps && kIsFused) || Epilogue::kTakesTiles) sync_warpgroups<kConsumers>(0);
      if constexpr (Epilogue::kTakesTiles) {
        tile_epilogue.take_tile(gemm_.epilogue, uniform_words(slot.tile), result_in(lent), shared_.epilogue);
      } else if constexpr (kIsFused && !kOverlaps) {
        epilogue(result_in(lent), slot.tile, consumer);
      }
    });
  }

  // The fourth warpgroup's loop. It runs the epilogue on both consumers' columns in turn.
  __device__ __forceinline__ void run_epilogues() {
    for_each_tile([&](const TileSlot& slot) {
      result_.wait_full(shared_.result_full);
      result_.advance();
#pragma unroll 1
      for (int consumer = 0; consumer < kConsumers; ++consumer) epilogue(result_in(0), slot.tile, consumer);
    });
  }

  // The counterpart of `multiply_narrowest` for unswapped operands. It runs the mainloop on as many boxes as
  // this consumer has within `rows`.
  template <int kBoxes>
  __device__ __forceinline__ int multiply_boxes(const TileSlot& slot, int rows, int consumer, int warp) {
    if constexpr (kBoxes > 0) {
      if (rows <= ((kBoxes - 1) * kConsumers + consumer) * kBoxRows)
        return multiply_boxes<kBoxes - 1>(slot, rows, consumer, warp);
    }
    const Tile& tile = slot.tile;
    Feed feed{gemm_, shared_, stage_};
    float acc[std::max(kBoxes, 1)][kColumns / 2] = {};
    Format::template accumulate<kBoxes>(acc, feed, tile, consumer, warp);
    const int lent = kHasResult ? borrow(feed) : 0;
#pragma unroll
    for (int i = 0; i < kBoxes; ++i) {
      const int box = i * kConsumers + consumer;
      slot.apply_scaling_unswapped(acc[i], box * kBoxRows + 16 * warp + lane_index() / 4);
      if constexpr (kHasResult) {
        result_in(lent).write_box(acc[i], box, warp);
      } else {
#pragma unroll
        for (int j = 0; j < kColumns / 2; j += 2) {
          const int row = box * kBoxRows + 16 * warp + j % 4 * 4 + lane_index() / 4,
                    column = tile.column + j / 4 * 8;
          if (row < rows && column < gemm_.columns)
            reinterpret_cast<float2*>(partials_row(gemm_, tile, row) + column)[lane_index() % 4] = {
                acc[i][j], acc[i][j + 1]};
        }
      }
    }
    return lent;
  }

  // Runs the mainloop that was compiled for the smallest kWidth that holds `rows`, and writes the result.
  // Returns the slot of the stage that the result has borrowed.
  template <int kWidth>
  __device__ __forceinline__ int multiply_narrowest(const TileSlot& slot, int rows, int consumer, int warp) {
    if constexpr (kWidth > kRowMultiple) {
      if (rows <= kWidth - kRowMultiple)
        return multiply_narrowest<kWidth - kRowMultiple>(slot, rows, consumer, warp);
    }
    if constexpr (Format::kHasWarpTiles) {
      return multiply_warp_tile<kWidth>(slot, consumer, warp);
    } else {
      return multiply_columns<kWidth>(slot, consumer, warp);
    }
  }

  template <int kWidth>
  __device__ __forceinline__ int multiply_warp_tile(const TileSlot& slot, int consumer, int warp) {
    Feed feed{gemm_, shared_, stage_};
    const int first_piece = warp % 2 * 2, first_row = warp / 2 * 16;
    float acc[2][kWidth / 4] = {};
    Format::accumulate(acc, feed, slot.tile, consumer, first_piece, first_row);
    const int lent = borrow(feed);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      slot.template apply_scaling<kRowMultiple>(acc[i], own_column(consumer, first_piece + i), first_row);
      result_in(lent).template write<kRowMultiple>(acc[i], consumer, first_piece + i, first_row);
    }
    return lent;
  }

  template <int kWidth>
  __device__ __forceinline__ int multiply_columns(const TileSlot& slot, int consumer, int warp) {
    Feed feed{gemm_, shared_, stage_};
    float acc[kWidth / 2] = {};
    wgmma::pin(acc);
    Format::accumulate(acc, feed, slot.tile, consumer, warp);
    wgmma::pin(acc);
    const int column = own_column(consumer, warp);
    slot.apply_scaling(acc, column);
    if constexpr (kHasResult) {
      const int lent = borrow(feed);
      result_in(lent).write(acc, consumer, warp);
      return lent;
    } else {
#pragma unroll
      for (int i = 0; i < kWidth / 2; i += 2) {
        store_partial_pair(gemm_, slot.tile, i / 4 * 8 + lane_index() % 4 * 2,
                           slot.tile.column + column + i % 4 * 4, {acc[i], acc[i + 1]});
      }
      return 0;
    }
  }

  // A consumer's view of the ring of stages, which a Format's `accumulate` gets.
  struct Feed {
    static constexpr int kStartRegisters = Kernel::kStartRegisters;

    const PkGemm& gemm;
    Shared& shared;
    RingPosition<kStages>& position;

    // Waits for the next stage, and returns its slot.
    __device__ __forceinline__ int take() {
      position.wait_full(Format::kPrepares ? shared.stage_prepared : shared.stage_full);
      const int slot = position.slot;
      position.advance();
      return slot;
    }

    __device__ __forceinline__ const typename Format::Stage& operator[](int slot) const {
      return shared.stages[slot];
    }

    // Frees the stage in every thread block of the cluster, since each of them multicasts into it.
    __device__ __forceinline__ void free(int slot) {
      if (lane_index() < kCluster) arrive_at(shared.stage_empty[slot], lane_index());
    }
  };

  // Waits until the shared memory for the result is free. Returns the slot of the borrowed stage, or 0 if the
  // result borrows none.
  __device__ __forceinline__ int borrow(Feed feed) {
    const int lent = kBorrows ? feed.take() : 0;
    result_.wait_empty(shared_.result_empty);
    return lent;
  }

  __device__ __forceinline__ void epilogue(Result result, const Tile& posted, int consumer) {
    const Tile tile = uniform_words(posted);
    if (!Epilogue::has_work(gemm_, tile, consumer)) return;
    Epilogue epilogue(gemm_, tile, consumer);
    if constexpr (Format::kSwaps && !kOverlaps)
      sync_warpgroups<Epilogue::kTeamSize>(consumer / Epilogue::kTeamSize);
    // Unrolled, this loop would outgrow the instruction cache.
#pragma unroll 1
    for (int first = 0; first < tile.rows; first += kBoxRows) epilogue.take(result.boxes_of(first), first);
  }

  const PkGemm& gemm_;
  const PkGemmMaps& maps_;
  Shared& shared_;
  RingPosition<kStages> stage_;
  RingPosition<1> result_;
};

template <class Format, class Epilogue>
__global__ __launch_bounds__((Kernel<Format, Epilogue>::kThreads),
                             1) void grouped_gemm(const __grid_constant__ PkGemm gemm,
                                                  const __grid_constant__ PkGemmMaps maps) {
  // The swizzle repeats every 1024 bytes, so the stages need that alignment.
  extern __shared__ __align__(1024) uint4 shared[];
  using GemmKernel = Kernel<Format, Epilogue>;
  GemmKernel(gemm, maps, *reinterpret_cast<typename GemmKernel::Shared*>(shared)).run();
}

// Launches the kernel for Format and for the epilogue that `gemm` names, which must be one of Epilogues.
template <class Format, class... Epilogues>
cudaError_t launch_gemm(const PkGemm& gemm, const PkGemmMaps& maps, int grid, void* stream) {
  if (gemm.tile_counter) {
    if (const cudaError_t status =
            cudaMemsetAsync(gemm.tile_counter, 0, sizeof(int), static_cast<cudaStream_t>(stream)))
      return status;
  }
  return dispatch_by_name<Epilogues...>(gemm.epilogue.kind, [&]<class Epilogue>() {
    using GemmKernel = Kernel<Format, Epilogue>;
    constexpr int kSharedBytes = sizeof(typename GemmKernel::Shared);
    static_assert(kSharedBytes <= (Format::kHasWarpTiles ? 99 : 227) * 1024);
    return launch<grouped_gemm<Format, Epilogue>, kSharedBytes>(
        {grid, GemmKernel::kThreads, Format::kClusterSize}, stream, gemm, maps);
  });
}

}  // namespace prime_kernels::gemm::sm90
