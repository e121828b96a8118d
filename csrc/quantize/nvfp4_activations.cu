// The kernel that quantizes grouped activations to NVFP4. nvfp4_rows.cuh does the work.
#include "quantize/nvfp4_rows.cuh"

namespace prime_kernels::nvfp4 {
namespace {

template <class Quantizer, bool kLongRows>
__global__ __launch_bounds__(kRowThreads, kLongRows ? 2 : Quantizer::kOccupancy) void quantize_activations(
    const PkActivations tensor, const __grid_constant__ PkRecipe recipe, int log2_threads_per_row,
    int rows_per_block) {
  __shared__ GroupTable table;
  table.build(tensor.groups);
  quantize_rows<Quantizer, kLongRows>(tensor, {}, recipe, table, log2_threads_per_row, rows_per_block);
}

template <class Quantizer, bool kLongRows>
cudaError_t launch_quantizer(const PkActivations& tensor, const PkRecipe& recipe, int log2_threads_per_row,
                             PkRowRuns runs, void* stream) {
  return launch<quantize_activations<Quantizer, kLongRows>>({runs.grid, kRowThreads}, stream, tensor, recipe,
                                                            log2_threads_per_row, runs.rows_per_block);
}

}  // namespace
}  // namespace prime_kernels::nvfp4

int pk_quantize_nvfp4_activations(const PkActivations* tensor, PkRecipe recipe, int32_t log2_threads_per_row,
                                  PkRowRuns runs, void* stream) {
  using namespace prime_kernels;
  using namespace prime_kernels::nvfp4;
  return with_quantizer<Role::kActivations>(recipe, [&](auto tag) {
    using Quantizer = typename decltype(tag)::Type;
    const auto run = tensor->width > kRowThreads * kHeld * kBlock ? launch_quantizer<Quantizer, true>
                                                                  : launch_quantizer<Quantizer, false>;
    return run(*tensor, recipe, log2_threads_per_row, runs, stream);
  });
}
