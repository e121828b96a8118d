"""Frozen expert weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..mxfp8_moe._tensor import MXFP8Tensor
from ..nvfp4_moe._tensor import NVFP4Tensor

Packed = NVFP4Tensor | MXFP8Tensor | Tensor

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


class QuantizedExperts(torch.nn.Module):
    """Frozen weights `[E, N, K]`. `packed` is their transpose, as a grouped GEMM takes it.

    As part of a module they move with it, are in its `state_dict`, and keep their dtypes when it is cast.
    """

    def __init__(self, packed: Packed) -> None:
        super().__init__()
        if isinstance(packed, Tensor):
            parts = {"weight": packed.mT}
        elif isinstance(packed, MXFP8Tensor):
            parts = {"codes": packed.codes, "block_scales": packed.block_scales}
            if (other := packed.transposed) is not None:
                parts |= {"transposed_codes": other.codes, "transposed_block_scales": other.block_scales}
        elif isinstance(packed, NVFP4Tensor) and packed.offsets is None:
            parts = {
                "codes": packed.codes,
                "block_scales": packed.block_scales,
                "global_scales": packed.global_scales,
            }
        else:
            raise TypeError(f"packed must be a result of quantize_weights, but got {type(packed).__name__}")
        for name, part in parts.items():
            self.register_buffer(name, part)

    @property
    def packed(self) -> Packed:
        parts: dict[str, Any] = self._buffers
        if "weight" in parts:
            return parts["weight"].mT
        if "global_scales" in parts:
            return NVFP4Tensor(parts["codes"], parts["block_scales"], parts["global_scales"])
        has_both = "transposed_codes" in parts
        other = MXFP8Tensor(parts["transposed_codes"], parts["transposed_block_scales"]) if has_both else None
        return MXFP8Tensor(parts["codes"], parts["block_scales"], other)

    def dequantize(self) -> Tensor:
        """BF16, `[E, N, K]`."""
        packed = self.packed
        return (packed if isinstance(packed, Tensor) else packed.dequantize()).mT

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "QuantizedExperts":  # type: ignore[override]
        """A new one, as for a tensor."""
        return QuantizedExperts(self.packed.to(device=device, non_blocking=non_blocking))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={list(part.shape)}" for name, part in self.named_buffers())

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedExperts":
        # A module's casts leave integers alone.
        return super()._apply(
            lambda part: function(part.view(_INTEGERS[part.itemsize])).view(part.dtype), recurse
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        # Either may have a global scale for each expert, or for each row.
        own, saved = self._buffers.get("global_scales"), state.get(f"{prefix}global_scales")
        if own is not None and saved is not None and saved.shape != own.shape:
            rows = self.get_buffer("codes").shape[:2]
            if saved.shape in (rows, rows[:1]):
                self.global_scales = own.new_empty(saved.shape)
        super()._load_from_state_dict(state, prefix, *others)

    # A saved file holds nothing of torch's modules.
    def __getstate__(self) -> dict[str, Packed]:
        return {"packed": self.packed}

    def __setstate__(self, state: dict[str, Packed]) -> None:
        QuantizedExperts.__init__(self, state["packed"])


# Saved files name the class by its module: keep that the public one, wherever this file moves.
QuantizedExperts.__module__ = "prime_kernels"
torch.serialization.add_safe_globals([QuantizedExperts])
