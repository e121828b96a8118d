// The Hopper GEMM: a persistent thread block whose warps each do one job.
//
//   scheduler --tile--> loaders --stage--> (two preparers) --stage--> two multiplier warpgroups --> finish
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
//   kOutBoxes         each multiplier's buffers for the way out
//   load              starts the copies that fill a stage, kLoadedBytes in all, but for what is skipped
//   kLeftBoxRows      the left operand comes in runs of this many rows
//   prepare           if kPrepares, one warp's share of the work on a stage that was loaded
//   accumulate        the mainloop: takes each stage of a tile, multiplies and frees it
#pragma once

#include "common/launch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/gather.cuh"
#include "gemm/sm90/pointwise.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace prime_kernels::gemm::sm90 {

template <class Format, class Finish>
class Kernel {
  static constexpr int kStages = Format::kStages;
  static constexpr int kTileSlots = 3;
  static constexpr int kOutBoxes = Format::kOutBoxes;
  // The mainloop is compiled for each multiple of this.
  static constexpr int kRowStep = kRows / 8;
  // Of the first warpgroup's warps, after the scheduler. All but the first loader only gather.
  static constexpr int kLoaders = Format::kPrepares ? 1 : 2;
  static constexpr int kHelpers = kWarpgroupWarps - 1 - kLoaders;
  // Of 504 for a thread of each warpgroup. A format that prepares holds two sets of sums.
  static constexpr int kMultiplierRegisters = Format::kPrepares ? 232 : 224;
  using Epilogue = typename Format::Epilogue;
  static constexpr bool kKeepsSums = Finish::kName == PK_KEEP_SUMS;

  struct TileSlot {
    Tile tile;
    alignas(8) float row_factors[Epilogue::kHasFactors ? kRows : 1];
    typename Epilogue::Column column_factors[Epilogue::kHasFactors ? kColumns : 1];
  };

 public:
  static constexpr int kThreads = (kMultipliers + 1) * kWarpgroupSize;

