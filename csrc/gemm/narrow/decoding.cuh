// The Formats for the BF16 tensor cores. A is BF16, and the weights are decoded in registers.
//
// A batch is two K steps. A Decoder's `Scales::load` reads the scales of two batches, from a stage that has
// `k` values of K left. Its `decode` gives the fragments of one batch. The Gpu's `Cores::multiply` issues a
// batch, perhaps asynchronously, and `Cores::wait<n>` waits until at most n batches are pending.
#pragma once

#include "common/byte_codecs.cuh"
#include "gemm/narrow/stage.cuh"
#include "gemm/scaling.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kBatchSteps = 2, kBatchK = kBatchSteps * kStepK;
using Batch = Fragment[kBatchSteps];

struct NoScales {
  template <class Stage>
  __device__ void load(const Stage&, Piece<Stage>, int, int) {}

  __device__ uint32_t of(int, int) const { return fp8::Codec<PK_E4M3>::kUnscaled; }
};

struct Bf16Decoder {
  static constexpr int kWeightBits = 16, kBlock = 0;
  using Scaling = Unscaled;
  using Scales = NoScales;

  template <class Stage>
  static __device__ __forceinline__ void decode(Batch& fragments, const Stage& stage, Piece<Stage> piece,
                                                int batch, Scales) {
#pragma unroll
    for (int step = 0; step < kBatchSteps; ++step)
      piece.load(fragments[step], stage, kBatchSteps * batch + step);
  }
};

// A quad of lanes needs four scales: those of two columns in two batches. Each lane decodes one, and shuffles
// share them.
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

struct Nvfp4Decoder {
  static constexpr int kWeightBits = 4, kBlock = nvfp4::kBlock;
  using Scaling = Nvfp4DecodedScales;
  using Scales = QuadScales<nvfp4::Codec>;

  // Decodes the four codes in the low bytes of `codes` to two BF16 pairs. Each is what e2m1::decode gives,
  // plus a bias of 48 times 2^kDecodeExponent. The bias gives all values the same exponent, so they differ in
  // one byte, which a table holds. The multiply-add by the scale removes the bias exactly.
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
    // Each entry is 64 plus four times the code's value.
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

// For formats with one code in a byte.
template <class Codec>
struct ByteDecoder {
  static constexpr int kWeightBits = 8, kBlock = Codec::kBlock;
  using Scaling = ByteScaling<Codec>;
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
  if (format == PK_BF16) return body.template operator()<Bf16Decoder>();
  if (format == PK_NVFP4) return body.template operator()<Nvfp4Decoder>();
  return with_byte_codec(format,
                         [&]<class Codec>() { return body.template operator()<ByteDecoder<Codec>>(); });
}

template <class Decoder, class GpuType>
struct Decoding : Decoder {
  using Gpu = GpuType;
  static constexpr int kABits = 16;
  static constexpr bool kHasAScales = false;

  // One batch is decoded while the tensor cores read the other.
  template <int kPieces, int kAccs, class Stage>
  static __device__ __forceinline__ void multiply(float (&acc)[kPieces][kAccs], const Stage& stage,
                                                  const Piece<Stage> (&pieces)[kPieces], int k) {
    using Cores = typename Gpu::Cores;
    // Decoding a scale is a long chain of dependent instructions, so all are started together.
    StageScales<Stage> scales[kPieces];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) load_scales(scales[i], stage, pieces[i], k);
    Batch batches[2];
#pragma unroll
    for (int i = 0; i < kBatches<Stage> * kPieces; ++i) {
      const int batch = i / kPieces, piece = i % kPieces, step = batch * kBatchSteps;
      if (i >= 2) Cores::template wait<1>();
      Decoder::decode(batches[i % 2], stage, pieces[piece], batch, scales[piece][batch / 2]);
      Cores::multiply(acc[piece], batches[i % 2], stage.a[step / kSteps], step % kSteps);
    }
    Cores::template wait<0>();
  }

  // One piece's weights for a whole stage, decoded. The deep tile's teams fill one while another team
  // multiplies.
  template <class Stage>
  class Decoded {
   public:
    __device__ __forceinline__ void decode(const Stage& stage, Piece<Stage> piece, int k) {
      StageScales<Stage> scales;
      load_scales(scales, stage, piece, k);
#pragma unroll
      for (int i = 0; i < kBatches<Stage>; ++i) Decoder::decode(batches_[i], stage, piece, i, scales[i / 2]);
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
