"""A quantized tensor."""

import torch
from torch import Tensor

from .. import _scale_layout
from .._checks import check_tensor
from .._grouped import check_field, check_weight_shape
from . import _ops


class NVFP4Tensor:
    """Activations `[M, K]` with their `offsets`, or weights `[E, K, N]` with `offsets=None`.

    `data` holds two codes to a byte: `[M, K/2]` for activations, `[E, N, K/2]` for weights.
    """

    def __init__(
        self, data: Tensor, block_scales: Tensor, global_scales: Tensor, offsets: Tensor | None = None
    ) -> None:
        # Kept as bytes: with deterministic algorithms on, torch can neither load nor compile an FP4 tensor.
        self.codes = data.view(torch.uint8) if data.dtype == torch.float4_e2m1fn_x2 else data
        self.block_scales = block_scales
        self.global_scales = global_scales
        self.offsets = offsets

    @property
    def data(self) -> Tensor:
        return self.codes.view(torch.float4_e2m1fn_x2)

    def dequantize(self) -> Tensor:
        """BF16, in the shape that was quantized."""
        parts = self.codes, self.block_scales, self.global_scales
        if self.offsets is None:
            return _ops.dequantize_nvfp4_weights(*parts).mT
        return _ops.dequantize_nvfp4_activations(*parts, self.offsets)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "NVFP4Tensor":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device=device, non_blocking=non_blocking)

        offsets = None if self.offsets is None else move(self.offsets)
        return NVFP4Tensor(move(self.codes), move(self.block_scales), move(self.global_scales), offsets)


# Saved files name the class by its module: keep that the public one, wherever this file moves.
NVFP4Tensor.__module__ = "prime_kernels.nvfp4_moe"
torch.serialization.add_safe_globals([NVFP4Tensor])


def check_quantized_weight(name: str, weight: object) -> tuple[int, int, int]:
    if not isinstance(weight, NVFP4Tensor) or weight.offsets is not None:
        got = "quantized activations" if isinstance(weight, NVFP4Tensor) else type(weight).__name__
        raise TypeError(f"{name} must be a result of nvfp4_moe.quantize_weights, but got {got}")
    codes = weight.codes
    check_tensor(f"{name}.data", codes, torch.uint8, ("E", "N", "K/2"))
    experts, columns, depth = codes.shape[0], codes.shape[1], 2 * codes.shape[2]
    check_weight_shape(name, (experts, depth, columns))
    scales_shape = _scale_layout.weight_shape(experts, columns, depth // _ops.BLOCK)
    check_field(f"{name}.block_scales", weight.block_scales, torch.float8_e4m3fn, [scales_shape], codes)
    check_field(
        f"{name}.global_scales", weight.global_scales, torch.float32, [(experts,), (experts, columns)], codes
    )
    return experts, depth, columns
