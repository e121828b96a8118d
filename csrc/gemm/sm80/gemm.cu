// The portable GEMM, which runs on any GPU from Ampere on. cp.async fills a ring of stages, and mma.sync
// multiplies in BF16. A thread block takes one tile. Two thread blocks share an SM, so that each one's
// start-up and epilogue overlap the other's mainloop.
#include "common/byte_codecs.cuh"
#include "common/launch.cuh"
#include "gemm/sm80/result.cuh"

namespace prime_kernels::gemm::sm80 {
namespace {

// The mainloop is compiled once for each multiple of this many rows.
constexpr int kRowMultiple = 32;

// Keeps the tile's description through the mainloop, which has neither registers nor shared memory to spare
// for it. Each lane holds one word of the description, and `get` collects the words by shuffles.
class ParkedTile {
 public:
  __device__ explicit ParkedTile(const PairedTile& tile) {
#pragma unroll
    for (int i = 0; i < kWords; ++i)
      word_ = lane_index() == i ? reinterpret_cast<const int*>(&tile)[i] : word_;
  }

  __device__ __forceinline__ PairedTile get() const {
    PairedTile tile;
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<int*>(&tile)[i] = __shfl_sync(kWholeWarp, word_, i);
    return tile;
  }

 private:
  static constexpr int kWords = sizeof(PairedTile) / sizeof(int);

  int word_ = 0;
};

template <PkProduct kProduct, class B>
class Kernel {
  using A = Bf16Rows<B::kK, kRows, kAMajor<kProduct>>;
  using Scaling = typename B::Scaling;
  static constexpr bool kIsPlainFp8 = std::is_same_v<Scaling, Fp8Scales>;
  static constexpr int kStages = B::kStages, kOwnSteps = B::kK / kStepK;

 public:
  union Shared {
    struct {
      typename A::Stage a;
      typename B::Stage b;
    } stages[kStages];
    Result result;
  };

  static __device__ __forceinline__ void run(const PkGemm& gemm, Shared& shared) {
    moe::fill_uncovered(gemm.epilogue, fill_uncovered_rows<kProduct>(gemm, threadIdx.x, kThreads));
    PairedTile found{TileScheduler<kProduct, kRows, kRowMultiple, kColumns>(gemm).find(blockIdx.x),
                     kHalfColumns};
    if (found.rows == 0) return;
    if (is_gated(gemm)) found.column /= 2, found.column_stride = gemm.epilogue.width;
    const ParkedTile tile(found);
    A a = a_operand<B::kK, kProduct>(gemm, found);
    B b(gemm, found);
    multiply_narrowest<kRows>(gemm, shared, tile, uniform(found.rows), uniform(found.k), a, b);
    if (writes_partials(gemm)) return;
    __syncthreads();
    shared.result.template finish<kProduct, !kIsPlainFp8 && !kIsWeightGradient<kProduct>>(gemm, tile.get());
  }

 private:
  static __device__ bool writes_partials(const PkGemm& gemm) {
    return (kIsPlainFp8 || kIsWeightGradient<kProduct>) && gemm.partials;
  }

  // Runs the mainloop that was compiled for the smallest kWidth that holds `rows`. It then scales the
  // accumulators, and rounds them into shared memory or stores them as FP32 partials.
  template <int kWidth>
  static __device__ __forceinline__ void multiply_narrowest(const PkGemm& gemm, Shared& shared,
                                                            ParkedTile parked, int rows, int k, A& a, B& b) {
    if constexpr (kWidth > kRowMultiple) {
      if (rows <= kWidth - kRowMultiple)
        return multiply_narrowest<kWidth - kRowMultiple>(gemm, shared, parked, rows, k, a, b);
    }
    float acc[kWidth / 16][kPieces][4] = {};
    accumulate(acc, shared, k, a, b);
    wait_for_copies();
    __syncthreads();
    const PairedTile tile = parked.get();
    if (writes_partials(gemm)) {
      return for_each_pair<Scaling>(gemm, tile, acc, [&](int row, int column, float2 values) {
        if (row < tile.rows && tile.column + column < gemm.columns)
          *reinterpret_cast<float2*>(partials_row(gemm, tile, row) + tile.column + column) = values;
      });
    }
    for_each_pair<Scaling>(gemm, tile, acc, [&](int row, int column, float2 values) {
      shared.result.write(row, column, values);
    });
  }

