// The narrow GEMM's Formats for the BF16 tensor cores. A is BF16, and the weights are decoded in registers.
//
// The mainloop works in batches of two K steps. A Decoder supplies:
//   Scales::load   reads the scales of two batches. `k` is the K that is left from the start of the stage
//   fetch          starts one batch's reads of shared memory, up to kAhead batches before they are needed
//   decode         turns what `fetch` read into fragments
//
// A Cores class wraps the tensor-core instruction, and supplies:
//   multiply       issues one batch, perhaps asynchronously
//   wait<n>        waits until at most n batches are pending
#pragma once

#include "common/byte_codecs.cuh"
#include "common/shuffled.cuh"
#include "gemm/narrow/stage.cuh"
#include "gemm/nvfp4_decoding.cuh"
#include "gemm/scaling.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kBatchSteps = 2, kBatchK = kBatchSteps * kStepK;
using Batch = Fragment[kBatchSteps];

struct NoScales {
  template <class Stage>
  __device__ void load(const Stage&, Piece<Stage>, int, int) {}

  __device__ uint32_t of(int, int) const { return fp8::Codec<PK_E4M3>::kUnscaled; }
};

// The Cores for mma.sync, with which each warp loads A from shared memory into its own registers.
struct WarpCores {
  // One batch of A, as fragments.
  template <int kAccs>
  using Rows = uint32_t[kAccs / 4][4];

  template <int kPending>
  static __device__ void wait() {}

  // If `reads_rows` is false, `rows` already holds this batch of A, from the call for the warp's previous
  // piece.
  template <int kAccs>
  static __device__ __forceinline__ void multiply(float (&acc)[kAccs], const Batch& batch,
                                                  const uint4* smem_rows, int first_step, Rows<kAccs>& rows,
                                                  bool reads_rows) {
#pragma unroll
    for (int i = 0; i < kAccs / 4; ++i) {
      if (reads_rows)
        load_matrices(rows[i], smem_rows + i * kRowMultiple * kSmemRowChunks +
                                   swizzled(lane_index() % 8, 2 * first_step + lane_index() / 8));
      multiply_step(acc + 4 * i, batch[0].pairs, rows[i]);
      multiply_step(acc + 4 * i, batch[1].pairs, rows[i] + 2);
    }
  }
};

// The base of the Decoders whose `fetch` already produces the fragments, so that `decode` only copies them.
struct DirectDecoder {
  static constexpr int kAhead = 0;

  struct Fetched {
    Batch fragments;
  };

  static __device__ __forceinline__ void decode(Batch& fragments, const Fetched& fetched) {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step) fragments[step] = fetched.fragments[step];
  }
};

struct Bf16Decoder : DirectDecoder {
  static constexpr int kWeightBits = 16, kBlock = 0;
  using Lookup = NoLookup;
  using Scaling = Unscaled;
  using Scales = NoScales;

  template <class Stage>
  static __device__ __forceinline__ void fetch(Fetched& fetched, const Stage& stage, Piece<Stage> piece,
                                               int batch, Scales) {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step)
      piece.load(fetched.fragments[step], stage, kBatchSteps * batch + step);
  }
};

// Four neighbouring lanes (a quad) share two columns, and need the scales of both columns in two batches.
// Each lane decodes one of those four combinations, and `of` shares them by shuffles.
template <class Codec>
class QuadScales {
 public:
  template <class Stage>
  __device__ __forceinline__ void load(const Stage& stage, Piece<Stage> piece, int first_batch, int k) {
    constexpr int kBlocks = kBatchK / Codec::kBlock;
    const int later = lane_index() / 2 % 2;
    const uint8_t* bytes = piece.scales(stage, lane_index() % 2) +
                           int(scale_layout::block_offset(first_batch * kBlocks)) + later * kBlocks;
    own_ = Codec::decode_scales(kBlocks == 1 ? *bytes : *reinterpret_cast<const uint16_t*>(bytes));
    // Scales past the end of K are padding, which may hold anything.
    if (later * kBatchK >= k - first_batch * kBatchK) own_ = 0;
  }

  __device__ __forceinline__ uint32_t of(int batch, int lower) const {
    return __shfl_sync(kWholeWarp, own_, batch % 2 * 2 + lower, 4);
  }

