// The Hopper GEMM: a persistent thread block whose warps each do one job.
//
//   scheduler --tile--> loader --stage--> (two preparers) --stage--> two multiplier warpgroups --> out
//
// It computes the transposed product. The right operand (the weights) is wgmma's A, which may come from
// registers; the left operand's rows lie on wgmma's N, which narrows to fit a group's ragged end. Each
// multiplier takes 64 columns, and the thread blocks of a cluster lie side by side and share the left
// operand.
//
// A Format supplies the rest:
//   kProduct, Epilogue
//   kDepth            the depth of a stage
//   Stage, kStages    the ring in shared memory
//   kOutBoxes         each multiplier's buffers for the way out
//   load              starts the copies that fill a stage, kLoadedBytes in all
//   prepare           if kPrepares, one warp's share of the work on a stage that was loaded
//   accumulate        the mainloop: takes each stage of a tile, multiplies and frees it
#pragma once

#include "common/launch.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm90/tma.cuh"
#include "gemm/sm90/wgmma.cuh"

namespace prime_kernels::gemm::sm90 {

constexpr int kRows = PK_SM90_TILE_ROWS;
constexpr int kColumns = PK_SM90_TILE_COLUMNS;
constexpr int kCluster = PK_SM90_CLUSTER;
constexpr int kMultiplierColumns = 64;
constexpr int kMultipliers = kColumns / kMultiplierColumns;
constexpr int kPreparers = 2;
static_assert(kColumns == scale_layout::kTileRows);

// What the formats for the BF16 tensor cores have in common.
struct Bf16Tiling {
  static constexpr int kDepth = kStageDepth;
  static constexpr int kOutBoxes = 2;
  static constexpr bool kPrepares = false;
};

__device__ __forceinline__ int cluster_rank() { return blockIdx.x % kCluster; }

// Loads the left operand's boxes, each thread block a share of them for the whole cluster. `box_at` takes a
// box's first row, counted from the tile's.
template <class BoxAt>
__device__ __forceinline__ void load_left(uint4 (&boxes)[kRows / kBoxLines][kBoxChunks],
                                          const PkTensorMap& map, Barrier& loaded, BoxAt box_at) {
#pragma unroll
  for (int i = 0; i < kRows / kBoxLines; i += kCluster) {
    const int box = i + cluster_rank();
    tma::multicast<kCluster>(boxes[box], map, box_at(box * kBoxLines), loaded);
  }
}

template <class Format>
class Kernel {
  static constexpr int kStages = Format::kStages;
  static constexpr int kTileSlots = 3;
  static constexpr int kOutBoxes = Format::kOutBoxes;
  // The mainloop is compiled for each multiple of this.
  static constexpr int kRowStep = kRows / 8;
  using Epilogue = typename Format::Epilogue;

  struct TileSlot {
    Tile tile;
    alignas(8) float row_factors[Epilogue::kHasFactors ? kRows : 1];
    float column_factors[Epilogue::kHasFactors ? kColumns : 1];
  };

 public:
  static constexpr int kThreads = (kMultipliers + 1) * kWarpgroupSize;

  struct Shared {
    typename Format::Stage stages[kStages];
    alignas(1024) uint4 out_boxes[kMultipliers][kOutBoxes][kBoxChunks];
    TileSlot tiles[kTileSlots];
    Barrier stage_loaded[kStages], stage_prepared[kStages], stage_freed[kStages];
    Barrier tile_posted[kTileSlots], tile_freed[kTileSlots];
  };

