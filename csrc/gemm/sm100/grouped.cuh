// CUTLASS's grouped GEMM for sm_100, sm_103 and sm_110. It has run in an interpreter, not on the chip.
#pragma once

// Without this, CUTLASS compiles its debug checks into the kernels. The host keeps its own.
#ifdef __CUDA_ARCH__
#define NDEBUG
#endif

#include "gemm/sm100/tensor_maps.cuh"

// This includes CuTe, so it comes after.
#include "gemm/sm100/arguments.cuh"

// CUTLASS captures `this` in a way that C++20 deprecates.
#pragma nv_diag_suppress 2908

// CUTLASS's headers depend on their order.
// clang-format off
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/gemm/group_array_problem_shape.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/device_kernel.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

namespace prime_kernels::gemm::sm100 {

namespace fusion = cutlass::epilogue::fusion;
using cute::Int;

template <class Result, class Factor, class Other>
using Times = fusion::Sm90EVT<
    fusion::Sm90Compute<cutlass::multiplies, Result, float, cutlass::FloatRoundStyle::round_to_nearest>,
    Factor, Other>;

template <PkFormat kFormat, int kRows, Major kCutlassAMajor, Major kCutlassBMajor>
struct Config {
  // Such a tile takes two multiprocessors, each with half of its columns.
  static constexpr bool kPaired = kRows > PK_SM100_NARROW_ROWS;
  static constexpr int kBits = cute::sizeof_bits_v<Code<kFormat>>;
  using Rows = Int<kRows>;
  using TileK = Int<1024 / kBits>;
  using MmaTile = cute::Shape<Int<kPaired ? 256 : 128>, Rows, TileK>;
  using BlockTile = cute::Shape<cute::_128, Rows, TileK>;
  using Cluster = cute::Shape<Int<kPaired ? 2 : 1>, cute::_1, cute::_1>;

  template <class Single, class Paired>
  using ByCluster = std::conditional_t<kPaired, Paired, Single>;
  template <class Bf16, class Nvfp4, class Mxfp8>
  using ByFormat = std::tuple_element_t<kFormat, std::tuple<Bf16, Nvfp4, Mxfp8>>;

  using Operators = ByFormat<cutlass::arch::OpClassTensorOp, cutlass::arch::OpClassBlockScaledTensorOp,
                             cutlass::arch::OpClassBlockScaledTensorOp>;
  using Element = ByFormat<cutlass::bfloat16_t, cutlass::nv_float4_t<cutlass::float_e2m1_t>,
                           cutlass::mx_float8_t<cutlass::float_e4m3_t>>;
  using Schedule = ByFormat<ByCluster<cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100,
                                      cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100>,
                            ByCluster<cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100,
                                      cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmNvf4Sm100>,
                            ByCluster<cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100,
                                      cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmMxf8f6f4Sm100>>;

  // A group starts at any row, so the scales have an alignment of one. A stride of `false` gives every column
  // the expert's one scale.
  using WeightScales =
      fusion::Sm90ColBroadcast<0, BlockTile, float*, float, cute::Stride<bool, cute::_0, cute::_0>, 1>;
  using TokenScales =
      fusion::Sm90RowBroadcast<0, BlockTile, float*, float, cute::Stride<cute::_0, cute::_1, cute::_0>, 1>;
  using Scaled = Times<cutlass::bfloat16_t, TokenScales, Times<float, WeightScales, fusion::Sm90AccFetch>>;
  using Rounded =
      fusion::Sm90EVT<fusion::Sm90Compute<cutlass::epilogue::thread::Identity, cutlass::bfloat16_t, float,
                                          cutlass::FloatRoundStyle::round_to_nearest>,
                      fusion::Sm90AccFetch>;

