"""The differentiable NVFP4 grouped GEMM.

Prime-RL imports from this module by its path, so the file must keep its name. As an attribute of the package,
`grouped_gemm` is the function and not this module.
"""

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
        matrix: the activations, `[M, K]` in BF16, sorted by expert. `K` is a multiple of 32.
        weight: `[E, K, N]` in BF16, where `N` is a multiple of 8. The transposed view of a contiguous
            `[E, N, K]` needs no copy. For weights that are not trained, pass a result of `quantize_weights`.
        offs: `[E]` in int32. Expert `e` owns the rows from `offs[e - 1]` (or 0) up to, but not including,
            `offs[e]`. A group may have any size. Rows past `offs[-1]` are padding, and give zeros.
        backward: what the two gradient GEMMs multiply. "dequant_bf16" takes the forward's quantized operands,
            dequantized to BF16, and "bf16" takes the originals. "dequant_mxfp8" and "mxfp8" take the same two
            choices of operands, and multiply them in MXFP8.
        four_over_six, options: options of `Recipe`.
        weight_quantized: `quantize_weights(weight)` or `quantize_expert_weight(weight.mT)`. The call then
            does not quantize `weight` again, and `weight` still gets its gradient.
        weight_only: quantizes only the weights to NVFP4. The forward and the weight gradient both start from
            `matrix` in BF16.
        weight_cache: a dict, empty at first, in which the call keeps this weight's quantized forms until the
            weight changes. See docs/layer.md#quantizing-once-a-step.

    Returns:
        `[M, N]` in BF16. It is differentiable in `matrix`, and in `weight` if that is a plain tensor.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. The error is raised
            before any kernel runs. Offsets that fall, are negative or exceed `M` raise only on the CPU. On a
            GPU, they make the whole output NaN.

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
