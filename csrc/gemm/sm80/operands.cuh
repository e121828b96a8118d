// The portable GEMM's operands. Each operand class has a Stage in shared memory, a `load` that starts the
// copies of the next stage, and a function that reads fragments from a stage. Values past the end of K become
// zero. Rows and columns past the end may hold anything, since their results are never stored.
#pragma once

#include "gemm/box_fragment.cuh"
#include "gemm/nvfp4_decoding.cuh"
#include "gemm/scaling.cuh"
#include "gemm/window.cuh"

namespace prime_kernels::gemm::sm80 {

// A warp takes all of a tile's rows, and 16 columns from each half of the tile's columns.
constexpr int kRows = PK_MMA_TILE_ROWS, kColumns = PK_MMA_TILE_COLUMNS;
constexpr int kHalfColumns = kColumns / 2, kThreads = kHalfColumns / 16 * kWarpSize;

// Converts a column of the tile to a column of the GEMM.
__device__ __forceinline__ int gemm_column(const PairedTile& tile, uint32_t column) {
  return tile.column_of(column / kHalfColumns) + column % kHalfColumns;
}

// In this kernel a piece is 8 columns, and a warp has four. Returns the tile's column at which one starts.
__device__ __forceinline__ int piece_column(int piece) {
  return piece / 2 * kHalfColumns + threadIdx.x / kWarpSize * 16 + piece % 2 * 8;
}

// ColumnFragments holds two K steps of B for each of a warp's pieces.
constexpr int kPieces = 4, kPairK = 2 * kStepK;
struct ColumnFragments {
  uint32_t pairs[kPieces][4];
};

// An operand that is contiguous along K. A stage holds kChunks chunks of 16 bytes from each of kExtent rows.
template <int kExtent, int kChunks>
class RowsAlongK {
 public:
  struct alignas(128) Stage {
    uint4 chunks[kExtent * kChunks];

    // The swizzle spreads the same chunk of eight consecutive rows over all banks, as ldmatrix needs.
    static __device__ int index(uint32_t row, int chunk) {
      return row * kChunks + (chunk ^ row * kChunks / kSmemRowChunks % kChunks);
    }
  };

  // `source_of(row)` returns the row of `data` that a row of the stage comes from. The tile reads `bytes`
  // bytes of each row, from `first_byte` on.
  template <class SourceOf>
  __device__ RowsAlongK(const void* data, int64_t first_byte, int64_t row_bytes, int64_t bytes,
                        SourceOf source_of)
      : source_(static_cast<const char*>(data) + first_byte + chunk() * sizeof(uint4)),
        row_bytes_(row_bytes),
        chunks_((bytes + sizeof(uint4) - 1) / sizeof(uint4) - chunk()) {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) rows_[i] = source_of(i * kPassRows + threadIdx.x / kChunks);
  }

  template <int kUsed = kExtent>
  __device__ __forceinline__ void load(Stage& stage) {
    uint32_t target = shared_address(stage.chunks + Stage::index(threadIdx.x / kChunks, chunk()));
    hide_origin(source_, target);
#pragma unroll
    for (int i = 0; i < ceil_div(kUsed, kPassRows); ++i)
      copy_or_zero(target + i * kThreads * sizeof(uint4), source_ + uint64_t(rows_[i]) * row_bytes_,
                   chunks_ > 0);
    source_ += kChunks * sizeof(uint4), chunks_ -= kChunks;
  }

  // Reads K step `step` of the 16 rows from `first` on. See `lane_matrix` in gemm/mma.cuh for kMNFirst.
  template <bool kMNFirst>
  static __device__ __forceinline__ void read(Fragment& fragment, const Stage& stage, int first, int step) {
    const auto [mn, k, row] = lane_matrix<kMNFirst>();
    load_matrices(fragment.pairs,
                  stage.chunks + first * kChunks + (Stage::index(8 * mn + row, k) ^ 2 * step));
  }

 private:
  static constexpr int kPassRows = kThreads / kChunks, kPasses = kExtent / kPassRows;

  static __device__ int chunk() { return threadIdx.x % kChunks; }

  const char* source_;
  uint32_t row_bytes_;
  int chunks_;
  uint32_t rows_[kPasses];
};

// A BF16 operand that is contiguous along M or N. A stage holds it in boxes of kK rows, one for each index of
// K, by 64 values.
template <int kK, int kExtent>
class RowsAcrossK {
 public:
  struct alignas(128) Stage {
    uint4 boxes[kExtent / kSmemRowValues][kK * kSmemRowChunks];
  };

