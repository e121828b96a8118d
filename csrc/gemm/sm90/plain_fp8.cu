// Hopper's wide GEMM for plain FP8, which has no block scales, on the FP8 tensor cores. Those cores
// accumulate with fewer bits than FP32. So, as in mxfp8.cu, they sum only one span (128 values of K) at a
// time, and the consumers add each span's sum to FP32 accumulators.
#include "common/mxfp8.cuh"
#include "gemm/fp8_pairs.cuh"
#include "gemm/sm90/kernel.cuh"

namespace prime_kernels::gemm::sm90 {
namespace {

template <PkFormat kA, PkFormat kB>
struct PlainFp8 : WgmmaTiling {
  static constexpr PkProduct kProduct = PK_FORWARD;
  using Scaling = Fp8Scales;
  static constexpr int kK = mxfp8::kSpan, kABoxRows = kRows / kCluster;
  static constexpr int kStages = 4, kResultBoxes = 1, kRegisters = 224;
  static constexpr bool kPrepares = false, kSwaps = false;

  struct alignas(1024) Stage {
    uint4 a[kRows * kSmemRowChunks];
    uint4 b[kColumns * kSmemRowChunks];
  };
  static constexpr int kLoadedBytes = sizeof(Stage);

  // There is one group, and A is never gathered.
  static __device__ __forceinline__ void load(Stage& stage, const Tile& tile, int index,
                                              const PkGemmMaps& maps, Barrier& full, Gathered) {
    const int k = index * kK, row = cluster_rank() * kABoxRows;
    if (row < tile.rows)
      tma::multicast<kCluster>(stage.a + row * kSmemRowChunks, maps.a.data, tile.a_box(k, row), full);
#pragma unroll
    for (int i = 0; i < kConsumers; ++i)
      tma::load(stage.b + i * kBoxChunks, maps.b.data, {k, tile.column_of(i), 0}, full);
  }

  // A consumer waits for each span's sum before it adds it. Meanwhile the tensor cores work for the other
  // consumer.
  template <int kBoxes, class Accumulators, class Feed>
  static __device__ __forceinline__ void accumulate(Accumulators& acc, Feed feed, const Tile& tile,
                                                    int consumer, int) {
#pragma unroll 1
    for (int k = uniform(tile.k); k > 0; k -= kK) {
      const int slot = feed.take();
      if constexpr (kBoxes == 0) feed.free(slot);
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        const uint4* rows = feed[slot].a + (box * kConsumers + consumer) * kBoxChunks;
        float span[kColumns / 2];
        wgmma::begin_batch();
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          wgmma::issue_fp8<kA, kB>(span, wgmma::Descriptor<Major::kK>(rows, step), {feed[slot].b, step},
                                   step > 0);
        wgmma::commit_batch();
        wgmma::wait<0>();
        if (box == kBoxes - 1) feed.free(slot);
        wgmma::pin(span);
#pragma unroll
        for (int i = 0; i < kColumns / 2; ++i) acc[box][i] = __fadd_rn(acc[box][i], span[i]);
        wgmma::pin(acc[box]);
      }
    }
  }
};

}  // namespace
}  // namespace prime_kernels::gemm::sm90

int pk_gemm_sm90_plain_fp8(const PkGemm* gemm, const PkGemmMaps* maps, int32_t grid, void* stream) {
  using namespace prime_kernels::gemm;
  using namespace prime_kernels::gemm::sm90;
  return with_fp8_pair(*gemm, [&]<PkFormat kA, PkFormat kB>() {
    return launch_gemm<PlainFp8<kA, kB>, Store, StorePartials>(*gemm, *maps, grid, stream);
  });
}
