// The narrow GEMM for any GPU. It loads the weights by cp.async, and multiplies by mma.sync.
#include "gemm/narrow/kernel.cuh"
#include "gemm/narrow/span.cuh"

namespace prime_kernels::gemm::narrow {
namespace {

struct Portable {
  struct Maps {
    int stages;
  };
  using Cores = WarpCores;
  // Most other chips have less shared memory than Hopper. Fewer thread blocks then fit an SM, so each may
  // take more registers.
  static constexpr int kMostRingKib = 80, kSpareBlocks = 1;
  static constexpr int kOwnArrivals = 0;
  static constexpr bool kHasBoxes = false, kOverlaps = false, kFitsRing = true;

  static __device__ void prefetch(const Maps&, bool) {}
  static __device__ void fence() {}

  template <class Stage>
  class WeightLoader {
   public:
    __device__ WeightLoader(const PkGemm& gemm, const Maps&, const Tile& tile)
        : row_bytes_(Stage::weight_bytes(gemm.k)) {
      const int blocks = Stage::blocks(gemm.k);
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const int first = tile.column_of(half);
        columns_[half] = gemm.columns - first;
        codes_[half] = static_cast<const char*>(gemm.b.data) +
                       (int64_t(tile.group) * gemm.columns + first + column()) * row_bytes_ +
                       chunk() * kChunkBytes;
        const int scale_row =
            tile.group * scale_layout::padded_rows(gemm.columns) + (first & -scale_layout::kTileRows);
        scales_[half] =
            gemm.b.block_scales + scale_layout::row_offset(scale_row, blocks) + lane_index() * kChunkBytes;
        const bool has_scales = first < gemm.columns && !(half > 0 && tile.halves_share_scales());
        scale_tiles_[half] = has_scales ? ceil_div(blocks, scale_layout::kTileBlocks) : 0;
      }
    }

    __device__ __forceinline__ void load(Stage& stage, int index, Barrier&) const {
      const uint32_t byte = index * Stage::kColumnBytes;
      const bool within_k = byte + chunk() * kChunkBytes < row_bytes_;
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        const char* source = codes_[half] + byte;
        uint32_t target =
            shared_address(stage.bytes + Stage::weight_byte(half * Stage::kHalfColumns + column(), chunk()));
        hide_origin(source, target);
        const int columns = within_k ? columns_[half] : 0;
#pragma unroll
        for (int first = 0; first < Stage::kHalfColumns; first += kWarpSize / Stage::kColumnChunks) {
          copy_or_zero((target ^ Stage::weight_byte(first, 0) % kSmemRowBytes) + first * Stage::kColumnBytes,
                       source + uint64_t(row_bytes_) * first, first < columns);
        }
        uint4* scales = reinterpret_cast<uint4*>(stage.bytes + Stage::scale_byte(half)) + lane_index();
#pragma unroll
        for (int i = 0; i < Stage::kScaleTiles; ++i) {
          const int tile = index * Stage::kScaleTiles + i;
          if (tile < scale_tiles_[half])
            copy_or_zero(scales + i * kWarpSize, scales_[half] + tile * scale_layout::kTileBytes, true);
        }
      }
    }

   private:
    static __device__ int chunk() { return lane_index() % Stage::kColumnChunks; }
    static __device__ int column() { return lane_index() / Stage::kColumnChunks; }

    uint32_t row_bytes_;
    const char* codes_[kHalves];
    const uint8_t* scales_[kHalves];
    // For each half, the number of columns from its first to the end of the tensor, and the number of tiles
    // of scales to load along K. The columns come in multiples of 8, so each of the warp's copies lies wholly
    // inside or wholly outside the tensor.
    int columns_[kHalves], scale_tiles_[kHalves];
  };
};

}  // namespace
}  // namespace prime_kernels::gemm::narrow

int pk_narrow_gemm_sm80(const PkGemm* gemm, PkNarrowPlan plan, void* stream) {
  using namespace prime_kernels::gemm;
  using namespace prime_kernels::gemm::narrow;
  if (gemm->format == PK_FP8_BLOCK)
    return launch_gemm<ExactFp8Block<Portable>, Tiny, Medium>(*gemm, {}, plan, stream);
  const auto launch_for = [&]<class Decoder>() {
    return launch_gemm<Decoding<Decoder, Portable>, Tiny, Small, Medium>(*gemm, {}, plan, stream);
  };
  if (gemm->format == PK_MXFP4) return launch_for.operator()<FourBitDecoder<Mxfp4Scales>>();
  if (gemm->format == PK_ROUNDED_NVFP4) return launch_for.operator()<FourBitDecoder<RoundedNvfp4Scales>>();
  return with_decoder(gemm->format, launch_for);
}