  __device__ RowsAcrossK(const void* data, const Window& window)
      : source_(static_cast<const uint16_t*>(data) + (window.first_row + smem_row()) * window.row_width +
                window.first_value + chunk() * kChunkValues),
        row_width_(window.row_width),
        mn_(window.mn - chunk() * kChunkValues),
        k_(window.k - smem_row()) {}

  template <int kUsed = kExtent>
  __device__ __forceinline__ void load(Stage& stage) {
#pragma unroll
    for (int k = 0; k < kK; k += kThreads / kSmemRowChunks) {
#pragma unroll
      for (int mn = 0; mn < kUsed; mn += kSmemRowValues) {
        copy_or_zero(stage.boxes[mn / kSmemRowValues] + k * kSmemRowChunks + swizzled(smem_row(), chunk()),
                     source_ + k * row_width_ + mn, mn < mn_ && k < k_);
      }
    }
    source_ += kK * row_width_, k_ -= kK;
  }

  template <bool kMNFirst>
  static __device__ __forceinline__ void read(BoxFragment& fragment, const Stage& stage, uint32_t first,
                                              int step) {
    fragment.load<Major::kMN, kMNFirst>(stage.boxes[first / kSmemRowValues], first % kSmemRowValues / 16,
                                        step);
  }

 private:
  static __device__ int smem_row() { return threadIdx.x / kSmemRowChunks; }
  static __device__ int chunk() { return threadIdx.x % kSmemRowChunks; }

  // This thread's first chunk of the next stage. `mn_` and `k_` are the extents that are left from that
  // chunk.
  const uint16_t* source_;
  int row_width_, mn_, k_;
};

template <int kK, int kExtent, Major kMajor>
using Bf16Rows =
    std::conditional_t<kMajor == Major::kK, RowsAlongK<kExtent, kK / kChunkValues>, RowsAcrossK<kK, kExtent>>;

// Makes the loader for A, which is always BF16. A can be gathered only if it is contiguous along K.
template <int kK, PkProduct kProduct>
__device__ __forceinline__ Bf16Rows<kK, kRows, kAMajor<kProduct>> a_operand(const PkGemm& gemm,
                                                                            const Tile& tile) {
  if constexpr (kAMajor<kProduct> == Major::kK) {
    const auto source_of = [&](int row) {
      return source_row(gemm.gather, tile.row + min(row, tile.rows - 1));
    };
    return {gemm.a.data, 2ll * tile.k_begin, 2ll * gemm.k, 2ll * tile.k, source_of};
  } else {
    return {gemm.a.data, a_window<kProduct>(gemm, tile)};
  }
}

// The loader for a B that is contiguous along K, with kBits bits in each value.
template <int kK, PkProduct kProduct, int kBits>
struct Columns : RowsAlongK<kColumns, kK * kBits / 8 / sizeof(uint4)> {
  static __device__ int readable(const PkGemm& gemm, const PairedTile& tile, int column) {
    return min(gemm_column(tile, column), gemm.columns - 1);
  }

  static __device__ int64_t bytes(int64_t values) { return values * kBits / 8; }

  __device__ Columns(const PkGemm& gemm, const PairedTile& tile)
      : Columns::RowsAlongK(
            gemm.b.data, bytes(int64_t(tile.b_matrix<kProduct>()) * gemm.columns * gemm.k + tile.k_begin),
            bytes(gemm.k), bytes(tile.k), [&](int column) { return readable(gemm, tile, column); }) {}
};

template <int kK, PkProduct kProduct>
struct ColumnsAcrossK : RowsAcrossK<kK, kColumns> {
  __device__ ColumnsAcrossK(const PkGemm& gemm, const Tile& tile)
      : ColumnsAcrossK::RowsAcrossK(gemm.b.data, b_window<kProduct>(gemm, tile)) {}
};

template <PkProduct kProduct>
using Bf16Columns = std::conditional_t<kBMajor<kProduct> == Major::kK, Columns<kPairK, kProduct, 16>,
                                       ColumnsAcrossK<kPairK, kProduct>>;

// Bf16B and PackedB are the two choices for the kernel's B. Each sets the ring's kK and kStages, and has a
// Scaling. Its `fragments(stage, pair, done)` reads the stage's `pair`th pair of K steps, where `done` is the
// K that comes before that pair.
template <PkProduct kProduct>
struct Bf16B : Bf16Columns<kProduct> {
  using Base = Bf16Columns<kProduct>;
  using Base::Base;
  using Scaling = Unscaled;
  // A stage is only two K steps. Even two stages of four steps would leave no room for a second thread block.
  static constexpr int kK = kPairK, kStages = 3;

