// Prints, as JSON, what our code and NVIDIA's each say of a layout. It runs on the host: see
// test_blackwell.py.
#include <cstdio>
#include <cute/tensor.hpp>
#include <string>
#include <utility>

#include "gemm/sm100/arguments.cuh"
#include "gemm/sm120/fragments.cuh"

using namespace prime_kernels;
using namespace prime_kernels::gemm;

namespace {

// `entry` gives ours and theirs for each pair of indices.
template <class Entry>
void print(const char* name, int count, int inner_count, Entry entry) {
  std::printf("\"%s\": [", name);
  for (int i = 0; i < count * inner_count; ++i) {
    const auto [ours, theirs] = entry(i / inner_count, i % inner_count);
    std::printf("%s[%ld, %ld]", i ? ", " : "", long(ours), long(theirs));
  }
  std::printf("],\n");
}

template <PkFormat kFormat>
void print_scale_layout(const char* name, int rows, int depth) {
  constexpr int kBlock = kBlockValues<kFormat>;
  const auto shape = cute::make_shape(rows, rows, depth, 1);
  const auto of_a = sm100::ScaleConfig<kFormat>::tile_atom_to_shape_SFA(shape);
  const auto of_b = sm100::ScaleConfig<kFormat>::tile_atom_to_shape_SFB(shape);
  const auto given = sm100::scale_layout_of<kFormat>(rows, depth, depth);
  print(name, rows, depth / 8, [&](int row, int eighth) {
    const int value = 8 * eighth;
    const int64_t ours =
        scale_layout::row_offset(row, depth / kBlock) + scale_layout::block_offset(value / kBlock);
    return std::pair(ours, of_a == of_b && of_a == given ? of_a(row, value, 0) : -1);
  });
}

// CuTe maps a lane and a value to a place in a column-major matrix.
template <PkFormat kFormat, class Instruction>
void print_fragments(const std::string& name) {
  using namespace sm120::fragments;
  using Traits = cute::MMA_Traits<Instruction>;
  constexpr int kPerByte = kCodesPerByte<kFormat>, kPerRegister = 4 * kPerByte;
  static_assert(cute::size<2>(typename Traits::Shape_MNK{}) == kStepBytes * kPerByte);
  print((name + " a").c_str(), 32, 4 * kPerRegister, [](int lane, int value) {
    const int index = value / kPerRegister, depth = a_byte(lane, index) * kPerByte + value % kPerRegister;
    return std::pair(a_row(lane, index) + 16 * depth, typename Traits::ALayout{}(lane, value));
  });
  print((name + " b").c_str(), 32, 2 * kPerRegister, [](int lane, int value) {
    const int depth = b_byte(lane, value / kPerRegister) * kPerByte + value % kPerRegister;
    return std::pair(b_column(lane) + 8 * depth, typename Traits::BLayout{}(lane, value));
  });
  print((name + " sums").c_str(), 32, 4, [](int lane, int value) {
    return std::pair(acc_row(lane, value) + 16 * acc_column(lane, value),
                     typename Traits::CLayout{}(lane, value));
  });
  print((name + " a scales").c_str(), 32, kStepBytes * kPerByte, [](int lane, int depth) {
    return std::pair(a_scale_row(lane) + 16 * depth, typename Traits::SFALayout{}(lane, depth));
  });
  print((name + " b scales").c_str(), 32, kStepBytes * kPerByte, [](int lane, int depth) {
    return std::pair(b_scale_column(lane) + 8 * depth, typename Traits::SFBLayout{}(lane, depth));
  });
}

}  // namespace

int main() {
  using namespace cute::SM120::BLOCKSCALED;
  using Fp4 = cutlass::float_e2m1_t;
  using Fp8 = cutlass::float_e4m3_t;
  std::printf("{");
  print_scale_layout<PK_NVFP4>("nvfp4 scale layout", 300, 416);
  print_scale_layout<PK_MXFP8>("mxfp8 scale layout", 300, 416);
  print_scale_layout<PK_MXFP4>("mxfp4 scale layout", 300, 416);
  print_fragments<PK_NVFP4, SM120_16x8x64_TN_VS<Fp4, Fp4, float, cutlass::float_ue4m3_t, 16>>("nvfp4");
  print_fragments<PK_MXFP8, SM120_16x8x32_TN_VS<Fp8, Fp8, float, cutlass::float_ue8m0_t, 32>>("mxfp8");
  // This instruction takes a byte for each code, as MXFP8's does.
  print_fragments<PK_MXFP8, SM120_16x8x32_TN_VS<Fp4, Fp8, float, cutlass::float_ue8m0_t, 32>>("mxfp4");

  std::printf("\"e2m1\": [");
  const char* separator = "";
  for (float x[8];
       std::scanf("%a %a %a %a %a %a %a %a", x, x + 1, x + 2, x + 3, x + 4, x + 5, x + 6, x + 7) == 8;) {
    std::printf("%s%u", std::exchange(separator, ", "), e2m1::encode_by_conversion(x));
  }
  std::printf("]}\n");
}
