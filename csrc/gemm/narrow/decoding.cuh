// The Formats for the BF16 tensor cores, whose weights are decoded in registers. The left operand is BF16.
//
// A batch is two steps. A Decoder's Scales `load` those of two batches from a stage that has `depth` values
// left, and `decode` gives the fragments of one. The Gpu's Cores `multiply` a batch, perhaps asynchronously,
// and `wait` until few are pending.
#pragma once

#include "common/fp8.cuh"
#include "common/mxfp8.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/narrow/stage.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kBatchSteps = 2, kBatchDepth = kBatchSteps * kStepDepth;
using Batch = Fragment[kBatchSteps];

struct NoScales {
  template <class Stage>
  __device__ void load(const Stage&, Piece<Stage>, int, int) {}

  __device__ uint32_t of(int, int) const { return fp8::Codec<PK_E4M3>::kUnscaled; }
};

struct Bf16Decoder {
  static constexpr int kWeightBits = 16, kBlock = 0;
  using Epilogue = Unscaled;
  using Scales = NoScales;

  template <class Stage>
  static __device__ __forceinline__ void decode(Batch& fragments, const Stage& stage, Piece<Stage> piece,
                                                int batch, Scales) {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step)
      piece.load(fragments[step], stage, kBatchSteps * batch + step);
  }
};

// A quad needs the scales of two columns in each batch. Each lane decodes one of four.
template <class Codec>
class QuadScales {
 public:
  template <class Stage>
  __device__ __forceinline__ void load(const Stage& stage, Piece<Stage> piece, int first_batch, int depth) {
    constexpr int kBlocks = kBatchDepth / Codec::kBlock;
    const int later = lane_index() / 2 % 2;
    const uint8_t* bytes = piece.scales(stage, lane_index() % 2) +
                           int(scale_layout::block_offset(first_batch * kBlocks)) + later * kBlocks;
    own_ = Codec::decode_scales(kBlocks == 1 ? *bytes : *reinterpret_cast<const uint16_t*>(bytes));
    // Past the depth they are padding, which may hold anything.
    if (later * kBatchDepth >= depth - first_batch * kBatchDepth) own_ = 0;
  }

  __device__ __forceinline__ uint32_t of(int batch, int lower) const {
    return __shfl_sync(kWholeWarp, own_, batch % 2 * 2 + lower, 4);
  }

 private:
  uint32_t own_;
};

struct Nvfp4Decoder {
  static constexpr int kWeightBits = 4, kBlock = nvfp4::kBlock;
  using Epilogue = Nvfp4DecodedScales;
  using Scales = QuadScales<nvfp4::Codec>;

  // The two low bytes of `codes` become two pairs: what e2m1::decode gives, plus a bias of 48 times
  // 2^kDecodeExponent. That puts them all in one binade, so one byte from a table tells them apart. The
  // multiply by the scale takes the bias away again, exactly.
  static constexpr uint32_t kHighByte = 0x03, kMinusBias = 0x83408340u;

  static __device__ __forceinline__ void decode_biased(uint32_t codes, uint32_t* pairs) {
    // The table gives zero for a code whose top bit is set. threadIdx.y is zero, and keeps the table in a
    // register: ptxas would load a constant again for each use.
    const auto look_up = [](uint64_t table, uint32_t codes) {
      uint32_t bytes;
      asm("prmt.b32 %0, %1, %2, %3;"
          : "=r"(bytes)
          : "r"(uint32_t(table) + threadIdx.y), "r"(uint32_t(table >> 32)), "r"(codes));
      return bytes;
    };
    // 64 plus four times each value.
    const uint32_t low_bytes =
        look_up(0x58504C48'46444240, codes) + look_up(0x28303438'3A3C3E40, codes ^ 0x8888);
    pairs[0] = __byte_perm(low_bytes, kHighByte, 0x4140);
    pairs[1] = __byte_perm(low_bytes, kHighByte, 0x4342);
  }

  template <class Stage>
  static __device__ __forceinline__ void decode(Batch& fragments, const Stage& stage, Piece<Stage> piece,
                                                int batch, Scales quad) {
    // A lane needs one byte from each word.
    const uint32_t pick = 0x40 + 0x11 * (lane_index() % 4);
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint4 words = *reinterpret_cast<const uint4*>(piece.codes(stage, lower, batch));
      const uint32_t scales = quad.of(batch, lower), biases = bf16x2::multiply(scales, kMinusBias);
      uint32_t pairs[4];
      decode_biased(__byte_perm(words.x, words.y, pick), pairs);
      decode_biased(__byte_perm(words.z, words.w, pick), pairs + 2);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragments[i / 2].pairs[i % 2 * 2 + lower] = bf16x2::multiply_add(
            pairs[i], bf16x2::broadcast(scales, i / 2), bf16x2::broadcast(biases, i / 2));
      }
    }
  }
};

