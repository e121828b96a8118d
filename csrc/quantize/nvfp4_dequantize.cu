// NVFP4 to BF16, a warp to a row.
#include "common/groups.cuh"
#include "common/launch.cuh"
#include "common/nvfp4.cuh"

namespace prime_kernels::nvfp4 {
namespace {

constexpr int kThreads = PK_QUANTIZE_THREADS;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kWordValues = 8;
constexpr int kWordsInFlight = 4;

// code * (block scale * global scale), rounded once.
struct Dequantize {
  float global_scale;

  __device__ __forceinline__ uint4 operator()(uint32_t codes, uint32_t scale_byte) const {
    const uint32_t scale =
        bf16x2::multiply(e4m3::decode_pair(scale_byte), bf16x2::power_of_two(-e4m3::kDecodeExponent));
    const float step = __fmul_rn(bf16x2::low(scale), global_scale);
    uint32_t pairs[4];
    e2m1::decode(codes, pairs);
#pragma unroll
    for (uint32_t& pair : pairs) {
      const uint32_t values = bf16x2::multiply(pair, bf16x2::power_of_two(-e2m1::kDecodeExponent));
      pair = bf16x2::pack(__fmul_rn(bf16x2::low(values), step), __fmul_rn(bf16x2::high(values), step));
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
  }
};

template <class Tensor, class Convert>
__device__ __forceinline__ void convert_row(const Tensor& tensor, int row, int scale_row, Convert convert) {
  const int words = tensor.width / kWordValues;
  const uint32_t* source = static_cast<const uint32_t*>(tensor.nvfp4.data) + int64_t(row) * words;
  const uint8_t* scales =
      tensor.nvfp4.block_scales + scale_layout::row_offset(scale_row, tensor.width / kBlock);
  uint4* target = static_cast<uint4*>(tensor.bf16) + int64_t(row) * words;
  for (int first = lane_index(); first < words; first += kWordsInFlight * kWarpSize) {
    uint32_t codes[kWordsInFlight], scale_bytes[kWordsInFlight];
#pragma unroll
    for (int i = 0; i < kWordsInFlight; ++i) {
      const int word = min(first + i * kWarpSize, words - 1);
      codes[i] = __ldg(source + word);
      scale_bytes[i] = __ldg(scales + scale_layout::block_offset(word * kWordValues / kBlock));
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
                  Dequantize{__ldg(tensor.nvfp4.global_scales + row)});
      continue;
    }
    uint4* target = static_cast<uint4*>(tensor.bf16) + int64_t(row) * words;
    for (int word = lane_index(); word < words; word += kWarpSize)
      target[word] = {filler, filler, filler, filler};
  }
}

__global__ __launch_bounds__(kThreads) void decode_activations(const PkActivations tensor) {
  __shared__ GroupTable table;
  table.build(tensor.groups);
  int group = 0;
  for (uint32_t row = first_row(); row < table.live_rows(); row += gridDim.x * kWarps) {
    convert_row(tensor, row, table.scale_row(row, group), [](uint32_t codes, uint32_t scale_byte) {
      return decode_word(codes, bf16x2::broadcast(e4m3::decode_pair(scale_byte), 0));
    });
  }
}

__global__ __launch_bounds__(kThreads) void dequantize_weights(const PkWeights tensor) {
  for (uint32_t row = first_row(); row < tensor.experts * tensor.rows; row += gridDim.x * kWarps) {
    const int expert = row / tensor.rows, expert_row = row % tensor.rows;
    convert_row(tensor, row, expert * scale_layout::padded_rows(tensor.rows) + expert_row,
                Dequantize{weight_global_scale(tensor.nvfp4, expert, expert_row, tensor.rows)});
  }
}

}  // namespace
}  // namespace prime_kernels::nvfp4

int pk_dequantize_nvfp4_activations(const PkActivations* tensor, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return launch<nvfp4::dequantize_activations>({grid, nvfp4::kThreads}, stream, *tensor);
}

int pk_decode_nvfp4_activations(const PkActivations* tensor, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return launch<nvfp4::decode_activations>({grid, nvfp4::kThreads}, stream, *tensor);
}

int pk_dequantize_nvfp4_weights(const PkWeights* tensor, int32_t grid, void* stream) {
  using namespace prime_kernels;
  return launch<nvfp4::dequantize_weights>({grid, nvfp4::kThreads}, stream, *tensor);
}
