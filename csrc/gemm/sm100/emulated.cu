// The twin of CUTLASS's kernel. It recomputes the GEMM from nothing but the pointers, strides, layouts and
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
struct EmulatedLine {
  const OperandArguments<kFormat, kMajor>& operand;
  int group, outer;

  __device__ bool is_usable() const {
    return suits_tma(operand.data[group], operand.strides[group]) &&
           (kFormat == PK_BF16 || reinterpret_cast<uintptr_t>(operand.scales[group]) % 16 == 0);
  }

  __device__ float code(int depth) const {
    const auto strides = operand.strides[group];
    return emulation::element<kFormat>(
        operand.data[group], int64_t(outer) * cute::get<0>(strides) + int64_t(depth) * cute::get<1>(strides));
  }

  __device__ double scale(int depth) const {
    if constexpr (kFormat == PK_BF16) return 1;
    return emulation::scale<kFormat>(
        operand.scales[group][operand.scale_layouts[group](outer, depth, 0)].storage);
  }
};

template <PkFormat kFormat, PkProduct kProduct>
__global__ void emulated_gemm(const Arguments<kFormat, kProduct>* arguments, int groups,
                              bool scale_per_column) {
  constexpr int kBlock = kBlockValues<kFormat>;
  for (int group = 0; group < groups; ++group) {
    const auto [m, n, k] = arguments->shapes[group];
    for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < int64_t(m) * n; i += gridDim.x * blockDim.x) {
      const EmulatedLine<kFormat, kRightMajor<kProduct>> a{arguments->a, group, int(i % m)};
      const EmulatedLine<kFormat, kLeftMajor<kProduct>> b{arguments->b, group, int(i / m)};
      double sum = 0;
      // The tensor cores read whole tiles of scales. Past the depth, TMA gives them codes of zero.
      for (int block = 0; block < scale_layout::padded_blocks(ceil_div(k, kBlock)); ++block) {
        double codes = 0;
        for (int depth = block * kBlock; depth < min((block + 1) * kBlock, k); ++depth) {
          codes += a.code(depth) * b.code(depth);
        }
        sum += codes * a.scale(block * kBlock) * b.scale(block * kBlock);
      }
      float value = sum;
      if constexpr (kFormat == PK_NVFP4) {
        value = arguments->b.global_scales[group][b.outer] *
                (arguments->a.global_scales[group][a.outer * scale_per_column] * value);
      }
      const auto strides = arguments->out_strides[group];
      const bool usable =
          k > 0 && a.is_usable() && b.is_usable() && suits_tma(arguments->out[group], strides);
      arguments->out[group][a.outer + b.outer * cute::get<1>(strides)] =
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
                                                             gemm->right.per_row_global_scales);
    });
  };
  if (gemm->format != PK_BF16) return with_packed_product(*gemm, run);
  return dispatch<PK_FORWARD, PK_INPUT_GRADIENT, PK_WEIGHT_GRADIENT>(
      gemm->product, [&]<PkProduct kProduct>() { return run.template operator()<PK_BF16, kProduct>(); });
}
