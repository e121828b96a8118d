// The emulator of native.cu. It is the same kernel with the block-scaled instruction done in software, so
// that the tests can run it on Hopper. The real instruction has run in an interpreter, not on the chip.
#include "gemm/emulation.cuh"
#include "gemm/sm120/block_scaled.cuh"

namespace prime_kernels::gemm::sm120 {
namespace {

using namespace fragments;

// The codes and scales of one row of the instruction's `a`, or of one column of its `b`.
struct Vector {
  uint32_t codes[kStepBytes / 4], scales;
};

// The inverses of the maps in fragments.cuh: which lane, and which of its registers, holds a given byte or a
// given row's scales.
__host__ __device__ constexpr int holder(int mn, int byte) { return mn % 8 * 4 + byte % 16 / 4; }
__host__ __device__ constexpr int a_index(int row, int byte) { return row / 8 + byte / 16 * 2; }
__host__ __device__ constexpr int b_index(int byte) { return byte / 16; }
__host__ __device__ constexpr int scale_holder(int mn) { return mn % 8 * 4 + mn / 8; }

constexpr bool are_inverses(int lane, int index) {
  const int row = a_row(lane, index), a = a_byte(lane, index), b = b_byte(lane, index % 2);
  return holder(row, a) == lane && a_index(row, a) == index && holder(b_column(lane), b) == lane &&
         b_index(b) == index % 2 && gives_a_scales(lane) == (scale_holder(a_scale_row(lane)) == lane) &&
         gives_b_scales(lane) == (scale_holder(b_scale_column(lane)) == lane);
}
static_assert([] {
  for (int i = 0; i < 4 * kWarpSize; ++i) {
    if (!are_inverses(i / 4, i % 4)) return false;
  }
  return true;
}());

// Collects one row or column from the lanes that hold it. It uses shuffles, because an exchange through
// shared memory would make compute-sanitizer's racecheck spend its time here.
template <class WordAt>
__device__ __forceinline__ Vector collect(int mn, uint32_t scales, WordAt word_at) {
  Vector collected;
#pragma unroll
  for (int byte = 0; byte < kStepBytes; byte += 4)
    collected.codes[byte / 4] = __shfl_sync(kWholeWarp, word_at(byte), holder(mn, byte));
  collected.scales = __shfl_sync(kWholeWarp, scales, scale_holder(mn));
  return collected;
}

template <PkFormat kFormat>
__device__ __forceinline__ float dot(const Vector& row, const Vector& column) {
  constexpr int kBlock = kBlockValues<kFormat>;
  constexpr PkFormat kColumnFormat = kFormat == PK_MXFP4 ? PK_MXFP8 : kFormat;
  double sum = 0;
#pragma unroll
  for (int block = 0; block < kStepValues<kFormat> / kBlock; ++block) {
    float codes = 0;
#pragma unroll
    for (int i = block * kBlock; i < (block + 1) * kBlock; ++i)
      codes += emulation::element<kFormat>(row.codes, i) * emulation::element<kColumnFormat>(column.codes, i);
    sum += codes * emulation::scale<kFormat>(row.scales >> 8 * block) *
           emulation::scale<kFormat>(column.scales >> 8 * block);
  }
  return sum;
}

template <PkFormat kFormat>
__device__ __noinline__ float4 emulate(uint4 a, uint2 b, uint32_t a_scales, uint32_t b_scales) {
  const uint32_t a_words[] = {a.x, a.y, a.z, a.w}, b_words[] = {b.x, b.y};
  const auto product = [&](int index) {
    const int row = acc_row(lane_index(), index), column = acc_column(lane_index(), index);
    return dot<kFormat>(
        collect(row, a_scales, [&](int byte) { return a_words[a_index(acc_row(0, index), byte)]; }),
        collect(column, b_scales, [&](int byte) { return b_words[b_index(byte)]; }));
  };
  return {product(0), product(1), product(2), product(3)};
}

struct Emulated {
  template <PkFormat kFormat>
  static __device__ __forceinline__ void multiply(float* acc, const uint32_t* a, const uint32_t* b,
                                                  uint32_t a_scales, uint32_t b_scales) {
    const float4 products = emulate<kFormat>({a[0], a[1], a[2], a[3]}, {b[0], b[1]}, a_scales, b_scales);
    acc[0] += products.x, acc[1] += products.y, acc[2] += products.z, acc[3] += products.w;
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm120

int pk_gemm_sm120_emulated(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm::sm120;
  return launch_block_scaled<Emulated>(*gemm, *maps, grid, stream);
}
