"""The differentiable grouped GEMM."""

from torch import Tensor

from .._runtime.checks import check_flag
from ..formats.mxfp8 import MXFP8Tensor
from ..layers import grouped_gemm as shared
from ..layers.cache import WeightCache
from ..recipe import Bf16WeightGradient, Recipe

_NAMES = shared.Names("input_act", "weight_t", "offsets")

# By `high_precision_wgrad`, and then by `exact`.
_RECIPES = [[kind("mxfp8", exact=exact) for exact in (False, True)] for kind in (Recipe, Bf16WeightGradient)]


def grouped_gemm(
    input_act: Tensor,
    weight_t: Tensor | MXFP8Tensor,
    offsets: Tensor,
    *,
    high_precision_wgrad: bool = False,
    exact: bool = False,
    weight_quantized: MXFP8Tensor | None = None,
    weight_cache: WeightCache | None = None,
) -> Tensor:
    """Multiplies each group of rows by its expert's weights. All three GEMMs run in MXFP8.

    Args:
        input_act: `[M, K]` in BF16.
        weight_t: `[E, K, N]` in BF16, or a result of `quantize_weights` for frozen weights.
        offsets: `[E]` in int32, the end of each group of rows.
        high_precision_wgrad: computes the weight gradient in BF16.
        exact: the option of `Recipe`.
        weight_quantized: `quantize_weights(weight_t)`, if it is at hand.
        weight_cache: a dict that keeps this weight's quantized forms from call to call.

    Returns:
        `[M, N]` in BF16, which is differentiable in `input_act` and `weight_t`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. Nothing has run by
            then.

    Example:
        >>> matrix, weight = torch.randn(5, 64).bfloat16(), torch.randn(2, 8, 64).bfloat16().mT
        >>> mxfp8_moe.grouped_gemm(matrix, weight, torch.tensor([2, 5], dtype=torch.int32)).shape
        torch.Size([5, 8])
    """
    check_flag("high_precision_wgrad", high_precision_wgrad)
    check_flag("exact", exact)
    recipe = _RECIPES[int(high_precision_wgrad)][int(exact)]
    return shared.grouped_gemm(_NAMES, recipe, input_act, weight_t, weight_quantized, offsets, weight_cache)
