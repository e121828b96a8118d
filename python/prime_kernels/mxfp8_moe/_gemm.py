"""The differentiable MXFP8 grouped GEMM."""

from torch import Tensor

from .._runtime.checks import check_flag
from ..formats.mxfp8 import MXFP8Tensor
from ..layers import grouped_gemm as shared
from ..layers.cache import WeightCache
from ..recipe import Bf16WeightGradient, Recipe

_NAMES = shared.Names("input_act", "weight_t", "offsets")

# The four possible recipes, indexed as `[high_precision_wgrad][exact]`.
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
    """Multiplies each group of rows by its expert's weights. The forward and both gradients run in MXFP8.

    Each of the three GEMMs quantizes both of its operands in blocks of 32 along the axis that it sums over:
    `K` in the forward, `N` in the input gradient, and a group's rows in the weight gradient. Blocks of rows
    start at their group's first row, so no block holds rows of two experts.

    Args:
        input_act: the activations, `[M, K]` in BF16, sorted by expert. `K` is a multiple of 32.
        weight_t: `[E, K, N]` in BF16, where `N` is a multiple of 8. For weights that are not trained, pass a
            result of `quantize_weights`.
        offsets: `[E]` in int32, the end of each expert's group of rows. A group may have any size, and rows
            past `offsets[-1]` are padding, and give zeros.
        high_precision_wgrad: computes the weight gradient in BF16. Without it, the activations are saved for
            the backward pass in MXFP8, at about half their BF16 bytes.
        exact: runs on Hopper's BF16 tensor cores, which are slower than its FP8 ones but keep FP32 sums. See
            docs/numerics.md#on-hoppers-fp8-tensor-cores.
        weight_quantized: `quantize_weights(weight_t)`. The call then does not quantize `weight_t` again, and
            `weight_t` still gets its gradient.
        weight_cache: a dict, empty at first, in which the call keeps this weight's quantized forms until the
            weight changes. See docs/layer.md#quantizing-once-a-step.

    Returns:
        `[M, N]` in BF16. It is differentiable in `input_act`, and in `weight_t` if that is a plain tensor.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. The error is raised
            before any kernel runs. Offsets that fall, are negative or exceed `M` raise only on the CPU. On a
            GPU, they make the whole output NaN.

    Example:
        >>> matrix, weight = torch.randn(5, 64).bfloat16(), torch.randn(2, 8, 64).bfloat16().mT
        >>> mxfp8_moe.grouped_gemm(matrix, weight, torch.tensor([2, 5], dtype=torch.int32)).shape
        torch.Size([5, 8])
    """
    check_flag("high_precision_wgrad", high_precision_wgrad)
    check_flag("exact", exact)
    recipe = _RECIPES[int(high_precision_wgrad)][int(exact)]
    return shared.grouped_gemm(_NAMES, recipe, input_act, weight_t, weight_quantized, offsets, weight_cache)