 private:
  uint32_t own_;
};

// The Decoder for four-bit codes in the standard layout. PermutingDecoder alone is bound by the integer pipe,
// and TableDecoder alone by shared memory. So with kHasTable, each of the two decodes one of a lane's two
// columns.
template <class Codec, bool kHasTable = false>
struct FourBitDecoder {
  static constexpr int kWeightBits = 4, kBlock = Codec::kBlock;
  using Lookup = std::conditional_t<kHasTable, TableDecoder, NoLookup>;
  // Only the Shapes that are used with kHasTable have enough spare registers to read ahead.
  static constexpr int kAhead = kHasTable;
  using Scaling = typename Codec::Scaling;
  using Scales = QuadScales<Codec>;

  struct Fetched {
    uint4 words[2];
    uint32_t scales[2];
  };

  template <class Stage>
  static __device__ __forceinline__ void fetch(Fetched& fetched, const Stage& stage, Piece<Stage> piece,
                                               int batch, Scales quad) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      fetched.words[lower] = *reinterpret_cast<const uint4*>(piece.codes(stage, lower, batch));
      fetched.scales[lower] = quad.of(batch, lower);
    }
  }

  static __device__ __forceinline__ void decode(Batch& fragments, const Fetched& fetched) {
    uint32_t pairs[2][4];
    std::conditional_t<kHasTable, TableDecoder, PermutingDecoder>::decode(pairs[0], fetched.words[0],
                                                                          fetched.scales[0]);
    PermutingDecoder::decode(pairs[1], fetched.words[1], fetched.scales[1]);
#pragma unroll
    for (int i = 0; i < 8; ++i) fragments[i / 4].pairs[i % 4] = Codec::finish(pairs[i % 2][i / 2]);
  }
};

// The Decoder for NVFP4 in the shuffled layout, where one word holds all the codes that a lane needs of one
// column in one batch.
struct ShuffledDecoder {
  static constexpr int kWeightBits = 4, kBlock = nvfp4::kBlock, kAhead = 0;
  using Lookup = NoLookup;
  using Scaling = Nvfp4DecodedScales;

  // One ldmatrix reads the codes of two batches. `Scales::load` also covers two batches, so it reads the
  // codes too.
  struct Scales {
    QuadScales<nvfp4::Codec> quad;
    Fragment words;

    template <class Stage>
    __device__ __forceinline__ void load(const Stage& stage, Piece<Stage> piece, int first_batch, int k) {
      quad.load(stage, piece, first_batch, k);
      piece.load(words, stage, first_batch / 2);
    }
  };

  struct Fetched {
    uint32_t words[2], scales[2];
  };

  template <class Stage>
  static __device__ __forceinline__ void fetch(Fetched& fetched, const Stage&, Piece<Stage>, int batch,
                                               const Scales& loaded) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      fetched.words[lower] = loaded.words.pairs[batch % 2 * 2 + lower];
      fetched.scales[lower] = loaded.quad.of(batch, lower);
    }
  }

  static __device__ __forceinline__ void decode(Batch& fragments, const Fetched& fetched) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      uint32_t pairs[4];
      shuffled::decode_scaled(fetched.words[lower], fetched.scales[lower], pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) fragments[i / 2].pairs[i % 2 * 2 + lower] = pairs[i];
    }
  }
};

// The Decoder for formats with one code in a byte.
template <class Codec>
struct ByteDecoder : DirectDecoder {
  static constexpr int kWeightBits = 8, kBlock = Codec::kBlock;
  using Lookup = NoLookup;
  using Scaling = ByteScaling<Codec>;
  using Scales = std::conditional_t<(kBlock > 0), QuadScales<Codec>, NoScales>;

  template <class Stage>
  static __device__ __forceinline__ void fetch(Fetched& fetched, const Stage& stage, Piece<Stage> piece,
                                               int batch, Scales quad) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint32_t scale = quad.of(batch, lower);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* codes =
            reinterpret_cast<const uint16_t*>(piece.codes(stage, lower, kBatchSteps * batch + i / 2));
        fetched.fragments[i / 2].pairs[i % 2 * 2 + lower] =
            Codec::decode_pair(codes[i % 2 * 4 + lane_index() % 4], scale);
      }
    }
  }
};

