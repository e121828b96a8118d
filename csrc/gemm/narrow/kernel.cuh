// The narrow GEMM: the forward product for groups with few rows, which is bound by reading and decoding the
// weights. A thread block has one producer warp and several consumer warps, and in most Shapes (tile.cuh)
// several thread blocks share an SM. Each takes tiles as PkNarrowPlan says, and loads the next tile during
// the epilogue of the one before.
//
// The kernel swaps the operands: the weights are the tensor cores' register operand, and A's rows lie on the
// instruction's N, which can be any multiple of 8. It can gather A, add LoRA's product, and apply an
// activation.
//
// Beside what narrow/stage.cuh asks for, a Format supplies:
//   Scaling     the factors on the accumulators: see gemm/scaling.cuh
//   Lookup      has the `Table` that starts the shared memory, and a `fill` that the consumers run first
//   prepare     if kPrepares, the producer's work on a stage once its copies have landed
//   multiply    adds a stage to the accumulators. The deep tile uses the Format's `Decoded` instead
//   Gpu         `Hopper` (hopper.cuh) or `Portable` (portable.cu)
//
// A Gpu supplies:
//   Maps, prefetch   its TMA tensor maps, if it has any, and a function that prefetches them
//   Cores            its tensor-core instruction: see decoding.cuh
//   fence            orders a thread's writes to shared memory before TMA's accesses
//   WeightLoader     loads a stage's weights, and arrives kOwnArrivals times on the stage's full barrier
//   BoxLoader        if kHasBoxes, loads an ungathered A by TMA, in place of RowLoader
//   kOverlaps        whether the kernel may use the GEMM's `is_settled` and `tile_counter`
//   kMostRingKib     the most shared memory that the ring may take
//   kFitsRing        whether the ring is shortened on an SM with little shared memory. Maps then has `stages`
//   kSpareBlocks     how many fewer thread blocks than the Shape's kOccupancy to budget registers for
#pragma once

#include <variant>

#include "common/launch.cuh"
#include "gemm/barrier.cuh"
#include "gemm/narrow/epilogue.cuh"
#include "gemm/narrow/low_rank.cuh"
#include "gemm/narrow/relay.cuh"
#include "gemm/narrow/rows.cuh"
#include "gemm/nvfp4_decoding.cuh"

namespace prime_kernels::gemm::narrow {

template <class Format, class Shape, bool kTakesLowRank>
class Kernel {
  using Stage = narrow::Stage<Format, Shape>;
  using Epilogue = narrow::Epilogue<typename Format::Scaling, Shape>;
  using Gpu = typename Format::Gpu;
  using Maps = typename Gpu::Maps;
  using OwnRowTiles = RowTiles<Shape::kRows, Format::kHasAScales>;
  using WeightLoader = typename Gpu::template WeightLoader<Stage>;
  using OwnLowRank = LowRank<Shape>;
  using Table = typename Format::Lookup::Table;
  using OwnRelay = std::conditional_t<Shape::kIsDeep, Relay<Shape>, char>;
  static constexpr int kPieces = Shape::kPieces, kTileSlots = 2;
  static constexpr bool kHasBoxes =
      Gpu::kHasBoxes && Format::kABits == 16 && Shape::kColumns > Tiny::kColumns;
  // A producer that prepares has no registers to spare for this, and a rollout's A never needs preparing.
  static constexpr bool kOverlaps = Gpu::kOverlaps && !Format::kPrepares;
  // The shared memory that everything but the ring takes. The 256 bytes allow for the tiles and the barriers.
  static constexpr int kHeaderKib = ceil_div(sizeof(typename Epilogue::Factors) + sizeof(OwnRelay) +
                                                 kTileSlots * sizeof(typename OwnLowRank::Adapters) + 256,
                                             1024) +
                                    sizeof(Table) / 1024;
  // The ring gets what is left of this thread block's share of Hopper's 228 KiB. The driver keeps 1 KiB for
  // each thread block.
  static constexpr int kRingBytes =
      std::min(228 / Shape::kOccupancy - 1 - kHeaderKib, Gpu::kMostRingKib) * 1024;
  static constexpr int kStages = std::clamp(kRingBytes / int(sizeof(Stage)), 2, 8);

 public:
  struct Shared : Table {
    OwnRelay relay;
    typename Epilogue::Factors factors;
    Tile tiles[kTileSlots];
    typename OwnLowRank::Adapters adapters[kTileSlots];
    Barrier full[kStages], empty[kStages], tile_full[kTileSlots], tile_empty[kTileSlots];
    // These come last, so that a shorter ring can leave the end unallocated.
    Stage stages[kStages];
  };

