// CUTLASS's grouped GEMM for sm_100, sm_103 and sm_110. It has run in an interpreter, not on the chip.
#pragma once

#include "gemm/sm100/epilogue.cuh"

namespace prime_kernels::gemm::sm100 {

using cute::Int;

template <PkFormat kFormat>
using Element = std::conditional_t<
    kFormat == PK_BF16, cutlass::bfloat16_t,
    std::conditional_t<kFormat == PK_NVFP4, cutlass::nv_float4_t<cutlass::float_e2m1_t>,
                       std::conditional_t<kFormat == PK_MXFP4, cutlass::mx_float4_t<cutlass::float_e2m1_t>,
                                          cutlass::mx_float8_t<cutlass::float_e4m3_t>>>>;

// The multiple of values that TMA needs in a row. That is 16 bytes, except for the codes that it spreads out.
template <PkFormat kFormat>
constexpr int kAlignment = kFormat == PK_MXFP4 ? 128 : 128 / cute::sizeof_bits_v<Code<kFormat>>;

template <PkFormat kFormat, int kRows, Major kCutlassAMajor, Major kCutlassBMajor>
struct Config {
  // A paired tile takes two SMs, each of which has half of the tile's columns.
  static constexpr bool kPaired = kRows > PK_SM100_NARROW_ROWS;
  // MXFP4 takes MXFP8's instruction, and as much shared memory as MXFP8 does.
  static constexpr PkFormat kRowFormat = kFormatOfA<kFormat>;
  static constexpr int kBits = cute::sizeof_bits_v<Code<kRowFormat>>;
  using Rows = Int<kRows>;
  using TileK = Int<1024 / kBits>;
  using MmaTile = cute::Shape<Int<kBlockColumns << kPaired>, Rows, TileK>;
  using BlockTile = cute::Shape<Int<kBlockColumns>, Rows, TileK>;
  using Cluster = cute::Shape<Int<kPaired ? 2 : 1>, cute::_1, cute::_1>;

  template <class Single, class Paired>
  using ByCluster = std::conditional_t<kPaired, Paired, Single>;
  template <class Bf16, class Nvfp4, class Mxfp8>
  using ByFormat = std::tuple_element_t<kRowFormat, std::tuple<Bf16, Nvfp4, Mxfp8>>;

  using Operators = ByFormat<cutlass::arch::OpClassTensorOp, cutlass::arch::OpClassBlockScaledTensorOp,
                             cutlass::arch::OpClassBlockScaledTensorOp>;
  using Schedule = ByFormat<ByCluster<cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmSm100,
                                      cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmSm100>,
                            ByCluster<cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmNvf4Sm100,
                                      cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmNvf4Sm100>,
                            ByCluster<cutlass::gemm::KernelPtrArrayTmaWarpSpecialized1SmMxf8f6f4Sm100,
                                      cutlass::gemm::KernelPtrArrayTmaWarpSpecialized2SmMxf8f6f4Sm100>>;

  // Each fusion lengthens the build, so a kernel has only those that a layer asks of it.
  // src/cuda/gemm/cutlass.rs has the same rules. MXFP8's input gradient is a forward product, by the
  // transposed weights.
  static constexpr bool kIsWide = kRows == PK_SM100_WIDE_ROWS;
  static constexpr bool kActivates = kCutlassAMajor == Major::kK;
  static constexpr bool kDifferentiates =
      kIsWide && (kFormat == PK_MXFP8 || (kCutlassAMajor == Major::kMN && kCutlassBMajor == Major::kK));
  static constexpr bool kFuses = kActivates || kDifferentiates;
  using Scaling =
      ByFormat<std::conditional_t<kIsWide && kActivates, DecodedWeightScales<BlockTile>, Unscaled>,
               BothGlobalScales<BlockTile>, Unscaled>;
  using Tree =
      std::conditional_t<kFuses,
                         fusion::Sm90EVT<Activation<kActivates, kDifferentiates>, typename Scaling::Tree>,
                         typename Scaling::Tree>;

