"""Shuffled NVFP4: the layout of forward-only weights, whose codes are reordered for Hopper to decode faster.

The scales are those of standard NVFP4. docs/rollouts.md describes the layout.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _native
from .._runtime.library import native_op
from ..recipe import Recipe, for_rust
from .base import Format, QuantizedTensor
from .bf16 import bf16
from .nvfp4 import NVFP4, NVFP4Tensor


class ShuffledNvfp4(Format):
    name = "nvfp4_shuffled"
    element, block, part_names = NVFP4.element, NVFP4.block, NVFP4.part_names
    scale_dtype, scale_layout = NVFP4.scale_dtype, NVFP4.scale_layout
    # The dtype and the shape differ from those of standard codes, so neither can be mistaken for the other.
    codes_dtype, packing = torch.int32, 8

    def __init__(self) -> None:
        super().__init__()
        self.standard = NVFP4

    def quantize_weight(self, weight: QuantizedTensor, recipe: Recipe, both: bool = False) -> QuantizedTensor:
        return QuantizedTensor(self, *_quantize_shuffled(weight.codes, for_rust(recipe)))

    def freeze(
        self, weight: Tensor, recipe: Recipe, forward_only: bool, amax: Tensor | None = None
    ) -> "ShuffledNVFP4Tensor":
        if amax is None:
            return self.view(self.quantize_weight(bf16(weight), recipe))
        return self.view(self.convert(NVFP4.freeze(weight, recipe, forward_only, amax)))

    def dequantize_weight(self, weight: QuantizedTensor) -> Tensor:
        return NVFP4.dequantize_weight(self.to_standard(weight))

    def view(self, weight: QuantizedTensor) -> "ShuffledNVFP4Tensor":
        return ShuffledNVFP4Tensor(*weight.parts)

    def to_standard(self, weight: QuantizedTensor) -> QuantizedTensor:
        return QuantizedTensor(NVFP4, _shuffle(weight.codes, True), *weight.parts[1:])

    def convert(self, weight: QuantizedTensor) -> QuantizedTensor:
        if weight.format.name == self.name:
            return weight
        return QuantizedTensor(self, _shuffle(weight.codes, False), *weight.parts[1:])


SHUFFLED_NVFP4 = ShuffledNvfp4()
"""The `Format` of forward-only NVFP4 weights on Hopper.

It holds the values of `NVFP4`, with the codes reordered so that they decode faster. See
docs/rollouts.md#forward-only-weights.
"""


def forward_only_format(format: Format, device: torch.device, recipe: Recipe | None = None) -> Format:
    """Returns the format, with its layout, in which forward-only weights are stored on a device.

    Args:
        format: the weights' format, in any layout.
        device: the device that holds the weights.
        recipe: the recipe that the weights will run under, if it is known.

    Returns:
        `SHUFFLED_NVFP4` for NVFP4 on a device that has the `sm90` back end, and otherwise `format.standard`.
        The kernels of "nvfp4_a8" read the standard layout, so that recipe always gets it.

    Example:
        >>> formats.forward_only_format(formats.NVFP4, torch.device("cpu")).name
        'nvfp4'
    """
    may_shuffle = format.standard is NVFP4 and not (recipe and recipe.expands_weights)
    return SHUFFLED_NVFP4 if may_shuffle and _gains_by_shuffling(device) else format.standard


def _gains_by_shuffling(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return (
        _native.backend("nvfp4_moe", torch.cuda.current_device() if device.index is None else device.index)
        == "sm90"
    )


class ShuffledNVFP4Tensor(NVFP4Tensor):
    """The `.packed` of forward-only NVFP4 weights on Hopper.

    `.data`, `.to`, copying and saving all convert the codes to the standard layout.
    """

    format = SHUFFLED_NVFP4  # type: ignore[assignment]

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Any:
        return self._standard().to(device, non_blocking=non_blocking)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return NVFP4Tensor, tuple(self._standard().parts)

    def _standard(self) -> NVFP4Tensor:
        return NVFP4.view(NVFP4.convert(self))


@native_op()
def _quantize_shuffled(weight_rows: Tensor, recipe: str) -> tuple[Tensor, Tensor, Tensor]:
    return tuple(SHUFFLED_NVFP4.empty(weight_rows, SHUFFLED_NVFP4.weight_shapes(*weight_rows.shape)))  # type: ignore[return-value]


@native_op()
def _shuffle(codes: Tensor, undoes: bool) -> Tensor:
    """Reorders standard codes into the shuffled layout, or with `undoes`, back again."""
    source, target = (SHUFFLED_NVFP4, NVFP4) if undoes else (NVFP4, SHUFFLED_NVFP4)
    experts, rows, elements = codes.shape
    return codes.new_empty(
        experts, rows, elements * source.packing // target.packing, dtype=target.codes_dtype
    )
