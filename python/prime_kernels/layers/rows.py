"""Activations that are quantized already."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import is_forward_grad_enabled, register_pytree_node
from ..formats import FORMATS, QuantizedTensor
from ..formats.base import as_integers


class QuantizedRows:
    """An input for `linear`, from `rmsnorm_quantize` or from `linear(..., quantize_output=True)`.

    `parts` are the codes, the block scales and NVFP4's global scales, of the rows as one group. Gradients
    pass through `anchor`, a tensor of `shape` that takes no memory, or None where none is wanted. `recipe`
    names the format, and is the recipe that `linear` takes the rows under.

    Example:
        >>> rows, _ = rmsnorm_quantize(torch.randn(2, 5, 64).bfloat16(), torch.ones(64).bfloat16())
        >>> rows.recipe, rows.dequantize().shape
        ('nvfp4', torch.Size([2, 5, 64]))
    """

    def __init__(
        self,
        parts: Sequence[Tensor],
        shape: tuple[int, ...],
        anchor: Tensor | None = None,
        recipe: str = "nvfp4",
    ) -> None:
        self.parts, self.shape, self.anchor, self._recipe = tuple(parts), torch.Size(shape), anchor, recipe
        self._is_cut = anchor is None and _is_inside_function()

    @property
    def recipe(self) -> str:
        return self._recipe

    def dequantize(self) -> Tensor:
        """Returns the values in BF16, in `shape`."""
        values = tensor_of_rows(self).dequantize().view(self.shape)
        return values if self.anchor is None else values + self.anchor.bfloat16()


def _is_inside_function() -> bool:
    """Whether an autograd Function's forward is running. Only that and inference mode turn off both modes."""
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or is_forward_grad_enabled()
        or torch.is_inference_mode_enabled()
    )


def _flatten(rows: QuantizedRows) -> tuple[list[Any], Any]:
    """As integers, since FSDP casts the floats that it finds."""
    dtypes = tuple(getattr(part, "dtype", None) for part in rows.parts)
    parts = [as_integers(part) if isinstance(part, Tensor) else part for part in rows.parts]
    return parts + ([] if rows.anchor is None else [rows.anchor]), (
        tuple(rows.shape),
        rows.recipe,
        dtypes,
        rows._is_cut,
    )


def _unflatten(leaves: Iterable[Any], context: Any) -> QuantizedRows:
    (shape, recipe, dtypes, is_cut), leaves = context, list(leaves)
    parts = [
        part.view(dtype) if isinstance(part, Tensor) and dtype else part
        for part, dtype in zip(leaves, dtypes, strict=False)
    ]
    rows = QuantizedRows(parts, shape, leaves[-1] if len(leaves) > len(parts) else None, recipe)
    rows._is_cut = is_cut
    return rows


# Wrappers such as FSDP find the tensors of a module's result this way, to hook its backward pass.
register_pytree_node(QuantizedRows, _flatten, _unflatten, serialized_type_name="prime_kernels.QuantizedRows")


def tensor_of_rows(rows: QuantizedRows) -> QuantizedTensor:
    if rows._is_cut and torch.is_grad_enabled():
        raise ValueError(
            "QuantizedRows must not leave a reentrant checkpoint or an autograd Function, which cuts their "
            "gradient: use use_reentrant=False"
        )
    return QuantizedTensor(FORMATS[rows.recipe], *rows.parts)


def as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def with_shape(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undoes `as_matrix`. Inductor can fail on a needless view, if the data gave the row count."""
    return matrix if len(shape) == 2 else matrix.view(shape)


def new_anchor(matrix: Tensor, width: int) -> Tensor:
    """For as many rows. Their count is not read: Inductor can fail on one that the data gave."""
    return matrix.new_zeros((), dtype=torch.bfloat16).expand_as(matrix[:, :1]).expand(-1, width)


class Anchor(torch.autograd.Function):
    """Takes a tensor's place in the graph, so that its memory can go."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return new_anchor(values, values.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