  __device__ Kernel(const PkGemm& gemm, const PkGemmMaps& maps, Shared& shared)
      : gemm_(gemm), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    init_barriers();
    const int warp = warp_index() % kWarpgroupWarps, warpgroup = warp_index() / kWarpgroupWarps;
    if (warpgroup > 0) {
      take_registers<232>();
      multiply_tiles(warpgroup - 1, warp);
    } else {
      give_up_registers<40>();
      if (warp == 0) {
        schedule_tiles();
      } else if (warp == 1) {
        load_tiles();
      } else {
        fill_uncovered_rows<Format::kProduct>(gemm_, threadIdx.x % (kPreparers * kWarpSize),
                                              kPreparers * kWarpSize);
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
        shared_.stage_loaded[i].init(1);
        shared_.stage_prepared[i].init(kPreparers);
        shared_.stage_freed[i].init(kCluster * kMultipliers * kWarpgroupWarps);
      }
      for (int i = 0; i < kTileSlots; ++i) {
        shared_.tile_posted[i].init(1);
        shared_.tile_freed[i].init(1 + Format::kPrepares * kPreparers + kMultipliers * kWarpgroupWarps);
      }
      fence_for_async_readers();
    }
    sync_cluster();
  }

  __device__ __forceinline__ void schedule_tiles() {
    TileScheduler<Format::kProduct, kRows, kRowStep, kCluster * kColumns> scheduler(gemm_);
    RingPosition<kTileSlots> position;
    for (int index = blockIdx.x / kCluster;; index += gridDim.x / kCluster, position.advance()) {
      Tile tile = scheduler.find(index);
      tile.column += cluster_rank() * kColumns;
      position.wait_freed(shared_.tile_freed);
      TileSlot& slot = shared_.tiles[position.slot];
      if (lane_index() == 0) slot.tile = tile;
      if constexpr (Epilogue::kHasFactors) {
        if (tile.rows > 0) post_factors(tile, slot);
      }
      shared_.tile_posted[position.slot].arrive_as_warp();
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
      slot.column_factors[i + lane_index()] = Epilogue::column_factor(gemm_, tile, i + lane_index());
    }
  }

  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) {
    for (RingPosition<kTileSlots> position;; position.advance()) {
      position.wait_filled(shared_.tile_posted);
      const TileSlot& slot = shared_.tiles[position.slot];
      if (uniform(slot.tile.rows) == 0) return;
      body(slot);
      shared_.tile_freed[position.slot].arrive_as_warp();
    }
  }

  __device__ __forceinline__ void load_tiles() {
    for_each_tile([&](const TileSlot& slot) {
      const Tile tile = slot.tile;
      if (!is_elected()) return;
      for (int index = 0; index < ceil_div(tile.depth, Format::kDepth); ++index, stage_.advance()) {
        stage_.wait_freed(shared_.stage_freed);
        Barrier& loaded = shared_.stage_loaded[stage_.slot];
        loaded.arrive_expecting(Format::kLoadedBytes);
        Format::load(shared_.stages[stage_.slot], tile, index, maps_, loaded);
      }
    });
  }

  __device__ __forceinline__ void prepare_tiles(int preparer) {
    for_each_tile([&](const TileSlot& slot) {
      const Tile tile = slot.tile;
#pragma unroll 1
      for (int index = 0; index < ceil_div(uniform(tile.depth), Format::kDepth); ++index, stage_.advance()) {
        stage_.wait_filled(shared_.stage_loaded);
        Format::prepare(shared_.stages[stage_.slot], tile, index, preparer);
        shared_.stage_prepared[stage_.slot].arrive_as_warp();
      }
    });
  }

  __device__ __forceinline__ void multiply_tiles(int multiplier, int warp) {
    for_each_tile([&](const TileSlot& slot) {
      multiply_narrowest<kRows>(slot, uniform(slot.tile.rows), multiplier, warp);
    });
    tma::wait_for_store_reads<0>();
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply_narrowest(const TileSlot& slot, int rows, int multiplier,
                                                     int warp) {
    if constexpr (kWidth > kRowStep) {
      if (rows <= kWidth - kRowStep)
        return multiply_narrowest<kWidth - kRowStep>(slot, rows, multiplier, warp);
    }
    float sums[kWidth / 2] = {};
    wgmma::pin(sums);
    Format::accumulate(sums, Feed{shared_, stage_}, slot.tile, multiplier, warp);
    wgmma::pin(sums);
    store<kWidth>(sums, slot, multiplier, warp);
  }

  // A multiplier's end of the ring.
  struct Feed {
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

  // Each box of 64 rows by 64 columns is transposed into shared memory, and leaves from there by TMA.
  template <int kWidth>
  __device__ __forceinline__ void store(const float (&sums)[kWidth / 2], const TileSlot& slot, int multiplier,
                                        int warp) {
    const bool issuer = warp == 0 && lane_index() == 0;
    const int column = multiplier * kMultiplierColumns;
#pragma unroll
    for (int first = 0; first < kWidth; first += kBoxLines) {
      uint4* box = shared_.out_boxes[multiplier][out_box_];
      out_box_ = (out_box_ + 1) % kOutBoxes;
      uint32_t pieces[kBoxLines / 16][4];
#pragma unroll
      for (int row = first; row < min(first + kBoxLines, kWidth); row += 16) {
        round_piece(pieces[(row - first) / 16], sums + row / 2, slot, row, column + 16 * warp);
      }
      if (issuer) tma::wait_for_store_reads<kOutBoxes - 1>();
      sync_warpgroup(multiplier);
#pragma unroll
      for (int row = first; row < min(first + kBoxLines, kWidth); row += 16) {
        stage_piece(pieces[(row - first) / 16], box + (row - first) * kLineChunks, warp);
      }
      fence_for_async_readers();
      sync_warpgroup(multiplier);
      if (issuer) {
        const Tile& tile = slot.tile;
        tma::store(box, maps_.out,
                   tma::ragged(tile.column + column, tile.out_row + first, tile.rows - first));
      }
    }
  }

  // A warp's 16 columns of 16 rows. sums[4 i + 2 j + k] is row 8 i + 2 (lane % 4) + k, column 8 j + lane / 4.
  static __device__ __forceinline__ void round_piece(uint32_t (&pairs)[4], const float* sums,
                                                     const TileSlot& slot, int row, int column) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 row_factors{};
      float column_factor{};
      if constexpr (Epilogue::kHasFactors) {
        row_factors = reinterpret_cast<const float2*>(slot.row_factors + row + i / 2 * 8)[lane % 4];
        column_factor = slot.column_factors[column + i % 2 * 8 + lane / 4];
      }
      pairs[i] = bf16x2::pack(Epilogue::apply(sums[2 * i], row_factors.x, column_factor),
                              Epilogue::apply(sums[2 * i + 1], row_factors.y, column_factor));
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

template <class Format>
__global__ __launch_bounds__(Kernel<Format>::kThreads,
                             1) void grouped_gemm(const __grid_constant__ PkGemm gemm,
                                                  const __grid_constant__ PkGemmMaps maps) {
  // The swizzle repeats every 1024 bytes.
  extern __shared__ __align__(1024) uint4 shared[];
  Kernel<Format>(gemm, maps, *reinterpret_cast<typename Kernel<Format>::Shared*>(shared)).run();
}

template <class Format>
cudaError_t launch_gemm(const PkGemm& gemm, const PkGemmMaps& maps, int grid, void* stream) {
  constexpr int kSharedBytes = sizeof(typename Kernel<Format>::Shared);
  static_assert(kSharedBytes <= 227 * 1024);
  return launch<grouped_gemm<Format>, kSharedBytes>({grid, Kernel<Format>::kThreads, kCluster}, stream, gemm,
                                                    maps);
}

// Launches the Format for the GEMM's product, which is one of kProducts.
template <template <PkProduct> class Format, PkProduct... kProducts>
cudaError_t launch_product(const PkGemm& gemm, const PkGemmMaps& maps, int grid, void* stream) {
  return with_product<kProducts...>(gemm.product, [&]<PkProduct kProduct>() {
    return launch_gemm<Format<kProduct>>(gemm, maps, grid, stream);
  });
}

}  // namespace prime_kernels::gemm::sm90
