"""A quantized tensor."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _ops


@dataclass(frozen=True, eq=False)
class NVFP4Tensor:
    """Activations `[M, K]` with their `offsets`, or weights `[E, K, N]` with `offsets=None`.

    `data` holds two codes to a byte: `[M, K/2]` for activations, `[E, N, K/2]` for weights.
    """

    data: Tensor
    block_scales: Tensor
    global_scales: Tensor
    offsets: Tensor | None = None

    def dequantize(self) -> Tensor:
        """BF16, in the shape that was quantized."""
        parts = self.data.view(torch.uint8), self.block_scales, self.global_scales
        if self.offsets is None:
            return _ops.dequantize_nvfp4_weights(*parts).mT
        return _ops.dequantize_nvfp4_activations(*parts, self.offsets)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "NVFP4Tensor":
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device=device, non_blocking=non_blocking)

        data = move(self.data.view(torch.uint8)).view(self.data.dtype)
        offsets = None if self.offsets is None else move(self.offsets)
        return NVFP4Tensor(data, move(self.block_scales), move(self.global_scales), offsets)

    # Codes are stored as bytes: with deterministic algorithms on, torch cannot load an FP4 tensor.
    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"data": self.data.view(torch.uint8)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, data=state["data"].view(torch.float4_e2m1fn_x2))


# Saved files name the class by its module: keep that the public one, wherever this file moves.
NVFP4Tensor.__module__ = "prime_kernels.nvfp4_moe"
torch.serialization.add_safe_globals([NVFP4Tensor])
