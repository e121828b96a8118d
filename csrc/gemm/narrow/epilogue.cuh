// The narrow GEMM's epilogue. The consumers scale the accumulators and round them into shared memory. From
// there they write out whole rows of the result, of its activation, or of both.
#pragma once

#include "gemm/narrow/tile.cuh"
#include "gemm/scaling.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::gemm::narrow {

template <class Scaling, class Shape>
class Epilogue {
 public:
  using Result = uint4[Shape::kRows][Shape::kResultChunks];

  struct Factors {
    alignas(8) float of_rows[Scaling::kHasFactors ? Shape::kRows : 1];
    typename Scaling::Column of_columns[Scaling::kHasFactors ? Shape::kColumns : 1];
  };

  // Starts to load one row factor and one column factor in each thread. `post_factors` writes them to shared
  // memory, and the consumers must synchronize between that and `take_piece`.
  __device__ Epilogue(const PkGemm& gemm, const Tile& tile, Factors& factors)
      : gemm_(gemm), tile_(tile), factors_(factors) {
    if constexpr (Scaling::kHasFactors) {
      if (threadIdx.x < Shape::kRows) of_row_ = Scaling::row_factor(gemm, tile, threadIdx.x);
      if (threadIdx.x < Shape::kColumns)
        of_column_ = Scaling::column_factor(gemm, tile, Shape::column_in(tile, threadIdx.x));
    }
  }

  __device__ __forceinline__ void post_factors() const {
    if constexpr (Scaling::kHasFactors) {
      if (threadIdx.x < Shape::kRows) factors_.of_rows[threadIdx.x] = of_row_;
      if (threadIdx.x < Shape::kColumns) factors_.of_columns[threadIdx.x] = of_column_;
    }
  }

  // Scales one piece's accumulators, and rounds them into `result` or stores them as FP32 partials.
  // acc[4 i + 2 j + h] is at the tile's row 8 i + 2 (lane % 4) + h and column `column` + 8 j.
  template <bool kStoresPartials, int kAccs>
  __device__ __forceinline__ void take_piece(float (&acc)[kAccs], int column, Result& result) const {
#pragma unroll
    for (int i = 0; i < kAccs / 2; ++i) {
      const int row = i / 2 * kRowMultiple + 2 * (lane_index() % 4), tile_column = column + i % 2 * 8;
      float2 row_factors{};
      typename Scaling::Column column_factor{};
      if constexpr (Scaling::kHasFactors) {
        row_factors = *reinterpret_cast<const float2*>(factors_.of_rows + row);
        column_factor = factors_.of_columns[tile_column];
      }
      // wgmma writes the accumulators asynchronously. This keeps the compiler from reading them before the
      // wait.
      asm volatile("" : "+f"(acc[2 * i]), "+f"(acc[2 * i + 1]));
      const float2 scaled{Scaling::apply(acc[2 * i], row_factors.x, column_factor),
                          Scaling::apply(acc[2 * i + 1], row_factors.y, column_factor)};
      if constexpr (kStoresPartials) {
        store_partial_pair(gemm_, tile_, row, tile_.column + tile_column, scaled);
      } else {
        const uint32_t pair = bf16x2::pack(scaled.x, scaled.y);
        reinterpret_cast<uint16_t*>(result[row])[tile_column] = pair;
        reinterpret_cast<uint16_t*>(result[row + 1])[tile_column] = pair >> 16;
      }
    }
  }

  __device__ __forceinline__ void write(const Result& result) const {
    if (gemm_.partials) return;
    if (gemm_.out) store(result);
    if (gemm_.epilogue.out)
      is_gated(gemm_) ? activate<PK_GATED>(result) : activate<PK_UNGATED, PK_IDENTITY>(result);
  }

  static __device__ bool is_gated(const PkGemm& gemm) {
    return gemm.epilogue.kind == PK_ACTIVATE && moe::is_gated(gemm.epilogue.activation);
  }

 private:
  // Calls `body(row)` for each of this thread's rows, where kChunks threads share a row. `row` may lie past
  // the tile's end, because the loop's bounds must be the same across the warp. If they were not, ptxas would
  // stop using uniform registers in the mainloop.
  template <uint32_t kChunks, class Body>
  __device__ __forceinline__ void for_each_row(uint32_t thread, Body body) const {
    static_assert(Shape::kRows % (kWarpSize / kChunks) == 0);
    const int rows = uniform(tile_.rows);
#pragma unroll 1
    for (int first = uniform(thread / kChunks); first < rows; first += Shape::kConsumerThreads / kChunks)
      body(first + thread % kWarpSize / kChunks);
  }

  __device__ __forceinline__ void store(const Result& result) const {
    constexpr int kChunks = Shape::kColumns / kChunkValues;
    const int thread = fresh_thread_index(), chunk = thread % uint32_t{kChunks},
              column = Shape::column_in(tile_, chunk * kChunkValues);
    for_each_row<kChunks>(thread, [&](int row) {
      if (row < tile_.rows && column < gemm_.columns)
        moe::Vector::of(result[row][chunk])
            .store(gemm_.out, int64_t(tile_.row + row) * gemm_.columns + column);
    });
  }

  template <PkActivationKind... kKinds>
  __device__ __forceinline__ void activate(const Result& result) const {
    constexpr bool kGated = (moe::is_gated(kKinds) && ...);
    constexpr uint32_t kChunks = (kGated ? Shape::kHalfColumns : Shape::kColumns) / kChunkValues;
    const PkEpilogue& epilogue = gemm_.epilogue;
    const uint32_t thread = fresh_thread_index();
    const int chunk = thread % kChunks, column = tile_.column + chunk * kChunkValues;
    const moe::GateAndUp bias = moe::GateAndUp::bias(epilogue, tile_.group, moe::readable(epilogue, column));
    for_each_row<kChunks>(thread, [&](int row) {
      const moe::GateAndUp hidden{moe::Vector::of(result[row][chunk]),
                                  moe::Vector::of(result[row][chunk + kGated * kChunks])};
      moe::Vector activated;
      moe::with_activation<kKinds...>(epilogue.activation, [&]<PkActivationKind kKind>() {
        activated = moe::activate<kKind>(epilogue, hidden, bias);
      });
      const bool live = row < tile_.rows && column < epilogue.width;
      if constexpr (!kGated) {
        moe::write_activated(epilogue, tile_.row + row, column, live, activated);
      } else if (live) {
        activated.store(epilogue.out, int64_t(tile_.row + row) * epilogue.width + column);
      }
    });
  }

  const PkGemm& gemm_;
  const Tile& tile_;
  Factors& factors_;
  float of_row_{};
  typename Scaling::Column of_column_{};
};

}  // namespace prime_kernels::gemm::narrow