  struct Shared {
    typename Format::Stage stages[kStages];
    alignas(1024) Boxes out_boxes[kOutBoxes];
    TileSlot tiles[kTileSlots];
    Sources sources;
    Barrier stage_loaded[kStages], stage_prepared[kStages], stage_freed[kStages];
    Barrier tile_posted[kTileSlots], tile_freed[kTileSlots];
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
      fence_for_async_readers();
    }
    sync_cluster();
  }

  __device__ __forceinline__ void schedule_tiles() {
    TileScheduler<Format::kProduct, kRows, kRowStep, kCluster * kColumns> scheduler(gemm_);
    RingPosition<kTileSlots> position;
    for (int index = blockIdx.x / kCluster;; index += gridDim.x / kCluster, position.advance()) {
      Tile tile{{scheduler.find(index), kMultiplierColumns}, 0};
      tile.readable_rows =
          (kIsWeightGradient<Format::kProduct> ? gemm_.rows_per_group : gemm_.groups.rows) - tile.row;
      tile.column += cluster_rank() * kColumns;
      Finish::place(gemm_, tile);
      position.wait_freed(shared_.tile_freed);
      TileSlot& slot = shared_.tiles[position.slot];
      if (lane_index() == 0) slot.tile = tile;
      if constexpr (Epilogue::kHasFactors) {
        if (tile.rows > 0) post_factors(tile, slot);
      }
      shared_.tile_posted[position.slot].arrive();
      if (tile.rows == 0) return;
    }
  }

  __device__ __forceinline__ void post_factors(const Tile& tile, TileSlot& slot) {
#pragma unroll
    for (int i = 0; i < kRows; i += kWarpSize) {
      slot.row_factors[i + lane_index()] = Epilogue::row_factor(gemm_, tile, i + lane_index());
    }
#pragma unroll
    for (int i = 0; i < kColumns; i += kWarpSize) {
      slot.column_factors[i + lane_index()] = Epilogue::column_factor(
          gemm_, tile, tile.column_of(i / kMultiplierColumns) + i % kMultiplierColumns + lane_index());
    }
  }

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
      const int stages = ceil_div(tile.depth, Format::kDepth);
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
    });
    wait_for_copies();
  }

  __device__ __forceinline__ void prepare_tiles(int preparer) {
    for_each_tile([&](const TileSlot& slot) {
      const Tile tile = slot.tile;
#pragma unroll 1
      for (int index = 0; index < ceil_div(uniform(tile.depth), Format::kDepth); ++index, stage_.advance()) {
        stage_.wait_filled(shared_.stage_loaded);
        Format::prepare(shared_.stages[stage_.slot], tile, index, preparer);
        shared_.stage_prepared[stage_.slot].arrive();
      }
    });
  }

  __device__ __forceinline__ void multiply_tiles(int multiplier, int warp) {
    // Inlined any later, it would keep the sums in memory.
    for_each_tile([&](const TileSlot& slot) __attribute__((always_inline)) {
      Pieces pieces;
      multiply_narrowest<kRows>(pieces, slot, uniform(slot.tile.rows), multiplier, warp);
      if constexpr (!kKeepsSums) finish(pieces, slot.tile, multiplier, warp);
    });
    tma::wait_for_store_reads<0>();
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply_narrowest(Pieces& pieces, const TileSlot& slot, int rows,
                                                     int multiplier, int warp) {
    if constexpr (kWidth > kRowStep) {
      if (rows <= kWidth - kRowStep)
        return multiply_narrowest<kWidth - kRowStep>(pieces, slot, rows, multiplier, warp);
    }
    float sums[kWidth / 2] = {};
    wgmma::pin(sums);
    Format::accumulate(sums, Feed{gemm_, shared_, stage_}, slot.tile, multiplier, warp);
    wgmma::pin(sums);
#pragma unroll
    for (int row = 0; row < kWidth; row += 16)
      round_piece(pieces[row / 16], sums + row / 2, slot, row, multiplier * kMultiplierColumns + 16 * warp);
#pragma unroll
    for (int i = 4 * kWidth / 16; i < 4 * kRows / 16; ++i) pieces[i / 4][i % 4] = 0;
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

  __device__ __forceinline__ void finish(Pieces& pieces, const Tile& tile, int multiplier, int warp) {
    if (!Finish::has_work(gemm_, tile, multiplier)) return;
    Finish finish(gemm_, maps_, tile, multiplier);
    const int rows = uniform(tile.rows), team = multiplier / Finish::kTeamSize;
#pragma unroll(Finish::kIsHeavy ? 1 : kRows / kBoxLines)
    for (int first = 0; first < kRows; first += kBoxLines) {
      if (first >= rows) break;
      finish.take(pieces, first, [&](bool for_tma) -> const Boxes& {
        Boxes& boxes = shared_.out_boxes[out_box_];
        out_box_ = (out_box_ + 1) % kOutBoxes;
        if (is_store_issuer()) tma::wait_for_store_reads<kOutBoxes - 1>();
        sync_warpgroups<Finish::kTeamSize>(team);
#pragma unroll
        for (int i = 0; i < kBoxPieces; ++i)
          stage_piece(pieces[i], boxes[multiplier] + 16 * i * kLineChunks, warp);
        if (for_tma) fence_for_async_readers();
        sync_warpgroups<Finish::kTeamSize>(team);
        return boxes;
      });
      // Registers have no index.
#pragma unroll
      for (int i = 4 * kBoxPieces; i < 4 * kRows / 16; ++i)
        pieces[i / 4 - kBoxPieces][i % 4] = pieces[i / 4][i % 4];
    }
  }

  // A warp's 16 columns of 16 rows. sums[4 i + 2 j + k] is row 8 i + 2 (lane % 4) + k, column 8 j + lane / 4.
  __device__ __forceinline__ void round_piece(uint32_t (&pairs)[4], const float* sums, const TileSlot& slot,
                                              int row, int column) const {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 row_factors{};
      typename Epilogue::Column column_factor{};
      if constexpr (Epilogue::kHasFactors) {
        row_factors = reinterpret_cast<const float2*>(slot.row_factors + row + i / 2 * 8)[lane % 4];
        column_factor = slot.column_factors[column + i % 2 * 8 + lane / 4];
      }
      const float2 result{Epilogue::apply(sums[2 * i], row_factors.x, column_factor),
                          Epilogue::apply(sums[2 * i + 1], row_factors.y, column_factor)};
      if constexpr (kKeepsSums) {
        keep_pair(gemm_, slot.tile, row + i / 2 * 8 + lane % 4 * 2,
                  slot.tile.column + column + i % 2 * 8 + lane / 4, result);
      } else {
        pairs[i] = bf16x2::pack(result.x, result.y);
      }
    }
  }

  static __device__ __forceinline__ void stage_piece(const uint32_t (&pairs)[4], uint4* lines, int warp) {
    const int lane = lane_index();
    const uint4* target = lines + swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     shared_address(target)),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]));
  }

  const PkGemm& gemm_;
  const PkGemmMaps& maps_;
  Shared& shared_;
  RingPosition<kStages> stage_;
  uint32_t out_box_ = 0;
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
  cudaError_t status = cudaErrorInvalidValue;
  const auto launch_if_named = [&]<class Finish>() {
    using Own = Kernel<Format, Finish>;
    constexpr int kSharedBytes = sizeof(typename Own::Shared);
    static_assert(kSharedBytes <= 227 * 1024);
    if (gemm.step.finish != Finish::kName) return;
    status = launch<grouped_gemm<Format, Finish>, kSharedBytes>({grid, Own::kThreads, kCluster}, stream, gemm,
                                                                maps);
  };
  (launch_if_named.template operator()<Finishes>(), ...);
  return status;
}

}  // namespace prime_kernels::gemm::sm90
