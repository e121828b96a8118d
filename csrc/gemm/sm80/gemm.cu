// The portable GEMM: mma.sync on BF16, a tile to a thread block and 64 x 64 outputs to a warp.
#include "common/launch.cuh"
#include "common/mxfp8.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/sm80/loaders.cuh"

namespace prime_kernels::gemm::sm80 {
namespace {

constexpr int kRows = PK_SM80_TILE_ROWS;
constexpr int kColumns = PK_SM80_TILE_COLUMNS;
constexpr int kWarpSide = kBoxLines;
constexpr int kThreads = (kRows / kWarpSide) * (kColumns / kWarpSide) * kWarpSize;
constexpr int kFragments = kWarpSide / 16;

struct Stage {
  uint4 left[kRows * kLineChunks];
  uint4 right[kColumns * kLineChunks];
};

// One step of 16 rows or columns: four 8 x 8 matrices.
struct Fragment {
  uint32_t m[4];

  // mma.sync wants its left operand's matrices outer axis first, and its right operand's depth first.
  template <Major kMajor, bool kOuterFirst>
  __device__ __forceinline__ void load(const uint4* box, int index, int step) {
    const int matrix = lane_index() / 8, line = lane_index() % 8;
    const int outer = 2 * index + (kOuterFirst ? matrix % 2 : matrix / 2);
    const int depth = 2 * step + (kOuterFirst ? matrix / 2 : matrix % 2);
    if constexpr (kMajor == Major::kDepth) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                   : "r"(shared_address(box + swizzled(8 * outer + line, depth)))
                   : "memory");
    } else {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                   : "r"(shared_address(box + swizzled(8 * depth + line, outer)))
                   : "memory");
    }
  }
};

// sums[i][j] is the 16 x 8 piece at row 16 i and column 8 j.
using Sums = float[kFragments][2 * kFragments][4];

__device__ __forceinline__ void multiply(float (&sums)[2 * kFragments][4], const Fragment& left,
                                         const Fragment (&right)[kFragments]) {
#pragma unroll
  for (int j = 0; j < 2 * kFragments; ++j) {
    const uint32_t* a = left.m;
    const uint32_t* b = right[j / 2].m + j % 2 * 2;
    float* c = sums[j];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
  }
}