  static constexpr int shared_bytes(int stages) {
    return sizeof(Shared) - (kStages - stages) * sizeof(Stage);
  }

  // Returns the most stages with which two thread blocks fit an SM that has `shared_kib` KiB, so that one's
  // start-up and epilogue overlap the other's mainloop. If two never fit, the ring keeps all its stages.
  static constexpr int fitting_stages(int shared_kib) {
    for (int stages = kStages; stages >= 2; --stages) {
      if (2 * (shared_bytes(stages) + 1024) <= shared_kib * 1024) return stages;
    }
    return kStages;
  }

  __device__ Kernel(const PkGemm& gemm, const Maps& maps, Shared& shared)
      : gemm_(gemm), maps_(maps), shared_(shared) {}

  __device__ __forceinline__ void run() {
    warp_index() < Shape::kWarps ? init_barriers() : prefetch_first();
    if (Shape::kRows == Tiny::kRows && is_dense() && warp_index() < Shape::kTeamWarps) prefetch_weights();
    if (warp_index() == Shape::kWarps) return produce();
    pdl_wait();
    if (warp_index() == 0)
      moe::fill_uncovered(gemm_.epilogue, fill_uncovered_rows<PK_FORWARD>(gemm_, lane_index(), kWarpSize));
    consume();
  }

 private:
  // The start and the length of the range of K that this thread block sums. blockIdx.y counts the splits of
  // K.
  __device__ uint32_t k_begin() const { return blockIdx.y * gemm_.split_k; }
  __device__ int own_k() const { return min(gemm_.split_k, int(gemm_.k - k_begin())); }

  __device__ void next_stage() {
    if constexpr (Gpu::kFitsRing) {
      stage_.advance_within(maps_.stages);
    } else {
      stage_.advance();
    }
  }

  __device__ bool is_dense() const { return !gemm_.groups.ends && !gemm_.ids.data; }

  __device__ bool has_low_rank() const { return kTakesLowRank && gemm_.low_rank.rank; }

  __device__ bool takes_boxes() const { return kHasBoxes && !gemm_.gather.sources; }

  static __device__ void sync_consumers() {
    asm volatile("bar.sync 1, %0;" ::"n"(Shape::kConsumerThreads) : "memory");
  }

  __device__ __forceinline__ void init_barriers() {
    if constexpr (Shape::kIsDeep) shared_.relay.init();
    // One thread takes all the tiles' barriers. With one lane for each, racecheck reports a false race with
    // the Lookup's table.
    if (threadIdx.x == kWarpSize) {
#pragma unroll
      for (int slot = 0; slot < kTileSlots; ++slot) {
        shared_.tile_full[slot].init(1);
        shared_.tile_empty[slot].init(Shape::kConsumerThreads);
      }
    }
    if (threadIdx.x < kStages) {
      shared_.empty[threadIdx.x].init(Shape::kTeamWarps * kWarpSize);
      shared_.full[threadIdx.x].init(Gpu::kOwnArrivals + kWarpSize);
      Gpu::fence();
    }
    if (threadIdx.x == 0) Gpu::prefetch(maps_, takes_boxes());
    asm volatile("bar.arrive 2, %0;" ::"n"(Shape::kThreads) : "memory");
    Format::Lookup::template fill<Shape::kConsumerThreads>();
    sync_consumers();
  }

  // Waits until `init_barriers` has initialized the barriers. The producer reads the offsets before it calls
  // this, so that the two overlap.
  static __device__ void wait_for_init() {
    asm volatile("bar.sync 2, %0;" ::"n"(Shape::kThreads) : "memory");
  }

  // With one group, the tile's columns are known without reading the offsets, so the first weights can be
  // prefetched into L2 before the PDL wait. Prefetching more than kPrefetchedK would delay the first stage.
  __device__ __forceinline__ void prefetch_weights() const {
    constexpr int kPrefetchedK = 1024;
    // A warp issues bulk prefetches one lane at a time, so the columns are shared among the warps.
    constexpr int kLanes = kPieceColumns * kPieces;
    const int column = blockIdx.x * Shape::kColumns + warp_index() * kLanes + lane_index(), first = k_begin();
    if (lane_index() >= kLanes || column >= gemm_.columns) return;
    const char* weights =
        static_cast<const char*>(gemm_.b.data) + uint64_t(column) * Stage::weight_bytes(gemm_.k);
    prefetch_bytes(weights + Stage::weight_bytes(first),
                   Stage::weight_bytes(min(gemm_.k - first, kPrefetchedK)));
  }