  // The mainloop, over kUnits runs of 16 rows. The fragments for each K step are read while the step before
  // is multiplied, so a stage's last step already reads from the next stage.
  template <int kUnits>
  static __device__ __forceinline__ void accumulate(float (&acc)[kUnits][kPieces][4], Shared& shared, int k,
                                                    A& a, B& b) {
    const auto load = [&](int slot) {
      a.template load<16 * kUnits>(shared.stages[slot].a);
      b.load(shared.stages[slot].b);
      commit_copies();
    };
    const auto wait_for_stage = [] {
      wait_for_copies_but<kStages - 2>();
      __syncthreads();
    };
#pragma unroll 1
    for (int slot = 0; slot < kStages - 1; ++slot) load(slot);
    wait_for_stage();
    BoxFragment rows[kUnits];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) A::template read<true>(rows[i], shared.stages[0].a, 16 * i, 0);
    ColumnFragments next = b.fragments(shared.stages[0].b, 0, 0), columns;
    int slot = 0, spent = kStages - 1;
#pragma unroll 1
    for (int done = 0; done < k; done += B::kK) {
      load(spent);
#pragma unroll
      for (int step = 0; step < kOwnSteps; ++step) {
        const int next_step = (step + 1) % kOwnSteps;
        if (next_step == 0) {
          wait_for_stage();
          spent = slot, slot = slot + 1 == kStages ? 0 : slot + 1;
        }
        if (step % 2 == 0) {
          columns = next;
        } else {
          next = b.fragments(shared.stages[slot].b, next_step / 2, done + (step + 1) * kStepK);
        }
#pragma unroll
        for (int i = 0; i < kUnits; ++i) {
#pragma unroll
          for (int j = 0; j < kPieces; ++j)
            multiply_step(acc[i][j], rows[i].pairs, columns.pairs[j] + step % 2 * 2);
          A::template read<true>(rows[i], shared.stages[slot].a, 16 * i, next_step);
        }
      }
    }
  }
};

template <PkProduct kProduct, class B>
__global__ __launch_bounds__(kThreads) void grouped_gemm(const __grid_constant__ PkGemm gemm) {
  extern __shared__ __align__(128) uint4 shared[];
  using GemmKernel = Kernel<kProduct, B>;
  GemmKernel::run(gemm, *reinterpret_cast<typename GemmKernel::Shared*>(shared));
}

template <PkProduct kProduct, class B>
cudaError_t launch_gemm(const PkGemm& gemm, int grid, void* stream) {
  constexpr int kSharedBytes = sizeof(typename Kernel<kProduct, B>::Shared);
  // Two thread blocks must fit the 100 KiB of an SM on sm_86, sm_89 and sm_120 (not run on the chip). The
  // driver keeps 1 KiB for each thread block.
  static_assert(kSharedBytes <= 49 * 1024);
  return launch<grouped_gemm<kProduct, B>, kSharedBytes>({grid, kThreads}, stream, gemm);
}

template <class Codec, PkProduct kProduct = PK_FORWARD>
cudaError_t launch_packed(const PkGemm& gemm, int grid, void* stream) {
  return launch_gemm<kProduct, PackedB<kProduct, Codec>>(gemm, grid, stream);
}

}  // namespace
}  // namespace prime_kernels::gemm::sm80

int pk_gemm_sm80(const PkGemm* gemm, int32_t grid, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::gemm;
  using namespace prime_kernels::gemm::sm80;
  if (gemm->format == PK_BF16) {
    return dispatch<PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT>(
        gemm->product,
        [&]<PkProduct kProduct>() { return launch_gemm<kProduct, Bf16B<kProduct>>(*gemm, grid, stream); });
  }
  if (gemm->format == PK_NVFP4) return launch_packed<Nvfp4Scales>(*gemm, grid, stream);
  if (gemm->format == PK_ROUNDED_NVFP4) return launch_packed<RoundedNvfp4Scales>(*gemm, grid, stream);
  if (gemm->format == PK_MXFP4) return launch_packed<Mxfp4Scales>(*gemm, grid, stream);
  if (gemm->format == PK_MXFP8 && gemm->product == PK_TRANSPOSED_WEIGHT_GRADIENT)
    return launch_packed<mxfp8::Codec, PK_TRANSPOSED_WEIGHT_GRADIENT>(*gemm, grid, stream);
  return with_byte_codec(gemm->format,
                         [&]<class Codec>() { return launch_packed<Codec>(*gemm, grid, stream); });
}
