// Maps an NVFP4 recipe, which is known at run time, to the type of its quantizer.
#pragma once

#include "common/launch.cuh"
#include "quantize/nvfp4_four_over_six.cuh"
#include "quantize/nvfp4_search.cuh"

namespace prime_kernels::nvfp4 {

template <class T>
struct Tag {
  using Type = T;
};

// Calls `body` with a Tag of the quantizer that `recipe` names.
template <Role kRole, class Body>
cudaError_t with_quantizer(const PkRecipe& recipe, Body body) {
  if (recipe.scales == PK_SCALE_SEARCH || recipe.scales == PK_ROUNDED_SCALE_SEARCH) {
    if constexpr (kRole == Role::kWeights)
      return recipe.scales == PK_SCALE_SEARCH ? body(Tag<SearchQuantizer<false>>{})
                                              : body(Tag<SearchQuantizer<true>>{});
    return cudaErrorInvalidValue;
  }
  return dispatch<PK_FLASHINFER, PK_FLASHINFER_EXACT, PK_PRIME>(
      recipe.arithmetic, [&]<PkArithmetic kArithmetic>() {
        return recipe.scales == PK_FOUR_OVER_SIX ? body(Tag<FourOverSixQuantizer<kRole, kArithmetic>>{})
                                                 : body(Tag<PlainQuantizer<kRole, kArithmetic>>{});
      });
}

}  // namespace prime_kernels::nvfp4
