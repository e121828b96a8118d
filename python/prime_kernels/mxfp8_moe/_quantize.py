"""The public functions that quantize rows and weights to MXFP8."""

import torch
from torch import Tensor

from .._runtime.checks import check_flag, check_is_tensor, checked_weight
from ..formats.mxfp8 import MXFP8, MXFP8Tensor, dequantize_mxfp8_rows, quantize_mxfp8_rows
from ..recipe import as_recipe


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes a matrix to MXFP8, in blocks of 32 values along each row.

    A block's scale is the least power of two under which none of its values saturates. This is the rounding
    that torchao calls RCEIL.

    Args:
        x: `[M, K]` in BF16, FP16 or FP32. `K` is a multiple of 32. Under autocast, FP16 and FP32 are first
            cast as the inputs of `torch.mm` would be.

    Returns:
        The E4M3 codes `[M, K]`, and the E8M0 scales `[M, K/32]`. The scales are row-major, not swizzled.

    Raises:
        ValueError, TypeError: `x` has the wrong shape, dtype or device.

    Example:
        >>> mxfp8_moe.quantize_rows(torch.randn(5, 64))[1].shape
        torch.Size([5, 2])
    """
    check_is_tensor("x", x)
    return quantize_mxfp8_rows(x)


def dequantize_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Computes the values that a result of `quantize_rows` stands for.

    Args:
        data: the E4M3 codes, `[M, K]`.
        scales: the row-major E8M0 scales, `[M, K/32]`. Either tensor may also be given as uint8.
        dtype: BF16, FP16 or FP32.

    Returns:
        `[M, K]`, rounded to `dtype`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> mxfp8_moe.dequantize_rows(*mxfp8_moe.quantize_rows(torch.ones(1, 32)), torch.float32).sum()
        tensor(32.)
    """
    check_is_tensor("data", data)
    check_is_tensor("scales", scales)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, but got {dtype!r}")
    return dequantize_mxfp8_rows(data, scales, dtype)


def quantize_weights(weight: Tensor, *, forward_only: bool = False) -> MXFP8Tensor:
    """Quantizes weights to MXFP8 twice: along K for the forward, and along N for the input gradient.

    Args:
        weight: `[E, K, N]` in BF16. `K` is a multiple of 32, and `N` a multiple of 8.
        forward_only: leaves out the form along N, which halves the memory. Each backward pass then makes that
            form itself, from the BF16 weights if `grouped_gemm` was given them, and otherwise from the
            dequantized weights.

    Returns:
        An `MXFP8Tensor` with codes `[E, N, K]`. Its `transposed` is the form along N, or None under
        `forward_only`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> mxfp8_moe.quantize_weights(torch.randn(2, 64, 32).bfloat16()).transposed.data.shape
        torch.Size([2, 64, 32])
    """
    weight = checked_weight("weight", weight)
    check_flag("forward_only", forward_only)
    return MXFP8.freeze(weight.mT, as_recipe("mxfp8", {}), forward_only)