// For a code to a byte.
template <class Codec, class EpilogueType>
struct ByteDecoder {
  static constexpr int kWeightBits = 8, kBlock = Codec::kBlock;
  using Epilogue = EpilogueType;
  using Scales = std::conditional_t<(kBlock > 0), QuadScales<Codec>, NoScales>;

  template <class Stage>
  static __device__ __forceinline__ void decode(Batch& fragments, const Stage& stage, Piece<Stage> piece,
                                                int batch, Scales quad) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      const uint32_t scale = quad.of(batch, lower);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto* codes =
            reinterpret_cast<const uint16_t*>(piece.codes(stage, lower, kBatchSteps * batch + i / 2));
        fragments[i / 2].pairs[i % 2 * 2 + lower] =
            Codec::decode_pair(codes[i % 2 * 4 + lane_index() % 4], scale);
      }
    }
  }
};

// Calls `body` with the format's Decoder as its template argument.
template <class Body>
cudaError_t with_decoder(PkFormat format, Body body) {
  switch (format) {
    case PK_BF16:
      return body.template operator()<Bf16Decoder>();
    case PK_NVFP4:
      return body.template operator()<Nvfp4Decoder>();
    case PK_MXFP8:
      return body.template operator()<ByteDecoder<mxfp8::Codec, Unscaled>>();
    case PK_E4M3:
      return body.template operator()<ByteDecoder<fp8::Codec<PK_E4M3>, Fp8Scales>>();
    case PK_E5M2:
      return body.template operator()<ByteDecoder<fp8::Codec<PK_E5M2>, Fp8Scales>>();
  }
  return cudaErrorInvalidValue;
}

template <class Decoder, class GpuType>
struct Decoding : Decoder {
  using Gpu = GpuType;
  static constexpr int kLeftBits = 16;
  static constexpr bool kHasLeftScales = false;

  // One batch is decoded while the tensor cores read the other.
  template <int kPieces, int kSums, class Stage>
  static __device__ __forceinline__ void multiply(float (&sums)[kPieces][kSums], const Stage& stage,
                                                  const Piece<Stage> (&pieces)[kPieces], int depth) {
    using Cores = typename Gpu::Cores;
    // Each is a long chain of instructions, so all start at once.
    StageScales<Stage> scales[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) load_scales(scales[i], stage, pieces[i], depth);
    Batch batches[2];
#pragma unroll
    for (int i = 0; i < kBatches<Stage> * kPieces; ++i) {
      const int batch = i / kPieces, piece = i % kPieces, step = batch * kBatchSteps;
      if (i >= 2) Cores::template wait<1>();
      Decoder::decode(batches[i % 2], stage, pieces[piece], batch, scales[piece][batch / 2]);
      Cores::multiply(sums[piece], batches[i % 2], stage.left[step / kSteps], step % kSteps);
    }
    Cores::template wait<0>();
  }

  // A whole stage of one piece.
  template <class Stage>
  class Decoded {
   public:
    __device__ __forceinline__ void decode(const Stage& stage, Piece<Stage> piece, int depth) {
      StageScales<Stage> scales;
      load_scales(scales, stage, piece, depth);
#pragma unroll
      for (int i = 0; i < kBatches<Stage>; ++i) Decoder::decode(batches_[i], stage, piece, i, scales[i / 2]);
    }

    template <int kSums>
    __device__ __forceinline__ void multiply(float (&sums)[kSums], const Stage& stage) {
      Gpu::Cores::multiply_all(sums, batches_, stage.left);
    }

   private:
    Batch batches_[Stage::kDepth / kBatchDepth];
  };

 private:
  template <class Stage>
  static constexpr int kBatches = Stage::kDepth / kBatchDepth;
  template <class Stage>
  using StageScales = typename Decoder::Scales[kBatches<Stage> / 2];

  template <class Stage>
  static __device__ __forceinline__ void load_scales(StageScales<Stage>& scales, const Stage& stage,
                                                     Piece<Stage> piece, int depth) {
#pragma unroll
    for (int i = 0; i < kBatches<Stage> / 2; ++i) scales[i].load(stage, piece, 2 * i, depth);
  }
};

}  // namespace prime_kernels::gemm::narrow
