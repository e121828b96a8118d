"""Activations that are quantized already."""

from typing import Any

import torch
from torch import Tensor

from .._layer._recipe import Parts, dequantize_rows
from . import _ops


class QuantizedRows:
    """An input for `linear`, from `rmsnorm_quantize` or from `linear(..., quantize_output=True)`.

    `parts` are the codes, the block scales and NVFP4's global scales, of the rows as one group. Gradients
    pass through `anchor`, a tensor of `shape` that takes no memory, or None where none is wanted.
    """

    def __init__(self, parts: Parts, shape: tuple[int, ...], anchor: Tensor | None = None) -> None:
        self.parts, self.shape, self.anchor = tuple(parts), torch.Size(shape), anchor

    @property
    def recipe(self) -> str:
        """The one that `linear` takes these under."""
        return "nvfp4" if len(self.parts) == 3 else "mxfp8"

    def dequantize(self) -> Tensor:
        """BF16, in `shape`."""
        values = dequantize(self.parts).view(self.shape)
        return values if self.anchor is None else values + self.anchor


def dequantize(parts: Parts) -> Tensor:
    """Of one group, in BF16 or either format."""
    return _ops._dequantize_mxfp8_group(*parts) if len(parts) == 2 else dequantize_rows(parts)


def new_anchor(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    return like.new_zeros((), dtype=torch.bfloat16).expand(shape)


class Anchor(torch.autograd.Function):
    """Takes a tensor's place in the graph, so that its memory can go."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return new_anchor(values, values.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
