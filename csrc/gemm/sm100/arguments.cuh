// Each group's arguments to CUTLASS, and the kernel that writes them from the offsets. It has run in an
// interpreter, not on the chip.
//
// As on Hopper, the operands are swapped: CUTLASS's A is our B, and its M is our columns. So a group's rows
// lie on N, the side of a tile that can be narrow.
#pragma once

#include <cutlass/numeric_types.h>
#include <cute/layout.hpp>

// The next header needs CuTe and does not include it, so it comes after CuTe.
#include <cutlass/detail/sm100_blockscaled_layout.hpp>

#include "common/launch.cuh"
#include "common/packed.cuh"
#include "gemm/window.cuh"
#include "moe/activation.cuh"
#include "quantize/nvfp4_rows.cuh"

namespace prime_kernels::gemm::sm100 {

template <Major kMajor>
using Stride = std::conditional_t<kMajor == Major::kK, cute::Stride<int64_t, cute::_1, cute::_0>,
                                  cute::Stride<cute::_1, int64_t, cute::_0>>;

template <Major kMajor>
__device__ Stride<kMajor> stride_of(int64_t pitch) {
  Stride<kMajor> stride{};
  cute::get<kMajor == Major::kK ? 0 : 1>(stride) = pitch;
  return stride;
}

// A kernel is named by the format of our B. Our A has the same format, except that MXFP4 multiplies MXFP8.
template <PkFormat kFormat>
constexpr PkFormat kFormatOfA = kFormat == PK_MXFP4 ? PK_MXFP8 : kFormat;

template <PkFormat kFormat>
using Code =
    std::conditional_t<kFormat == PK_BF16, cutlass::bfloat16_t,
                       std::conditional_t<kFormat == PK_MXFP8, cutlass::float_e4m3_t, cutlass::float_e2m1_t>>;

template <PkFormat kFormat>
using Scale = std::conditional_t<kFormat == PK_NVFP4, cutlass::float_ue4m3_t, cutlass::float_ue8m0_t>;

template <PkFormat kFormat>
using ScaleConfig = cutlass::detail::Sm1xxBlockScaledConfig<kBlockValues<kFormat>>;

// The layout of the scales of `mn` rows by `k` values, in a tensor whose rows hold `row_width` values. If `k`
// ends within a tile of scales, CUTLASS multiplies zeros by the scales that pad each row, so those must not
// be NaN.
template <PkFormat kFormat>
__host__ __device__ typename ScaleConfig<kFormat>::LayoutSF scale_layout_of(int mn, int k, int row_width) {
  const auto dense = ScaleConfig<kFormat>::tile_atom_to_shape_SFA(cute::make_shape(mn, mn, k, 1));
  auto strides = dense.stride();
  cute::get<0, 1>(strides) =
      scale_layout::row_offset(scale_layout::kTileRows, row_width / kBlockValues<kFormat>);
  return {dense.shape(), strides};
}

template <PkFormat kFormat, Major kMajor>
struct OperandArguments {
  const Code<kFormat>* data[PK_MAX_GROUPS];
  Stride<kMajor> strides[PK_MAX_GROUPS];
  const Scale<kFormat>* scales[PK_MAX_GROUPS];
  typename ScaleConfig<kFormat>::LayoutSF scale_layouts[PK_MAX_GROUPS];
  const float* global_scales[PK_MAX_GROUPS];

