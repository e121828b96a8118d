// Dequantizes or decodes GEMM operands to BF16. Each warp converts one row at a time.
#include "abi/quantize.h"
#include "common/fp8_block.cuh"
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "common/mxfp4.cuh"
#include "common/nvfp4.cuh"

namespace prime_kernels {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWordValues = 8;
constexpr int kWordsInFlight = 4;

// This struct and the next two are the conversions that `convert_row` can apply to a word of eight codes.
struct Nvfp4Values {
  using Codec = nvfp4::Codec;
  using Scale = uint8_t;

  float global_scale;

  __device__ __forceinline__ uint4 operator()(uint32_t codes, uint32_t scale_byte) const {
    return nvfp4::dequantize_word(codes, scale_byte, global_scale);
  }
};

// Returns code * block scale, and leaves out any global scale. For NVFP4, the result is too small by the
// factor nvfp4::kDecodeShortfall.
template <class CodecType>
struct Decoded {
  using Codec = CodecType;
  using Scale = uint8_t;

  __device__ __forceinline__ uint4 operator()(typename Codec::Word codes, uint32_t scale_byte) const {
    return Codec::decode_word(codes, bf16x2::broadcast(Codec::decode_scales(scale_byte), 0));
  }
};

struct Fp8BlockValues {
  using Codec = mxfp8::Codec;
  using Scale = uint32_t;

  __device__ __forceinline__ uint4 operator()(uint2 codes, uint32_t scale) const {
    return fp8_block::dequantize_word(codes, __uint_as_float(scale));
  }
};

template <class Tensor, class Convert>
__device__ __forceinline__ void convert_row(const Tensor& tensor, int row, int scale_row, Convert convert) {
  using Word = typename Convert::Codec::Word;
  using Scale = typename Convert::Scale;
  constexpr int kBlock = Convert::Codec::kBlock;
  const int words = tensor.width / kWordValues;
  const Word* source = static_cast<const Word*>(tensor.packed.data) + int64_t(row) * words;
  const uint8_t* scales =
      tensor.packed.block_scales + scale_layout::row_offset(scale_row, tensor.width / kBlock);
  uint4* target = static_cast<uint4*>(tensor.bf16) + int64_t(row) * words;
  for (int first = lane_index(); first < words; first += kWordsInFlight * kWarpSize) {
    Word codes[kWordsInFlight];
    uint32_t scale_bytes[kWordsInFlight];
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const int word = min(first + i * kWarpSize, words - 1);
      codes[i] = __ldg(source + word);
      scale_bytes[i] = __ldg(reinterpret_cast<const Scale*>(
          scales + scale_layout::block_offset(word * kWordValues / kBlock & -sizeof(Scale))));
    }
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const int word = first + i * kWarpSize;
      if (word < words) target[word] = convert(codes[i], scale_bytes[i]);
    }
  }
}

__device__ __forceinline__ uint32_t first_row() { return blockIdx.x * kWarps + threadIdx.x / kWarpSize; }

__global__ __launch_bounds__(kThreads) void dequantize_activations(const PkActivations tensor) {
  __shared__ GroupTable table;
  table.build(tensor.groups);
  const int words = tensor.width / kWordValues;
  const uint32_t filler = table.valid() ? 0 : bf16x2::kNan;
  int group = 0;
  for (uint32_t row = first_row(); row < tensor.groups.rows; row += gridDim.x * kWarps) {
    if (row < table.live_rows()) {
      convert_row(tensor, row, table.scale_row(row, group),
                  Nvfp4Values{__ldg(tensor.packed.global_scales + row)});
      continue;
    }
    uint4* target = static_cast<uint4*>(tensor.bf16) + int64_t(row) * words;
    for (int word = lane_index(); word < words; word += kWarpSize)
      target[word] = {filler, filler, filler, filler};
  }
}

template <class Codec>
__global__ __launch_bounds__(kThreads) void decode_activations(const PkActivations tensor) {
  pdl_wait();
  __shared__ GroupTable table;
  table.build(tensor.groups);
  int group = 0;
  for (uint32_t row = first_row(); row < table.live_rows(); row += gridDim.x * kWarps) {
    convert_row(tensor, row, table.scale_row(row, group), Decoded<Codec>{});
  }
}

template <class Convert>
__global__ __launch_bounds__(kThreads) void dequantize_weights(const PkWeights tensor) {
  if (tensor.only_if && !*tensor.only_if) return;
  for (uint32_t row = first_row(); row < tensor.experts * tensor.rows; row += gridDim.x * kWarps) {
    const int expert = row / tensor.rows, expert_row = row % tensor.rows;
    const int scale_row = expert * scale_layout::padded_rows(tensor.rows) + expert_row;
    if constexpr (!std::is_same_v<Convert, Nvfp4Values>) {
      convert_row(tensor, row, scale_row, Convert{});
    } else {
      convert_row(tensor, row, scale_row,
                  Nvfp4Values{nvfp4::weight_global_scale(tensor.packed, expert, expert_row, tensor.rows)});
    }
  }
}

}  // namespace
}  // namespace prime_kernels

using namespace prime_kernels;

int pk_dequantize_nvfp4_activations(const PkActivations* tensor, int32_t grid, void* stream) {
  return launch<dequantize_activations>({grid, kThreads}, stream, *tensor);
}

int pk_decode_activations(const PkActivations* tensor, PkFormat format, int32_t grid, void* stream) {
  const LaunchShape shape{.grid = grid, .threads = kThreads, .pdl = true};
  if (format == PK_MXFP8) return launch<decode_activations<mxfp8::Codec>>(shape, stream, *tensor);
  return launch<decode_activations<nvfp4::Codec>>(shape, stream, *tensor);
}

int pk_dequantize_weights(const PkWeights* tensor, PkFormat format, int32_t grid, void* stream) {
  const LaunchShape shape{grid, kThreads};
  if (format == PK_NVFP4) return launch<dequantize_weights<Nvfp4Values>>(shape, stream, *tensor);
  if (format == PK_MXFP8) return launch<dequantize_weights<Decoded<mxfp8::Codec>>>(shape, stream, *tensor);
  if (format == PK_MXFP4) return launch<dequantize_weights<Decoded<mxfp4::Codec>>>(shape, stream, *tensor);
  if (format == PK_FP8_BLOCK) return launch<dequantize_weights<Fp8BlockValues>>(shape, stream, *tensor);
  return cudaErrorInvalidValue;
}
