"""Quantized weights."""

import torch
from torch import Tensor

from .._checks import check_tensor
from .._grouped import check_field, check_weight_shape
from . import _ops


class MXFP8Tensor:
    """Weights `[E, K, N]`, quantized along K: `data` is `[E, N, K]`.

    `transposed` holds them quantized along N, for the input gradient, or is None.
    """

    def __init__(self, data: Tensor, block_scales: Tensor, transposed: "MXFP8Tensor | None" = None) -> None:
        self.codes = data
        self.block_scales = block_scales
        self.transposed = transposed

    @property
    def data(self) -> Tensor:
        return self.codes

    def dequantize(self) -> Tensor:
        """BF16, in the shape that was quantized."""
        return _ops.dequantize_mxfp8_weights(self.codes, self.block_scales).mT

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "MXFP8Tensor":
        codes, scales = (
            part.to(device=device, non_blocking=non_blocking) for part in (self.codes, self.block_scales)
        )
        transposed = (
            None if self.transposed is None else self.transposed.to(device, non_blocking=non_blocking)
        )
        return MXFP8Tensor(codes, scales, transposed)


# Saved files name the class by its module: keep that the public one, wherever this file moves.
MXFP8Tensor.__module__ = "prime_kernels.mxfp8_moe"
torch.serialization.add_safe_globals([MXFP8Tensor])


def check_quantized_weight(name: str, weight: object) -> tuple[int, int, int]:
    if not isinstance(weight, MXFP8Tensor):
        raise TypeError(
            f"{name} must be a result of mxfp8_moe.quantize_weights, but got {type(weight).__name__}"
        )
    check_tensor(f"{name}.data", weight.codes, _ops.CODES, ("E", "N", "K"))
    experts, columns, depth = weight.codes.shape
    check_weight_shape(name, (experts, depth, columns))
    scales_shape = _ops.weight_shapes(experts, columns, depth)[1]
    check_field(f"{name}.block_scales", weight.block_scales, _ops.SCALES, [scales_shape], weight.codes)
    if (other := weight.transposed) is not None:
        codes_shape, scales_shape = _ops.weight_shapes(experts, depth, columns)
        check_field(f"{name}.transposed.data", other.codes, _ops.CODES, [codes_shape], weight.codes)
        check_field(
            f"{name}.transposed.block_scales", other.block_scales, _ops.SCALES, [scales_shape], weight.codes
        )
    return experts, depth, columns