  // Prefetches this GEMM's weights while the kernel that sorts the rows by expert still runs, since memory
  // would otherwise be idle. The offsets are not known yet, so this guesses that the first experts have rows.
  // Lane 0 takes the codes, and lane 1 the block scales.
  __device__ __forceinline__ void prefetch_first() const {
    const PkWeightParts& weights = gemm_.prefetched;
    if (blockIdx.x >= weights.parts || lane_index() >= 2) return;
    const PkExpertBytes& tensor = weights.tensors[lane_index()];
    const int group = blockIdx.x / weights.expert_parts;
    const int64_t first = int64_t(blockIdx.x % weights.expert_parts) * tensor.part_bytes;
    if (group >= gemm_.groups.count || first >= tensor.bytes) return;
    prefetch_bytes(static_cast<const char*>(tensor.data) + group * tensor.bytes + first,
                   min(tensor.bytes - first, int64_t{tensor.part_bytes}));
  }

  // What the producer has done by the time that it enters its loop. `loaded` stages of the first tile have
  // their weights already, and `tile` is set only if there are any.
  struct Start {
    OwnRowTiles row_tiles;
    Tile tile;
    int loaded;
  };

  __device__ __forceinline__ Start start_after_wait() const {
    pdl_wait();
    const OwnRowTiles row_tiles(gemm_);
    wait_for_init();
    return {row_tiles};
  }

  // Finds the first tile and fills the ring with its weights before the PDL wait, so that memory stays busy
  // while the previous kernels drain. The weights and the offsets must be settled.
  __device__ __forceinline__ Start start_early() {
    const OwnRowTiles row_tiles(gemm_, true);
    wait_for_init();
    const Tile tile = tile_at(row_tiles, blockIdx.x, true);
    const int loaded = tile.rows > 0 ? min(ceil_div(own_k(), Stage::kK), kStages) : 0;
    const WeightLoader weights(gemm_, maps_, tile);
#pragma unroll 1
    for (int slot = 0; slot < loaded; ++slot)
      weights.load(shared_.stages[slot], k_begin() / Stage::kK + slot, shared_.full[slot]);
    pdl_wait();
    return {row_tiles, tile, loaded};
  }

  __device__ __forceinline__ Tile tile_at(const OwnRowTiles& row_tiles, uint32_t index, bool is_early) const {
    const uint32_t column_tiles = ceil_div(gemm_.columns, Shape::kColumns);
    const bool is_gated = Epilogue::is_gated(gemm_);
    Tile tile = row_tiles.find(index / column_tiles, is_early);
    tile.out_row = tile.row;
    tile.column = index % column_tiles * (is_gated ? Shape::kHalfColumns : Shape::kColumns);
    tile.column_stride = is_gated ? gemm_.epilogue.width : Shape::kHalfColumns;
    return tile;
  }

  __device__ __forceinline__ void produce() {
    auto [row_tiles, first, loaded] = kOverlaps && gemm_.is_settled ? start_early() : start_after_wait();
    RingPosition<kTileSlots> position;
#pragma unroll 1
    for (uint32_t index = blockIdx.x;; index = tile_after(index), position.advance(), loaded = 0) {
      const Tile tile = loaded ? first : tile_at(row_tiles, index, false);
      position.wait_empty(shared_.tile_empty);
      if (has_low_rank() && tile.rows > 0) OwnLowRank(gemm_, tile).prepare(shared_.adapters[position.slot]);
      if (lane_index() == 0) {
        shared_.tiles[position.slot] = tile;
        shared_.tile_full[position.slot].arrive();
      }
      if (tile.rows == 0) break;
      load_tile(tile, loaded);
      if (Shape::kIsDeep) break;
    }
    wait_for_copies();
  }

  // SMs get unequal shares of the memory's bandwidth, and a small kernel that still runs can keep a thread
  // block from starting until another has ended. Claiming tiles evens out both. A claim is made only once the
  // last tile's loads have all started: claiming a tile ahead lost half of the gain.
  __device__ __forceinline__ uint32_t tile_after(uint32_t index) const {
    if (kOverlaps && gemm_.tile_counter)
      index = uniform(lane_index() == 0 ? atomicAdd(gemm_.tile_counter, 1) : 0);
    return gridDim.x + index;
  }