  // Left to itself, CUTLASS stores these tiles 128 by 128, which costs the mainloop a stage.
  using EpilogueTile =
      std::conditional_t<kFormat != PK_BF16 && kRows == PK_SM100_WIDE_ROWS,
                         cute::Shape<cute::_128, cute::_64>, cutlass::epilogue::collective::EpilogueTileAuto>;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, Operators, MmaTile, Cluster, EpilogueTile, float, float, void, ColumnMajor*,
      kChunkValues, cutlass::bfloat16_t, ColumnMajor*, kChunkValues,
      ByCluster<cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm,
                cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm>,
      ByFormat<Rounded, Scaled, Rounded>>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, Operators, Element,
      std::conditional_t<kCutlassAMajor == Major::kK, RowMajor, ColumnMajor>*, 128 / kBits, Element,
      std::conditional_t<kCutlassBMajor == Major::kK, ColumnMajor, RowMajor>*, 128 / kBits, float, MmaTile,
      Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>,
      Schedule>::CollectiveOp;
  using Universal = cutlass::gemm::kernel::GemmUniversal<cutlass::gemm::GroupProblemShape<ProblemShape>,
                                                         Mainloop, Epilogue>;
};

// Gives the kernel a short name, in our namespace, for profilers and the tests.
template <PkFormat kFormat, int kRows, Major kCutlassAMajor, Major kCutlassBMajor>
struct GroupedGemm : Config<kFormat, kRows, kCutlassAMajor, kCutlassBMajor>::Universal {};

// `arguments` is on the device: this only takes the addresses of its arrays.
template <int kRows, PkFormat kFormat, PkProduct kProduct>
cudaError_t multiply(const PkGemm& gemm, const PkSm100Plan& plan, Arguments<kFormat, kProduct>* arguments,
                     void* stream) {
  using Kernel = GroupedGemm<kFormat, kRows, kBMajor<kProduct>, kAMajor<kProduct>>;
  typename Kernel::Arguments all{};
  all.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  all.problem_shape = {gemm.groups.count, arguments->shapes, nullptr};
  all.mainloop.ptr_A = arguments->cutlass_a.data;
  all.mainloop.dA = arguments->cutlass_a.strides;
  all.mainloop.ptr_B = arguments->cutlass_b.data;
  all.mainloop.dB = arguments->cutlass_b.strides;
  if constexpr (kFormat != PK_BF16) {
    all.mainloop.ptr_SFA = arguments->cutlass_a.scales;
    all.mainloop.layout_SFA = arguments->cutlass_a.scale_layouts;
    all.mainloop.ptr_SFB = arguments->cutlass_b.scales;
    all.mainloop.layout_SFB = arguments->cutlass_b.scale_layouts;
  }
  if constexpr (kFormat == PK_NVFP4) {
    // A node's arguments list its children, then its own.
    auto& tokens = all.epilogue.thread.op_0;
    auto& weights = all.epilogue.thread.op_1.op_0;
    tokens.ptr_row = arguments->cutlass_b.global_scales;
    weights.ptr_col = arguments->cutlass_a.global_scales;
    cute::get<0>(weights.dCol) = gemm.b.per_row_global_scales;
  }
  all.epilogue.ptr_D = arguments->out;
  all.epilogue.dD = arguments->out_strides;
  all.hw_info.sm_count = plan.multiprocessors;
  all.scheduler.raster_order = decltype(all.scheduler.raster_order)::AlongM;
  if (const cudaError_t status = cudaGetDevice(&all.hw_info.device_id)) return status;

  void* workspace = static_cast<char*>(plan.scratch) + PK_SM100_ARGUMENT_BYTES;
  const auto queue = static_cast<cudaStream_t>(stream);
  if (!Kernel::can_implement(all) ||
      Kernel::get_workspace_size(all) > size_t{PK_SM100_BYTES_PER_MULTIPROCESSOR} * plan.multiprocessors ||
      Kernel::initialize_workspace(all, workspace, queue) != cutlass::Status::kSuccess) {
    return cudaErrorInvalidConfiguration;
  }
  encode_status = CUDA_SUCCESS;
  const auto parameters = Kernel::to_underlying_arguments(all, workspace);
  // The runtime gives the driver's errors the same numbers.
  if (encode_status != CUDA_SUCCESS) return static_cast<cudaError_t>(encode_status);
  const LaunchShape shape{Kernel::get_grid_shape(parameters), Kernel::MaxThreadsPerBlock,
                          cute::size(typename Kernel::ClusterShape{})};
  return launch<cutlass::device_kernel<Kernel>, Kernel::SharedStorageSize>(shape, stream, parameters);
}

template <PkFormat kFormat, PkProduct... kProducts>
cudaError_t launch_product(const PkGemm& gemm, const PkSm100Plan& plan, void* stream) {
  return dispatch<kProducts...>(gemm.product, [&]<PkProduct kProduct>() {
    return with_arguments<kFormat, kProduct>(gemm, plan, stream, [&](auto* arguments) {
      const auto with_tile = [&]<int kRows>() { return multiply<kRows>(gemm, plan, arguments, stream); };
      if constexpr (kProduct == PK_FORWARD) {
        return dispatch<PK_SM100_NARROW_ROWS, PK_SM100_MIDDLE_ROWS, PK_SM100_WIDE_ROWS>(plan.tile_rows,
                                                                                        with_tile);
      } else {
        return dispatch<PK_SM100_WIDE_ROWS>(plan.tile_rows, with_tile);
      }
    });
  });
}

}  // namespace prime_kernels::gemm::sm100
