"""The differentiable grouped GEMM. Prime-RL imports from this module, whose name the function hides."""

from torch import Tensor

from .. import _grouped
from .._cache import WeightCache
from .._checks import check_flag
from .._formats.nvfp4 import NVFP4Tensor
from .._formats.options import FourOverSix
from .._recipe import checked_recipe
from ._expert_weight import QuantizedExpertWeight, quantize_expert_weight

__all__ = ["QuantizedExpertWeight", "grouped_gemm", "quantize_expert_weight"]

_NAMES = _grouped.Names("matrix", "weight", "offs")


def grouped_gemm(
    matrix: Tensor,
    weight: Tensor | NVFP4Tensor,
    offs: Tensor,
    *,
    backward: str = "dequant_bf16",
    four_over_six: bool | FourOverSix = False,
    arithmetic: str = "flashinfer",
    scale_search: bool = False,
    weight_quantized: NVFP4Tensor | QuantizedExpertWeight | None = None,
    weight_only: bool = False,
    weight_cache: WeightCache | None = None,
) -> Tensor:
    """`matrix [M, K]` times `weight [E, K, N]` in NVFP4. Expert `e` owns rows `offs[e - 1] .. offs[e]`.

    Args:
        weight: BF16, or a result of `quantize_weights` for frozen weights.
        backward: what the gradients multiply by. "dequant_bf16" takes the forward's quantized operands and
            saves only those; "bf16" takes the originals. "dequant_mxfp8" and "mxfp8" take the same two
            through the MXFP8 GEMMs.
        four_over_six: let each block pick the better of two scales. A `FourOverSix` gives the settings.
        arithmetic: whose quantized bytes to reproduce: "flashinfer", "flashinfer-exact" or "prime".
        scale_search: give each block of the weight the best of seven scales, whatever those two say.
        weight_quantized: `quantize_weights(weight)` or `quantize_expert_weight(weight.mT)`, if at hand.
        weight_only: leave `matrix` in BF16.
        weight_cache: a dict that keeps this weight's quantized forms, until the caller clears it.
    """
    check_flag("weight_only", weight_only)
    name = "nvfp4_a16" if weight_only else "nvfp4"
    recipe = checked_recipe(name, four_over_six, arithmetic, backward, scale_search=scale_search)
    for_gradient = None
    if isinstance(weight_quantized, QuantizedExpertWeight):
        weight_quantized, for_gradient = weight_quantized.forms(backward)
    return _grouped.grouped_gemm(
        _NAMES, recipe, matrix, weight, weight_quantized, offs, weight_cache, for_gradient
    )
