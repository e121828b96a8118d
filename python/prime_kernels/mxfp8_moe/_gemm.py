"""The differentiable grouped GEMM."""

from dataclasses import replace

from torch import Tensor

from .. import _grouped
from .._cache import WeightCache
from .._checks import check_flag
from .._formats.mxfp8 import MXFP8Tensor
from .._recipe import checked_recipe

_NAMES = _grouped.Names("input_act", "weight_t", "offsets")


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
    """`input_act [M, K]` times `weight_t [E, K, N]` in MXFP8. `offsets [E]` holds each group's end.

    Args:
        weight_t: BF16, or a result of `quantize_weights` for frozen weights.
        high_precision_wgrad: compute the weight gradient in BF16.
        exact: on Hopper, take the BF16 tensor cores, which are slower and lose nothing.
        weight_quantized: `quantize_weights(weight_t)`, if it is already at hand.
        weight_cache: a dict that keeps this weight's quantized forms, until the caller clears it.
    """
    check_flag("high_precision_wgrad", high_precision_wgrad)
    recipe = checked_recipe("mxfp8", exact=exact)
    if high_precision_wgrad:
        recipe = replace(recipe, weight_gradient=checked_recipe("bf16").weight_gradient)
    return _grouped.grouped_gemm(_NAMES, recipe, input_act, weight_t, weight_quantized, offsets, weight_cache)
