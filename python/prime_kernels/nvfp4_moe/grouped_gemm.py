"""The differentiable grouped GEMM. Prime-RL imports from this module, whose name the function hides."""

from typing import Any

from torch import Tensor

from .._runtime.checks import check_flag
from ..formats.nvfp4 import NVFP4Tensor
from ..layers import grouped_gemm as shared
from ..layers.cache import WeightCache
from ..recipe import FourOverSix, as_recipe
from ._expert_weight import QuantizedExpertWeight, quantize_expert_weight

__all__ = ["QuantizedExpertWeight", "grouped_gemm", "quantize_expert_weight"]

_NAMES = shared.Names("matrix", "weight", "offs")


def grouped_gemm(
    matrix: Tensor,
    weight: Tensor | NVFP4Tensor,
    offs: Tensor,
    *,
    backward: str = "dequant_bf16",
    four_over_six: bool | FourOverSix = False,
    weight_quantized: NVFP4Tensor | QuantizedExpertWeight | None = None,
    weight_only: bool = False,
    weight_cache: WeightCache | None = None,
    **options: Any,
) -> Tensor:
    """Multiplies each group of rows by its expert's weights, in NVFP4.

    Args:
        matrix: `[M, K]` in BF16.
        weight: `[E, K, N]` in BF16, or a result of `quantize_weights` for frozen weights.
        offs: `[E]` in int32. Expert `e` owns rows `offs[e - 1] .. offs[e]`.
        backward, four_over_six, options: options of `Recipe`.
        weight_quantized: `quantize_weights(weight)` or `quantize_expert_weight(weight.mT)`, if it is at hand.
        weight_only: leaves `matrix` in BF16.
        weight_cache: a dict that keeps this weight's quantized forms from call to call.

    Returns:
        `[M, N]` in BF16, which is differentiable in `matrix` and `weight`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. Nothing has run by
            then.

    Example:
        >>> matrix, weight = torch.randn(5, 64).bfloat16(), torch.randn(2, 8, 64).bfloat16().mT
        >>> nvfp4_moe.grouped_gemm(matrix, weight, torch.tensor([2, 5], dtype=torch.int32)).shape
        torch.Size([5, 8])
    """
    check_flag("weight_only", weight_only)
    options |= {"backward": backward, "four_over_six": four_over_six}
    recipe = as_recipe("nvfp4_a16" if weight_only else "nvfp4", options)
    others = None
    if isinstance(quantized := weight_quantized, QuantizedExpertWeight):
        quantized, others = quantized.forms(backward)  # type: ignore[assignment]
    return shared.grouped_gemm(_NAMES, recipe, matrix, weight, quantized, offs, weight_cache, others)
