// The emulator of CUTLASS's kernel. It computes the GEMM from nothing but the pointers, strides, layouts and
// shapes that `write_arguments` wrote, so that Hopper can test them. Arguments that CUTLASS could not take
// give NaN.
#include "gemm/emulation.cuh"
#include "gemm/sm100/arguments.cuh"

namespace prime_kernels::gemm::sm100 {
namespace {

template <class Element, class Strides>
__device__ bool suits_tma(const Element* data, Strides strides) {
  const int64_t pitch = max(int64_t(cute::get<0>(strides)), int64_t(cute::get<1>(strides)));
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && pitch * cute::sizeof_bits_v<Element> % 128 == 0;
}

template <PkFormat kFormat, Major kMajor>
struct EmulatedVector {
  const OperandArguments<kFormat, kMajor>& operand;
  int group, mn;

  __device__ bool is_usable() const {
    return suits_tma(operand.data[group], operand.strides[group]) &&
           (kFormat == PK_BF16 || reinterpret_cast<uintptr_t>(operand.scales[group]) % 16 == 0);
  }

  __device__ float code(int k) const {
    const auto strides = operand.strides[group];
    return emulation::element<kFormat>(
        operand.data[group], int64_t(mn) * cute::get<0>(strides) + int64_t(k) * cute::get<1>(strides));
  }

  __device__ double scale(int k) const {
    if constexpr (kFormat == PK_BF16) return 1;
    return emulation::scale<kFormat>(operand.scales[group][operand.scale_layouts[group](mn, k, 0)].storage);
  }
};

template <PkFormat kFormat, PkProduct kProduct>
__global__ void emulated_gemm(const Arguments<kFormat, kProduct>* arguments, int groups,
                              bool scale_per_column) {
  constexpr int kBlock = kBlockValues<kFormat>;
  for (int group = 0; group < groups; ++group) {
    const auto [m, n, k_size] = arguments->shapes[group];
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < int64_t(m) * n; i += gridDim.x * blockDim.x) {
      const EmulatedVector<kFormat, kBMajor<kProduct>> cutlass_a{arguments->cutlass_a, group, int(i % m)};
      const EmulatedVector<kFormat, kAMajor<kProduct>> cutlass_b{arguments->cutlass_b, group, int(i / m)};
      double sum = 0;
      // The tensor cores read whole tiles of scales. Past the end of K, TMA gives them codes of zero.
      for (int block = 0; block < scale_layout::padded_blocks(ceil_div(k_size, kBlock)); ++block) {
        double codes = 0;
        for (int k = block * kBlock; k < min((block + 1) * kBlock, k_size); ++k) {
          codes += cutlass_a.code(k) * cutlass_b.code(k);
        }
        sum += codes * cutlass_a.scale(block * kBlock) * cutlass_b.scale(block * kBlock);
      }
      float value = sum;
      if constexpr (kFormat == PK_NVFP4) {
        value = arguments->cutlass_b.global_scales[group][cutlass_b.mn] *
                (arguments->cutlass_a.global_scales[group][cutlass_a.mn * scale_per_column] * value);
      }
      const auto strides = arguments->out_strides[group];
      const bool usable = k_size > 0 && cutlass_a.is_usable() && cutlass_b.is_usable() &&
                          suits_tma(arguments->out[group], strides);
      arguments->out[group][cutlass_a.mn + cutlass_b.mn * cute::get<1>(strides)] =
          cutlass::bfloat16_t(usable ? value : NAN);
    }
  }
}

}  // namespace
}  // namespace prime_kernels::gemm::sm100

int pk_gemm_sm100_emulated(const PkGemm* gemm, PkSm100Plan plan, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::gemm;
  const auto run = [&]<PkFormat kFormat, PkProduct kProduct>() {
    return sm100::with_arguments<kFormat, kProduct>(*gemm, plan, stream, [&](auto* arguments) {
      return launch<sm100::emulated_gemm<kFormat, kProduct>>({8 * plan.multiprocessors, 128}, stream,
                                                             arguments, gemm->groups.count,
                                                             gemm->b.per_row_global_scales);
    });
  };
  if (gemm->format != PK_BF16) return with_packed_product(*gemm, run);
  return dispatch<PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT>(
      gemm->product, [&]<PkProduct kProduct>() { return run.template operator()<PK_BF16, kProduct>(); });
}