  __device__ __forceinline__ void load_tile(const Tile& tile, int loaded) {
    const WeightLoader weights(gemm_, maps_, tile);
    if constexpr (kHasBoxes) {
      if (takes_boxes())
        return load_stages(tile, loaded, weights, typename Gpu::template BoxLoader<Stage>(maps_, tile));
    }
    load_stages(tile, loaded, weights, RowLoader<Format, Shape>(gemm_, tile));
  }

  template <class Rows>
  __device__ __forceinline__ void load_stages(const Tile& tile, int loaded, const WeightLoader& weights,
                                              const Rows& rows) {
    // The number of stages by which `prepare` runs behind the copies, to give them time to land.
    constexpr int kLag = Format::kPrepares ? (kStages - 1) / 2 : 0;
    const int k = own_k(), stages = ceil_div(k, Stage::kK), first = k_begin() / Stage::kK;
    RingPosition<kStages> landed = stage_;
#pragma unroll 1
    for (int index = 0; index < stages + kLag; ++index) {
      if (index < stages) {
        Barrier& full = shared_.full[stage_.slot];
        stage_.wait_empty(shared_.empty);
        if (index >= loaded) weights.load(shared_.stages[stage_.slot], first + index, full);
        rows.load(shared_.stages[stage_.slot], first + index, full);
        next_stage();
      }
      if constexpr (Format::kPrepares) {
        commit_copies();
        if (index < kLag) continue;
        wait_for_copies_but<kLag>();
        __syncwarp();
        Format::prepare(shared_.stages[landed.slot], tile.rows, k - (index - kLag) * Stage::kK);
        shared_.full[landed.slot].arrive();
        landed.advance();
      }
    }
  }

  // The consumers do not free a tile's last stage at once, but reuse it for the rounded result. The deep tile
  // has no next tile to load, so it uses stage 0.
  __device__ __forceinline__ typename Epilogue::Result& result() {
    static_assert(sizeof(typename Epilogue::Result) <= sizeof(Stage));
    return reinterpret_cast<typename Epilogue::Result&>(shared_.stages[Shape::kIsDeep ? 0 : stage_.slot]);
  }

  __device__ __forceinline__ void consume() {
#pragma unroll 1
    for (RingPosition<kTileSlots> position;; position.advance(), next_stage()) {
      position.wait_full(shared_.tile_full);
      const Tile& tile = shared_.tiles[position.slot];
      const int rows = uniform(tile.rows);
      if (rows == 0) return;
      const Epilogue epilogue(gemm_, tile, shared_.factors);
      // Posting the factors waits for their loads. With a table, an SM has too few thread blocks to hide that
      // wait, so the factors are posted after the mainloop instead.
      if (!kHasTable<Format>) epilogue.post_factors();
      multiply_narrowest<Shape::kRows>(tile, rows, epilogue);
      if (has_low_rank()) {
        sync_consumers();
        OwnLowRank(gemm_, tile).add_to(result(), shared_.adapters[position.slot]);
      }
      Gpu::fence();
      sync_consumers();
      epilogue.write(result());
      if (Shape::kIsDeep) return;
      shared_.empty[stage_.slot].arrive();
      shared_.tile_empty[position.slot].arrive();
    }
  }

  // Runs the mainloop that was compiled for the smallest kWidth that holds `rows`, and writes the scaled
  // accumulators out. The widths are multiples of 8 up to 32, and of 16 from there on.
  template <int kWidth>
  __device__ __forceinline__ void multiply_narrowest(const Tile& tile, int rows, const Epilogue& epilogue) {
    constexpr int kNarrower = kWidth - (kWidth > 32 ? 2 : 1) * kRowMultiple;
    if constexpr (kNarrower > 0) {
      if (rows <= kNarrower) return multiply_narrowest<kNarrower>(tile, rows, epilogue);
    }
    const int first_piece = warp_index() % Shape::kTeamWarps * kPieces;
    Piece<Stage> pieces[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) pieces[i] = {tile, first_piece + i};
    float acc[kPieces][kWidth / 2] = {};
    bool has_acc = true;
    if constexpr (Shape::kIsDeep) {
      has_acc = accumulate_by_turns(acc[0], pieces[0]);
    } else {
      accumulate(acc, pieces);
    }
    if (kHasTable<Format>) epilogue.post_factors();
    sync_consumers();
    if (!has_acc) return;
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const int column = (first_piece + i) * kPieceColumns + lane_index() / 4;
      gemm_.partials ? epilogue.template take_piece<true>(acc[i], column, result())
                     : epilogue.template take_piece<false>(acc[i], column, result());
    }
  }

