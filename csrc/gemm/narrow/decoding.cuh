// The Formats for the BF16 tensor cores, whose weights are decoded in registers. The left operand is BF16.
//
// A batch is two steps. A Decoder's Scales `load` those of two batches from a stage that has `depth` values
// left, and `decode` gives the fragments of one. The Gpu can `multiply` a batch, perhaps asynchronously, and
// `wait` until few are pending.
#pragma once

#include "common/mxfp8.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/narrow/stage.cuh"

namespace prime_kernels::gemm::narrow {

constexpr int kBatchSteps = 2, kBatchDepth = kBatchSteps * kStepDepth;
using Batch = Fragment[kBatchSteps];

struct Bf16Decoder {
  static constexpr int kWeightBits = 16, kBlock = 0;
  using Epilogue = Unscaled;

  struct Scales {
    template <class Stage>
    __device__ void load(const Stage&, Piece<Stage>, int, int) {}
  };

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
    const int first = first_batch * kBlocks, later = lane_index() / 2 % 2;
    const uint8_t* bytes = piece.scales(stage, lane_index() % 2, first / scale_layout::kTileBlocks) +
                           first % scale_layout::kTileBlocks + later * kBlocks;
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

struct Mxfp8Decoder {
  static constexpr int kWeightBits = 8, kBlock = mxfp8::kBlock;
  using Epilogue = Unscaled;
  using Scales = QuadScales<mxfp8::Codec>;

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
            mxfp8::Codec::decode_pair(codes[i % 2 * 4 + lane_index() % 4], scale);
      }
    }
  }
};

template <class Decoder, class GpuType>
struct Decoding : Decoder {
  using Gpu = GpuType;
  static constexpr int kLeftBits = 16;
  static constexpr bool kHasLeftScales = false;

  // One batch is decoded while the tensor cores read the other.
  template <int kPieces, int kSums, class Stage>
  static __device__ __forceinline__ void multiply(float (&sums)[kPieces][kSums], const Stage& stage,
                                                  const Piece<Stage> (&pieces)[kPieces], int depth) {
    constexpr int kBatches = Stage::kDepth / kBatchDepth;
    // Each is a long chain of instructions, so all start at once.
    typename Decoder::Scales scales[kPieces][kBatches / 2];
#pragma unroll
    for (int i = 0; i < kBatches / 2 * kPieces; ++i)
      scales[i % kPieces][i / kPieces].load(stage, pieces[i % kPieces], i / kPieces * 2, depth);
    Batch batches[2];
#pragma unroll
    for (int i = 0; i < kBatches * kPieces; ++i) {
      const int batch = i / kPieces, piece = i % kPieces, step = batch * kBatchSteps;
      if (i >= 2) Gpu::template wait<1>();
      Decoder::decode(batches[i % 2], stage, pieces[piece], batch, scales[piece][batch / 2]);
      Gpu::multiply(sums[piece], batches[i % 2], stage.left[step / kSteps], step % kSteps);
    }
    Gpu::template wait<0>();
  }
};

}  // namespace prime_kernels::gemm::narrow