  // By default CUTLASS stores a wide block-scaled tile in subtiles of 128 by 128. Their shared memory
  // would cost the mainloop a stage, so this asks for 128 by 64.
  using EpilogueTile = std::conditional_t<kFormat != PK_BF16 && kIsWide, cute::Shape<cute::_128, cute::_64>,
                                          cutlass::epilogue::collective::EpilogueTileAuto>;
  using RowMajor = cutlass::layout::RowMajor;
  using ColumnMajor = cutlass::layout::ColumnMajor;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      cutlass::arch::Sm100, Operators, MmaTile, Cluster, EpilogueTile, float, float, void, ColumnMajor*,
      kChunkValues, cutlass::bfloat16_t, ColumnMajor*, kChunkValues,
      ByCluster<cutlass::epilogue::PtrArrayTmaWarpSpecialized1Sm,
                cutlass::epilogue::PtrArrayTmaWarpSpecialized2Sm>,
      Tree>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      cutlass::arch::Sm100, Operators, Element<kFormat>,
      std::conditional_t<kCutlassAMajor == Major::kK, RowMajor, ColumnMajor>*, kAlignment<kFormat>,
      Element<kRowFormat>, std::conditional_t<kCutlassBMajor == Major::kK, ColumnMajor, RowMajor>*,
      kAlignment<kRowFormat>, float, MmaTile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>,
      Schedule>::CollectiveOp;
  using Universal = cutlass::gemm::kernel::GemmUniversal<GroupShapes, Mainloop, ClippedEpilogue<Epilogue>>;
};

// This type gives the kernel a short name in our namespace, for profilers and the tests.
template <PkFormat kFormat, int kRows, Major kCutlassAMajor, Major kCutlassBMajor>
struct GroupedGemm : Config<kFormat, kRows, kCutlassAMajor, kCutlassBMajor>::Universal {};

// Launches one of CUTLASS's kernels. `arguments` lies on the device, so this function takes only the
// addresses of its arrays.
template <int kRows, PkFormat kFormat, PkProduct kProduct>
cudaError_t multiply(const PkGemm& gemm, const PkSm100Plan& plan, Arguments<kFormat, kProduct>* arguments,
                     void* stream) {
  using Kernel = GroupedGemm<kFormat, kRows, kBMajor<kProduct>, kAMajor<kProduct>>;
  using Choices = Config<kFormat, kRows, kBMajor<kProduct>, kAMajor<kProduct>>;
  const PkEpilogue& epilogue = gemm.epilogue;
  const bool activates = epilogue.kind == PK_ACTIVATE || epilogue.kind == PK_POINTWISE;
  typename Kernel::Arguments all{};
  all.mode = cutlass::gemm::GemmUniversalMode::kGrouped;
  all.problem_shape.num_groups = gemm.groups.count;
  all.problem_shape.problem_shapes = arguments->shapes;
  all.problem_shape.gate_columns = activates && moe::is_gated(epilogue.activation) ? epilogue.width : 0;
  all.problem_shape.stores_result = gemm.out;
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
  if constexpr (Choices::kFuses) {
    Choices::Scaling::describe(all.epilogue.thread.op_0, gemm, arguments);
    all.epilogue.thread.op_1 = {epilogue, gemm.groups};
  }
  // A kernel that lacks the epilogue would leave its outputs unwritten, with no error.
  const bool has_epilogue = epilogue.kind == PK_STORE || (activates && Choices::kActivates) ||
                            (epilogue.kind == PK_DIFFERENTIATE && Choices::kDifferentiates);
  if (!has_epilogue) return cudaErrorInvalidValue;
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
  // The CUDA runtime uses the driver's numbers for these errors.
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
      if constexpr (kFormat == PK_MXFP4) {
        // Each tile lengthens the build by about a minute, so MXFP4 does without the middle one.
        return dispatch<PK_SM100_NARROW_ROWS, PK_SM100_WIDE_ROWS>(plan.tile_rows, with_tile);
      } else if constexpr (kProduct == PK_FORWARD) {
        return dispatch<PK_SM100_NARROW_ROWS, PK_SM100_MIDDLE_ROWS, PK_SM100_WIDE_ROWS>(plan.tile_rows,
                                                                                        with_tile);
      } else {
        return dispatch<PK_SM100_WIDE_ROWS>(plan.tile_rows, with_tile);
      }
    });
  });
}

}  // namespace prime_kernels::gemm::sm100
