"""Activations that are quantized already."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._formats import Operand, dequantize_rows


class QuantizedRows:
    """An input for `linear`, from `rmsnorm_quantize` or from `linear(..., quantize_output=True)`.

    `parts` are the codes, the block scales and NVFP4's global scales, of the rows as one group. Gradients
    pass through `anchor`, a tensor of `shape` that takes no memory, or None where none is wanted.
    """

    def __init__(
        self,
        parts: Sequence[Tensor],
        shape: tuple[int, ...],
        anchor: Tensor | None = None,
        recipe: str | None = None,
    ) -> None:
        self.parts, self.shape, self.anchor = tuple(parts), torch.Size(shape), anchor
        # Our own functions always name the recipe. Callers may leave it to the parts.
        self._recipe = recipe or ("nvfp4" if len(parts) == 3 else "mxfp8")

    @property
    def recipe(self) -> str:
        """The one that `linear` takes these under."""
        return self._recipe

    def dequantize(self) -> Tensor:
        """BF16, in `shape`."""
        values = dequantize_rows(operand_of(self)).view(self.shape)
        return values if self.anchor is None else values + self.anchor


def operand_of(rows: QuantizedRows) -> Operand:
    parts: tuple[Any, ...] = rows.parts
    return Operand(rows.recipe, *parts)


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