// Goes through `box` so that each row leaves in whole 128-byte lines. `row` and `column` are the warp's
// corner.
template <class Epilogue>
__device__ __forceinline__ void store(const PkGemm& gemm, const Tile& tile, int row, int column,
                                      const Sums& sums, uint4* box) {
  const int quad = lane_index() / 4, pair = lane_index() % 4;
  float row_factors[2 * kFragments] = {}, column_factors[2 * kFragments][2] = {};
  if constexpr (Epilogue::kHasFactors) {
#pragma unroll
    for (int i = 0; i < 2 * kFragments; ++i) {
      row_factors[i] = Epilogue::row_factor(gemm, tile, row + 8 * i + quad);
      column_factors[i][0] = Epilogue::column_factor(gemm, tile, column + 8 * i + 2 * pair);
      column_factors[i][1] = Epilogue::column_factor(gemm, tile, column + 8 * i + 2 * pair + 1);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kFragments; ++i) {
#pragma unroll
    for (int j = 0; j < 2 * kFragments; ++j) {
      const float* c = sums[i / 2][j] + i % 2 * 2;
      reinterpret_cast<uint32_t*>(box + swizzled(8 * i + quad, j))[pair] =
          bf16x2::pack(Epilogue::apply(c[0], row_factors[i], column_factors[j][0]),
                       Epilogue::apply(c[1], row_factors[i], column_factors[j][1]));
    }
  }
  __syncwarp();
  const int chunk = lane_index() % kLineChunks;
  const int out_column = tile.column + column + chunk * kChunkValues;
  if (out_column >= gemm.columns) return;
#pragma unroll 4
  for (int line = lane_index() / kLineChunks; line < min(kWarpSide, tile.rows - row);
       line += kWarpSize / kLineChunks) {
    const int64_t offset = int64_t(tile.out_row + row + line) * gemm.columns + out_column;
    static_cast<uint4*>(gemm.out)[offset / kChunkValues] = box[swizzled(line, chunk)];
  }
}

// The left operand is BF16, and `Loader` brings the right one.
template <PkProduct kProduct, template <int, int, Major> class Loader, class Epilogue>
__global__ __launch_bounds__(kThreads) void grouped_gemm(const __grid_constant__ PkGemm gemm) {
  extern __shared__ __align__(128) uint4 shared[];
  Stage* stages = reinterpret_cast<Stage*>(shared);

  fill_uncovered_rows<kProduct>(gemm, threadIdx.x, kThreads);
  const Tile tile = TileScheduler<kProduct, kRows, kRows, kColumns>(gemm).find(blockIdx.x);
  if (tile.rows == 0) return;
  // The mainloop has no registers to spare.
  __shared__ Tile kept_tile;
  if (threadIdx.x == 0) kept_tile = tile;

  Bf16Loader<kRows, kThreads, kLeftMajor<kProduct>> left(gemm.left, left_window<kProduct>(gemm, tile));
  Loader<kColumns, kThreads, kRightMajor<kProduct>> right(gemm.right, right_window<kProduct>(gemm, tile));
  const auto load = [&](int stage, int step) {
    left.load(stages[stage % 2].left, step);
    right.load(stages[stage % 2].right, step);
  };

  const int warp = warp_index();
  const int row_box = warp % (kRows / kWarpSide), column_box = warp / (kRows / kWarpSide);
  Fragment a[kFragments], b[2][kFragments];
  const auto load_fragments = [&](int stage, int step, int i) {
    a[i].load<kLeftMajor<kProduct>, true>(stages[stage % 2].left + row_box * kBoxChunks, i, step);
    b[step % 2][i].load<kRightMajor<kProduct>, false>(stages[stage % 2].right + column_box * kBoxChunks, i,
                                                      step);
  };
  const auto finish_loads = [&] {
    wait_for_copies();
    __syncthreads();
  };

#pragma unroll
  for (int step = 0; step < kSteps; ++step) load(0, step);
  finish_loads();
#pragma unroll
  for (int i = 0; i < kFragments; ++i) load_fragments(0, 0, i);
  Sums sums = {};
#pragma unroll 1
  for (int stage = 0; stage < ceil_div(tile.depth, kStageDepth); ++stage) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const bool last = step + 1 == kSteps;
      last ? finish_loads() : load(stage + 1, step);
#pragma unroll
      for (int i = 0; i < kFragments; ++i) {
        multiply(sums[i], a[i], b[step % 2]);
        load_fragments(stage + last, (step + 1) % kSteps, i);
      }
    }
  }
  __syncthreads();
  store<Epilogue>(gemm, kept_tile, row_box * kWarpSide, column_box * kWarpSide, sums,
                  shared + warp * kBoxChunks);
}

template <template <int, int, Major> class Loader, class Epilogue, PkProduct... kProducts>
cudaError_t launch_product(const PkGemm& gemm, int grid, void* stream) {
  return with_product<kProducts...>(gemm.product, [&]<PkProduct kProduct>() {
    return launch<grouped_gemm<kProduct, Loader, Epilogue>>({grid, kThreads, 2 * sizeof(Stage)}, stream,
                                                            gemm);
  });
}

}  // namespace
}  // namespace prime_kernels::gemm::sm80

int pk_gemm_sm80(const PkGemm* gemm, int32_t grid, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::gemm;
  using namespace prime_kernels::gemm::sm80;
  switch (gemm->format) {
    case PK_BF16:
      return launch_product<Bf16Loader, Unscaled, PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT>(
          *gemm, grid, stream);
    case PK_NVFP4:
      return launch_product<Packed<nvfp4::Codec>::Loader, Nvfp4GlobalScales, PK_FORWARD>(*gemm, grid, stream);
    case PK_MXFP8:
      return launch_product<Packed<mxfp8::Codec>::Loader, Unscaled, PK_FORWARD,
                            PK_TRANSPOSED_WEIGHT_GRADIENT>(*gemm, grid, stream);
  }
  return cudaErrorInvalidValue;
}
