"""The quantizers."""

import torch
from torch import Tensor

from .._runtime.checks import check_flag, check_is_tensor, checked_weight
from ..formats.mxfp8 import MXFP8, MXFP8Tensor, dequantize_mxfp8_rows, quantize_mxfp8_rows
from ..recipe import as_recipe


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes each 32 values of a row, with the least power of two that saturates none of them (RCEIL).

    Args:
        x: `[M, K]` in BF16, FP16 or FP32.

    Returns:
        E4M3 codes `[M, K]`, and row-major E8M0 scales `[M, K/32]`.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> mxfp8_moe.quantize_rows(torch.randn(5, 64))[1].shape
        torch.Size([5, 2])
    """
    check_is_tensor("x", x)
    return quantize_mxfp8_rows(x)


def dequantize_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the values `[M, K]` that a result of `quantize_rows` stands for, rounded to `dtype`.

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
    """Quantizes `weight [E, K, N]` along K for the forward product, and along N for the input gradient.

    `forward_only` leaves out the second form, which halves the memory. A backward pass then makes its own.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> mxfp8_moe.quantize_weights(torch.randn(2, 64, 32).bfloat16()).transposed.data.shape
        torch.Size([2, 64, 32])
    """
    weight = checked_weight("weight", weight)
    check_flag("forward_only", forward_only)
    return MXFP8.freeze(weight.mT, as_recipe("mxfp8", {}), forward_only)
