"""The public functions that quantize activations and weights to NVFP4."""

from typing import Any

from torch import Tensor

from .._runtime.checks import checked_weight
from ..formats.nvfp4 import NVFP4, NVFP4Tensor, op_options, quantize_nvfp4_activations
from ..layers.grouped_gemm import checked_activations
from ..recipe import FourOverSix, as_recipe


def quantize_activations(
    matrix: Tensor, offsets: Tensor, *, four_over_six: bool | FourOverSix = False, **options: Any
) -> NVFP4Tensor:
    """Quantizes activations to NVFP4, with a global scale for each row.

    Args:
        matrix: `[M, K]` in BF16. `K` is a multiple of 32.
        offsets: `[E]` in int32, the end of each expert's group of rows.
        four_over_six, options: options of `Recipe`.

    Returns:
        An `NVFP4Tensor` with codes `[M, K/2]` and global scales `[M]`. Its `dequantize()` gives `[M, K]`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. Offsets that fall, are
            negative or exceed `M` raise only on the CPU.

    Example:
        >>> matrix, offsets = torch.randn(5, 64).bfloat16(), torch.tensor([2, 5], dtype=torch.int32)
        >>> nvfp4_moe.quantize_activations(matrix, offsets).data.shape
        torch.Size([5, 32])
    """
    matrix = checked_activations("matrix", matrix, "offsets", offsets)
    flag, arithmetic, *settings = op_options(as_recipe("nvfp4", options | {"four_over_six": four_over_six}))
    codes, *scales = quantize_nvfp4_activations(matrix, offsets, flag, arithmetic, False, *settings)
    return NVFP4Tensor(codes, scales[0], scales[1], offsets)


def quantize_weights(
    weight: Tensor, *, four_over_six: bool | FourOverSix = False, **options: Any
) -> NVFP4Tensor:
    """Quantizes weights to NVFP4 along K, with a global scale for each expert.

    Args:
        weight: `[E, K, N]` in BF16. `K` is a multiple of 32, and `N` a multiple of 8. The transposed view of
            a contiguous `[E, N, K]` needs no copy.
        four_over_six, options: options of `Recipe`.

    Returns:
        An `NVFP4Tensor` with codes `[E, N, K/2]` and global scales `[E]`. Its `dequantize()` gives
        `[E, K, N]`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype or value.

    Example:
        >>> nvfp4_moe.quantize_weights(torch.randn(2, 64, 8).bfloat16(), scale_search=True).data.shape
        torch.Size([2, 8, 32])
    """
    weight = checked_weight("weight", weight)
    return NVFP4.freeze(weight.mT, as_recipe("nvfp4", options | {"four_over_six": four_over_six}), True)
