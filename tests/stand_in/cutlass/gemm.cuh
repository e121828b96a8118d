// CUTLASS's own block-scaled GEMM, built the way that its examples 72 and 79 build it. Nothing of ours is
// in it, so it tests the interpreter and not our kernels.
#pragma once

// CUTLASS captures `this` in a way that C++20 deprecates.
#pragma nv_diag_suppress 2908

// CUTLASS's headers depend on their order.
// clang-format off
#include <cutlass/cutlass.h>
#include <cute/tensor.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>
// clang-format on

// The same as `Problem` in ../references.rs. The stand-in's GPU memory is the host's.
struct Problem {
  // The rows of A, the rows of B, and the values in each row.
  int rows[2], k;
  const uint8_t* codes[2];
  // The scales: one byte for each block, row after row.
  const uint8_t* scales[2];
  // Room for the same bytes in CUTLASS's layout.
  uint8_t* arranged_scales[2];
  cutlass::bfloat16_t* out;
};

using Nvfp4 = cutlass::nv_float4_t<cutlass::float_e2m1_t>;
using Mxfp4 = cutlass::mx_float4_t<cutlass::float_e2m1_t>;
using Mxfp8 = cutlass::mx_float8_t<cutlass::float_e4m3_t>;

// MXFP4 is only multiplied by MXFP8 here, and CUTLASS then asks for rows of a multiple of 128 values.
template <class Element>
constexpr int kAlignment =
    std::is_same_v<Element, Mxfp4> ? 128 : 128 / cute::sizeof_bits_v<typename Element::DataType>;

template <class Arch, class A, class B, class Tile, class Cluster>
int multiply(const Problem& problem) {
  using Scale = typename A::ScaleFactorType;
  using Operators = cutlass::arch::OpClassBlockScaledTensorOp;
  using Result = cutlass::bfloat16_t;
  using cutlass::layout::ColumnMajor, cutlass::layout::RowMajor;
  using Epilogue = typename cutlass::epilogue::collective::CollectiveBuilder<
      Arch, Operators, Tile, Cluster, cutlass::epilogue::collective::EpilogueTileAuto, float, float, Result,
      RowMajor, 8, Result, RowMajor, 8, cutlass::epilogue::collective::EpilogueScheduleAuto>::CollectiveOp;
  using Mainloop = typename cutlass::gemm::collective::CollectiveBuilder<
      Arch, Operators, A, RowMajor, kAlignment<A>, B, ColumnMajor, kAlignment<B>, float, Tile, Cluster,
      cutlass::gemm::collective::StageCountAutoCarveout<int(sizeof(typename Epilogue::SharedStorage))>,
      cutlass::gemm::collective::KernelScheduleAuto>::CollectiveOp;
  using Kernel = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue>;
  using Gemm = cutlass::gemm::device::GemmUniversalAdapter<Kernel>;
  using Scales = typename Mainloop::Sm1xxBlkScaledConfig;

  const auto shape = cute::make_shape(problem.rows[0], problem.rows[1], problem.k, 1);
  const auto arranged = [&](int side, auto layout) {
    const uint8_t* next = problem.scales[side];
    for (int row = 0; row < problem.rows[side]; ++row) {
      for (int k = 0; k < problem.k; k += Scales::SFVecSize)
        problem.arranged_scales[side][layout(row, k, 0)] = *next++;
    }
    return reinterpret_cast<const Scale*>(problem.arranged_scales[side]);
  };
  const auto a = reinterpret_cast<const typename A::DataType*>(problem.codes[0]);
  const auto b = reinterpret_cast<const typename B::DataType*>(problem.codes[1]);
  const auto pitch = [](int64_t values) { return cute::make_stride(values, cute::_1{}, int64_t{0}); };
  const auto a_layout = Scales::tile_atom_to_shape_SFA(shape),
             b_layout = Scales::tile_atom_to_shape_SFB(shape);
  const typename Gemm::Arguments arguments{
      cutlass::gemm::GemmUniversalMode::kGemm,
      shape,
      {a, pitch(problem.k), b, pitch(problem.k), arranged(0, a_layout), a_layout, arranged(1, b_layout),
       b_layout},
      {{1.f, 0.f}, problem.out, pitch(problem.rows[1]), problem.out, pitch(problem.rows[1])}};
  if (Gemm::can_implement(arguments) != cutlass::Status::kSuccess || Gemm::get_workspace_size(arguments) > 0)
    return int(cutlass::Status::kInvalid);
  return int(Gemm()(arguments));
}
