"""The quantizers."""

import torch
from torch import Tensor

from .._checks import check_flag, check_is_tensor, checked_weight
from .._formats.mxfp8 import Mxfp8, MXFP8Tensor, dequantize_mxfp8_rows, quantize_mxfp8_rows


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 codes `[M, K]` and row-major E8M0 scales `[M, K/32]` of a BF16, FP16 or FP32 matrix, by RCEIL."""
    check_is_tensor("x", x)
    return quantize_mxfp8_rows(x)


def dequantize_rows(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values that a result of `quantize_rows` stands for, rounded to `dtype`."""
    check_is_tensor("data", data)
    check_is_tensor("scales", scales)
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"dtype must be a torch.dtype, but got {dtype!r}")
    return dequantize_mxfp8_rows(data, scales, dtype)


def quantize_weights(weight: Tensor, *, forward_only: bool = False) -> MXFP8Tensor:
    """Quantizes `weight [E, K, N]` along K for the forward product, and along N for the input gradient.

    `forward_only` leaves out the second form, which halves the memory. A backward pass then makes its own.
    """
    weight = checked_weight("weight", weight)
    check_flag("forward_only", forward_only)
    return Mxfp8().freeze(weight.mT, forward_only)