// Calls `body` with the format's Decoder as its template argument.
template <class Body>
cudaError_t with_decoder(PkFormat format, Body body) {
  if (format == PK_BF16) return body.template operator()<Bf16Decoder>();
  if (format == PK_NVFP4) return body.template operator()<FourBitDecoder<Nvfp4Scales>>();
  return with_byte_codec(format,
                         [&]<class Codec>() { return body.template operator()<ByteDecoder<Codec>>(); });
}

// The Format (see kernel.cuh) for a Decoder on a Gpu.
template <class Decoder, class GpuType>
struct Decoding : Decoder {
  using Gpu = GpuType;
  static constexpr int kABits = 16;
  static constexpr bool kHasAScales = false, kPrepares = false;

  // Adds one stage to the accumulators. Each batch is decoded while the tensor cores multiply the one before.
  template <int kPieces, int kAccs, class Stage>
  static __device__ __forceinline__ void multiply(float (&acc)[kPieces][kAccs], const Stage& stage,
                                                  const Piece<Stage> (&pieces)[kPieces], int k) {
    // wgmma lets four warps share one read of A. With at most 16 rows and a fast Decoder, its fences cost
    // more than that saves, so mma.sync multiplies instead.
    constexpr bool kDecodesFast = kHasTable<Decoder> || std::is_same_v<Decoder, ShuffledDecoder>;
    using Cores =
        std::conditional_t<kDecodesFast && 2 * kAccs <= Tiny::kRows, WarpCores, typename Gpu::Cores>;
    constexpr int kCount = kBatches<Stage> * kPieces;
    // Decoding a scale is a long chain of dependent instructions, so all of the stage's scales start
    // together.
    StageScales<Stage> scales[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) load_scales(scales[i], stage, pieces[i], k);
    typename Decoder::Fetched fetched[kCount];
    const auto fetch = [&](int i) {
      const int batch = i / kPieces, piece = i % kPieces;
      if (i < kCount) Decoder::fetch(fetched[i], stage, pieces[piece], batch, scales[piece][batch / 2]);
    };
    // A warp with two pieces has no registers left for reading ahead.
    constexpr bool kReadsAhead = Decoder::kAhead && kPieces == 1;
    if (kReadsAhead) fetch(0);
    Batch batches[2];
    typename Cores::template Rows<kAccs> rows;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int step = i / kPieces * kBatchSteps;
      if (kReadsAhead) fetch(i + 1);
      if (i >= 2) Cores::template wait<1>();
      if (!kReadsAhead) fetch(i);
      Decoder::decode(batches[i % 2], fetched[i]);
      Cores::multiply(acc[i % kPieces], batches[i % 2], stage.a[step / kSteps], step % kSteps, rows,
                      i % kPieces == 0);
    }
    Cores::template wait<0>();
  }

  // One piece's decoded weights for a whole stage, in registers. In the deep tile (see tile.cuh), one team of
  // warps fills this while another team multiplies.
  template <class Stage>
  class Decoded {
   public:
    __device__ __forceinline__ void decode(const Stage& stage, Piece<Stage> piece, int k) {
      StageScales<Stage> scales;
      load_scales(scales, stage, piece, k);
#pragma unroll
      for (int i = 0; i < kBatches<Stage>; ++i) {
        typename Decoder::Fetched fetched;
        Decoder::fetch(fetched, stage, piece, i, scales[i / 2]);
        Decoder::decode(batches_[i], fetched);
      }
    }

    template <int kAccs>
    __device__ __forceinline__ void multiply(float (&acc)[kAccs], const Stage& stage) {
      Gpu::Cores::multiply_all(acc, batches_, stage.a);
    }

   private:
    Batch batches_[Stage::kK / kBatchK];
  };

 private:
  template <class Stage>
  static constexpr int kBatches = Stage::kK / kBatchK;
  template <class Stage>
  using StageScales = typename Decoder::Scales[kBatches<Stage> / 2];

  template <class Stage>
  static __device__ __forceinline__ void load_scales(StageScales<Stage>& scales, const Stage& stage,
                                                     Piece<Stage> piece, int k) {
#pragma unroll
    for (int i = 0; i < kBatches<Stage> / 2; ++i) scales[i].load(stage, piece, 2 * i, k);
  }
};

}  // namespace prime_kernels::gemm::narrow