  template <int kAccs>
  __device__ __forceinline__ void accumulate(float (&acc)[kPieces][kAccs],
                                             const Piece<Stage> (&pieces)[kPieces]) {
#pragma unroll 1
    for (int k = own_k();; next_stage()) {
      stage_.wait_full(shared_.full);
      Format::multiply(acc, shared_.stages[stage_.slot], pieces, k);
      if ((k -= Stage::kK) <= 0) return;
      shared_.empty[stage_.slot].arrive();
    }
  }

  // The mainloop of the deep tile (see tile.cuh), in which teams of warps take stages in turn. Returns
  // whether this warp holds the final accumulators.
  template <int kAccs>
  __device__ __forceinline__ bool accumulate_by_turns(float (&acc)[kAccs], Piece<Stage> piece) {
    const int team = warp_index() / Shape::kTeamWarps;
    int k = own_k();
    const auto skip = [&](int stages) { stage_.advance(stages), k -= stages * Stage::kK; };
    if (team == Shape::kTeams - 1) shared_.relay.give(acc);
    skip(team);
    typename Format::template Decoded<Stage> decoded;
    const auto decode_next = [&] {
      if (k <= 0) return false;
      stage_.wait_full(shared_.full);
      decoded.decode(shared_.stages[stage_.slot], piece, k);
      return true;
    };
    if (!decode_next()) return false;
    // Each iteration ends by decoding the weights for the next. If it began by decoding its own, ptxas would
    // move the decoding after the wait for the accumulators, and the teams would no longer overlap.
#pragma unroll 1
    for (uint32_t turn = 0;; ++turn) {
      shared_.relay.take(acc, turn);
      decoded.multiply(acc, shared_.stages[stage_.slot]);
      if (k <= Stage::kK) return true;
      shared_.relay.give(acc);
      shared_.empty[stage_.slot].arrive();
      skip(Shape::kTeams);
      if (!decode_next()) return false;
    }
  }

  const PkGemm& gemm_;
  const Maps& maps_;
  Shared& shared_;
  RingPosition<kStages> stage_;
};

template <class Format, class Shape, bool kTakesLowRank>
__global__ __launch_bounds__(Shape::kThreads, Shape::kOccupancy - Format::Gpu::kSpareBlocks) void narrow_gemm(
    const __grid_constant__ PkGemm gemm, const __grid_constant__ typename Format::Gpu::Maps maps) {
  // The swizzle repeats every 1024 bytes, so the stages need that alignment.
  extern __shared__ __align__(1024) uint4 shared[];
  using GemmKernel = Kernel<Format, Shape, kTakesLowRank>;
  GemmKernel(gemm, maps, *reinterpret_cast<typename GemmKernel::Shared*>(shared)).run();
}

// Launches the kernel for Format and for the Shape that `plan` names, which must be one of Shapes.
template <class Format, class... Shapes>
cudaError_t launch_gemm(const PkGemm& gemm, typename Format::Gpu::Maps maps, PkNarrowPlan plan,
                        void* stream) {
  return dispatch_by_name<Shapes...>(ShapeName{plan.rows, plan.columns, plan.deep}, [&]<class Shape>() {
    // With TMA boxes of another length than its stages, the kernel would wait forever.
    if (Format::Gpu::kHasBoxes && plan.box_bytes != Stage<Format, Shape>::kColumnBytes)
      return cudaErrorInvalidConfiguration;
    const auto launch_one = [&]<bool kTakesLowRank>() {
      using GemmKernel = Kernel<Format, Shape, kTakesLowRank>;
      constexpr int kMostBytes = sizeof(typename GemmKernel::Shared);
      LaunchShape shape{.grid = dim3(plan.grid, plan.splits), .threads = Shape::kThreads, .pdl = true};
      if constexpr (Format::Gpu::kFitsRing) {
        maps.stages = GemmKernel::fitting_stages(plan.shared_kib);
        shape.unused_shared_bytes = kMostBytes - GemmKernel::shared_bytes(maps.stages);
      }
      return launch<narrow_gemm<Format, Shape, kTakesLowRank>, kMostBytes>(shape, stream, gemm, maps);
    };
    // Hopper's kernels for BF16 by NVFP4 are bound by instruction issue, and the code for LoRA's product
    // slows them by 3% even when it does not run. So each is also compiled without that code.
    if constexpr (Format::kBlock == nvfp4::kBlock && Format::kABits == 16 && Format::Gpu::kHasBoxes) {
      if (!gemm.low_rank.rank) return launch_one.template operator()<false>();
    }
    return launch_one.template operator()<true>();
  });
}

}  // namespace prime_kernels::gemm::narrow
