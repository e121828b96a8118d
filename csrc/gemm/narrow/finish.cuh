// What becomes of a narrow tile's sums. They are rounded into shared memory, and leave from there in whole
// rows: as they are, through an activation, or both.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/narrow/tile.cuh"
#include "moe/activation.cuh"

namespace prime_kernels::gemm::narrow {

template <class Epilogue, class Shape>
class Finish {
 public:
  // The padding frees the transposing writes of bank conflicts.
  using Result = uint4[Shape::kRows][Shape::kColumns / kChunkValues + 1];

  struct Factors {
    alignas(8) float of_rows[Epilogue::kHasFactors ? Shape::kRows : 1];
    typename Epilogue::Column of_columns[Epilogue::kHasFactors ? Shape::kColumns : 1];
  };

  __device__ Finish(const PkGemm& gemm, const Tile& tile, Factors& factors)
      : gemm_(gemm), tile_(tile), factors_(factors) {}

  __device__ __forceinline__ void post_factors() const {
    if constexpr (Epilogue::kHasFactors) {
      const int own = threadIdx.x;
      if (own < Shape::kRows) factors_.of_rows[own] = Epilogue::row_factor(gemm_, tile_, own);
      if (own < Shape::kColumns)
        factors_.of_columns[own] = Epilogue::column_factor(gemm_, tile_, column_of(own));
    }
  }

  // sums[4 i + 2 j + k] is row 8 i + 2 (lane % 4) + k, and 8 j past `column`.
  template <bool kKeepsSums, int kSums>
  __device__ __forceinline__ void take_piece(float (&sums)[kSums], int column, Result& result) const {
#pragma unroll
    for (int i = 0; i < kSums / 2; ++i) {
      const int row = i / 2 * kRowStep + 2 * (lane_index() % 4), own = column + i % 2 * 8;
      float2 row_factors{};
      typename Epilogue::Column column_factor{};
      if constexpr (Epilogue::kHasFactors) {
        row_factors = *reinterpret_cast<const float2*>(factors_.of_rows + row);
        column_factor = factors_.of_columns[own];
      }
      // Asynchronous tensor cores wrote these behind the compiler's back.
      asm volatile("" : "+f"(sums[2 * i]), "+f"(sums[2 * i + 1]));
      const float2 scaled{Epilogue::apply(sums[2 * i], row_factors.x, column_factor),
                          Epilogue::apply(sums[2 * i + 1], row_factors.y, column_factor)};
      if constexpr (kKeepsSums) {
        keep_pair(gemm_, tile_, row, tile_.column + own, scaled);
      } else {
        const uint32_t pair = bf16x2::pack(scaled.x, scaled.y);
        reinterpret_cast<uint16_t*>(result[row])[own] = pair;
        reinterpret_cast<uint16_t*>(result[row + 1])[own] = pair >> 16;
      }
    }
  }

  __device__ __forceinline__ void write(const Result& result) const {
    if (gemm_.sums) return;
    if (gemm_.out) store(result);
    if (gemm_.step.out)
      is_gated(gemm_) ? activate<PK_GATED>(result) : activate<PK_RELU2, PK_OF_DENSE>(result);
  }

  static __device__ bool is_gated(const PkGemm& gemm) {
    return gemm.step.finish == PK_ACTIVATE && moe::is_gated(gemm.step.kind);
  }

 private:
  // Of the GEMM, for one of the tile's.
  __device__ int column_of(uint32_t own) const {
    return tile_.column_of(own / Shape::kHalfColumns) + own % Shape::kHalfColumns;
  }

  // A loop that lanes leave at different times would drive the mainloop out of the uniform registers.
  template <uint32_t kChunks, class Body>
  __device__ __forceinline__ void for_each_row(uint32_t own, Body body) const {
    static_assert(Shape::kRows % (kWarpSize / kChunks) == 0);
    const int rows = uniform(tile_.rows);
#pragma unroll 1
    for (int first = uniform(own / kChunks); first < rows; first += Shape::kMultipliers / kChunks)
      body(first + own % kWarpSize / kChunks);
  }

  __device__ __forceinline__ void store(const Result& result) const {
    constexpr int kChunks = Shape::kColumns / kChunkValues;
    const int own = fresh_thread_index(), chunk = own % uint32_t{kChunks},
              column = column_of(chunk * kChunkValues);
    for_each_row<kChunks>(own, [&](int row) {
      if (row < tile_.rows && column < gemm_.columns)
        moe::Vector::of(result[row][chunk])
            .store(gemm_.out, int64_t(tile_.row + row) * gemm_.columns + column);
    });
  }

  template <PkActivationKind... kKinds>
  __device__ __forceinline__ void activate(const Result& result) const {
    constexpr bool kGated = (moe::is_gated(kKinds) && ...);
    constexpr uint32_t kChunks = (kGated ? Shape::kHalfColumns : Shape::kColumns) / kChunkValues;
    const PkActivationStep& step = gemm_.step;
    const uint32_t own = fresh_thread_index();
    const int chunk = own % kChunks, column = tile_.column + chunk * kChunkValues;
    const moe::GateAndUp bias = moe::GateAndUp::bias(step, tile_.group, moe::readable(step, column));
    for_each_row<kChunks>(own, [&](int row) {
      const moe::GateAndUp hidden{moe::Vector::of(result[row][chunk]),
                                  moe::Vector::of(result[row][chunk + kGated * kChunks])};
      moe::Vector activated;
      moe::with_activation<kKinds...>(
          step.kind, [&]<PkActivationKind kKind>() { activated = moe::activate<kKind>(hidden, bias); });
      const bool live = row < tile_.rows && column < step.width;
      if constexpr (!kGated) {
        moe::write_activated(step, tile_.row + row, column, live, activated);
      } else if (live) {
        activated.store(step.out, int64_t(tile_.row + row) * step.width + column);
      }
    });
  }

  const PkGemm& gemm_;
  const Tile& tile_;
  Factors& factors_;
};

}  // namespace prime_kernels::gemm::narrow