  __device__ __forceinline__ ColumnFragments fragments(const typename Base::Stage& stage, int pair,
                                                       int) const {
    ColumnFragments b;
#pragma unroll
    for (int step = 0; step < 2; ++step) {
#pragma unroll
      for (int piece = 0; piece < kPieces; piece += 2) {
        BoxFragment both;
        Base::template read<false>(both, stage, piece_column(piece), 2 * pair + step);
#pragma unroll
        for (int i = 0; i < 4; ++i) b.pairs[piece + i / 2][2 * step + i % 2] = both.pairs[i];
      }
    }
    return b;
  }
};

template <class Codec>
struct ScalingOf {
  using Type = ByteScaling<Codec>;
};
template <class Codec>
  requires requires { typename Codec::Scaling; }
struct ScalingOf<Codec> {
  using Type = typename Codec::Scaling;
};

// A quantized B. Only one warp multiplies each column, and that warp decodes it in registers.
template <PkProduct kProduct, class Codec>
class PackedB {
  static constexpr int kBits = sizeof(typename Codec::Word), kBlock = Codec::kBlock;
  using Codes = Columns<kStageK, kProduct, kBits>;

 public:
  using Scaling = typename ScalingOf<Codec>::Type;
  static constexpr int kK = kStageK, kStages = 2;

  struct Stage {
    typename Codes::Stage codes;
    // For each column, the four scale bytes that it has in the tile of scales that covers this stage.
    uint32_t scales[kBlock > 0 ? kColumns : 1];
  };

  __device__ PackedB(const PkGemm& gemm, const PairedTile& tile) : codes_(gemm, tile), k_(tile.k) {
    if constexpr (kBlock > 0) {
      const int row = tile.b_matrix<kProduct>() * scale_layout::padded_rows(gemm.columns) +
                      Codes::readable(gemm, tile, threadIdx.x);
      scales_ = gemm.b.block_scales + scale_layout::row_offset(row, gemm.k / kBlock) +
                scale_layout::block_offset(tile.k_begin / kBlock);
    }
  }

  __device__ __forceinline__ void load(Stage& stage) {
    codes_.load(stage.codes);
    if constexpr (kBlock > 0) {
      const int64_t tile = loaded_ / (kBlock * scale_layout::kTileBlocks);
      if (loaded_ < k_) copy_word(stage.scales + threadIdx.x, scales_ + tile * scale_layout::kTileBytes);
      loaded_ += kK;
    }
  }

  __device__ __forceinline__ ColumnFragments fragments(const Stage& stage, int pair, uint32_t done) const {
    const int quad = lane_index() / 4, lane = lane_index() % 4;
    // Four neighbouring lanes (a quad) share a column in each piece. Each lane decodes the scales of one
    // piece, and shuffles share them.
    uint32_t lane_scales = Codec::decode_scales(0);
    if constexpr (kBlock > 0) {
      const uint32_t word = stage.scales[piece_column(lane) + quad];
      // Scales past the end of K are padding, which may hold anything, so they are masked to zero.
      lane_scales =
          Codec::decode_scales(word >> done / kBlock % scale_layout::kTileBlocks * 8 & -uint32_t(done < k_));
    }
    ColumnFragments b;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const uint32_t scales = kBlock > 0 ? __shfl_sync(kWholeWarp, lane_scales, piece, 4) : lane_scales;
      const auto chunk = [&](int i) {
        return stage.codes.chunks[piece_column(piece) * kChunks + Codes::Stage::index(quad, i)];
      };
      if constexpr (kBits == 4) {
        PermutingDecoder::decode(b.pairs[piece], chunk(pair), scales);
#pragma unroll
        for (uint32_t& decoded : b.pairs[piece]) decoded = Codec::finish(decoded);
      } else {
#pragma unroll
        for (int step = 0; step < 2; ++step) {
          const uint4 words = chunk(2 * pair + step);
          b.pairs[piece][2 * step] =
              Codec::decode_pair(__byte_perm(words.x, words.y, 0x10 + 0x22 * lane), scales);
          b.pairs[piece][2 * step + 1] =
              Codec::decode_pair(__byte_perm(words.z, words.w, 0x10 + 0x22 * lane), scales);
        }
      }
    }
    return b;
  }

 private:
  static constexpr int kChunks = kK * kBits / 8 / sizeof(uint4);

  Codes codes_;
  const uint8_t* scales_;
  uint32_t k_, loaded_ = 0;
};

}  // namespace prime_kernels::gemm::sm80