  __device__ void write(int group, const PkOperand& operand, const Window& window,
                        int64_t first_global_scale) {
    const int64_t first = window.first_row * window.row_width + window.first_value;
    data[group] = static_cast<const Code<kFormat>*>(operand.data) + first / kCodesPerByte<kFormat>;
    strides[group] = stride_of<kMajor>(window.row_width);
    if constexpr (kFormat != PK_BF16) {
      constexpr int kBlock = kBlockValues<kFormat>;
      scales[group] = reinterpret_cast<const Scale<kFormat>*>(operand.block_scales) +
                      scale_layout::row_offset(window.scale_row, window.row_width / kBlock) +
                      scale_layout::block_offset(window.first_value / kBlock);
      scale_layouts[group] = scale_layout_of<kFormat>(window.mn, window.k, window.row_width);
    }
    if (operand.global_scales) global_scales[group] = operand.global_scales + first_global_scale;
  }
};

using ProblemShape = cute::Shape<int, int, int>;

template <PkFormat kFormat, PkProduct kProduct>
struct Arguments {
  ProblemShape shapes[PK_MAX_GROUPS];
  OperandArguments<kFormat, kBMajor<kProduct>> cutlass_a;
  OperandArguments<kFormatOfA<kFormat>, kAMajor<kProduct>> cutlass_b;
  cutlass::bfloat16_t* out[PK_MAX_GROUPS];
  Stride<Major::kMN> out_strides[PK_MAX_GROUPS];
  // Receives the eight values that TMA still stores if the GEMM has no `out`. See GroupShapes::stored in
  // scheduler.cuh.
  uint4 discarded;
};

// Describes the whole of a group as one tile.
template <PkProduct kProduct>
__device__ Tile whole_group(const PkGemm& gemm, const GroupTable& table, int group) {
  const int first = table.first_row(group), size = table.size(group),
            padded_first = table.first_scale_row(group);
  if (!kIsWeightGradient<kProduct>) return {group, first, size, 0, 0, gemm.k, padded_first, first};
  const bool padded = kProduct == PK_TRANSPOSED_WEIGHT_GRADIENT;
  return {group,
          0,
          gemm.rows_per_group,
          0,
          padded ? padded_first : first,
          padded ? scale_layout::padded_rows(size) : size,
          0,
          group * gemm.rows_per_group};
}

constexpr int kSetupThreads = GroupTable::kThreads;

// Writes each group's arguments, and every part of the outputs that no tile covers. That includes the zeros
// of an empty expert's weight gradient: an empty group gets no tile, since CUTLASS would store a stale
// accumulator for a K of zero.
template <PkFormat kFormat, PkProduct kProduct>
__device__ __forceinline__ void write_groups(const PkGemm& gemm, const GroupTable& table,
                                             Arguments<kFormat, kProduct>* arguments) {
  const UncoveredRows uncovered = fill_uncovered_rows<kProduct>(gemm, threadIdx.x, kSetupThreads);
  if (!kIsWeightGradient<kProduct>) moe::fill_uncovered(gemm.epilogue, uncovered);
  const int thread = blockIdx.x * kSetupThreads + threadIdx.x, threads = gridDim.x * kSetupThreads;
  if (kIsWeightGradient<kProduct> && table.valid()) {
    const int64_t vectors = int64_t(gemm.rows_per_group) * gemm.columns / kChunkValues;
    for (int group = 0; group < gemm.groups.count; ++group) {
      if (table.size(group) > 0) continue;
      for (int64_t i = thread; i < vectors; i += threads)
        static_cast<uint4*>(gemm.out)[group * vectors + i] = {};
    }
  }
  for (int group = thread; group < gemm.groups.count; group += threads) {
    const Tile tile = whole_group<kProduct>(gemm, table, group);
    arguments->shapes[group] =
        table.size(group) > 0 ? ProblemShape{gemm.columns, tile.rows, tile.k} : ProblemShape{0, 0, 0};
    arguments->cutlass_a.write(group, gemm.b, b_window<kProduct>(gemm, tile),
                               group * (gemm.b.per_row_global_scales ? gemm.columns : 1));
    arguments->cutlass_b.write(group, gemm.a, a_window<kProduct>(gemm, tile), tile.row);
    arguments->out[group] =
        gemm.out ? static_cast<cutlass::bfloat16_t*>(gemm.out) + int64_t(tile.out_row) * gemm.columns
                 : reinterpret_cast<cutlass::bfloat16_t*>(&arguments->discarded);
    arguments->out_strides[group] = stride_of<Major::kMN>(gemm.columns);
  }
}

// Each source file needs its own copy of these kernels. Otherwise the linker would keep only one copy, which
// may have been compiled for another GPU.
namespace {

template <PkFormat kFormat, PkProduct kProduct>
__global__ __launch_bounds__(kSetupThreads) void write_arguments(const __grid_constant__ PkGemm gemm,
                                                                 Arguments<kFormat, kProduct>* arguments) {
  __shared__ GroupTable table;
  table.build(gemm.groups);
  write_groups(gemm, table, arguments);
}

// This kernel also gathers and quantizes A. That saves two launches, and launches are what bound a rollout.
template <class Quantizer>
__global__ __launch_bounds__(kSetupThreads, 2) void quantize_and_write_arguments(
    const __grid_constant__ PkGemm gemm, const __grid_constant__ PkUnquantized rows,
    Arguments<PK_NVFP4, PK_FORWARD>* arguments) {
  __shared__ GroupTable table;
  table.build(gemm.groups);
  write_groups(gemm, table, arguments);
  nvfp4::quantize_rows<Quantizer, false>({rows.bf16, gemm.a, gemm.groups, gemm.k, 0}, rows.gather,
                                         rows.recipe, table, rows.log2_threads_per_row,
                                         rows.runs.rows_per_block);
}

template <PkFormat kFormat, PkProduct kProduct>
cudaError_t launch_setup(const PkGemm& gemm, const PkSm100Plan& plan, Arguments<kFormat, kProduct>* arguments,
                         void* stream) {
  if constexpr (kFormat == PK_NVFP4) {
    if (const PkUnquantized& rows = plan.unquantized; rows.bf16) {
      return nvfp4::with_quantizer<nvfp4::Role::kActivations>(rows.recipe, [&](auto tag) {
        return launch<quantize_and_write_arguments<typename decltype(tag)::Type>>(
            {rows.runs.grid, kSetupThreads}, stream, gemm, rows, arguments);
      });
    }
  }
  return launch<write_arguments<kFormat, kProduct>>({plan.multiprocessors, kSetupThreads}, stream, gemm,
                                                    arguments);
}

// Writes the arguments into the plan's scratch memory, and calls `multiply` with their address.
template <PkFormat kFormat, PkProduct kProduct, class Multiply>
cudaError_t with_arguments(const PkGemm& gemm, const PkSm100Plan& plan, void* stream, Multiply multiply) {
  static_assert(sizeof(Arguments<kFormat, kProduct>) <= PK_SM100_ARGUMENT_BYTES);
  const auto arguments = static_cast<Arguments<kFormat, kProduct>*>(plan.scratch);
  const cudaError_t status = launch_setup(gemm, plan, arguments, stream);
  return status ? status : multiply(arguments);
}

}  // namespace
}  // namespace prime_kernels::gemm::sm100
