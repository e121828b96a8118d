"""`QuantizedRows`, which one dense layer hands to the next, and the anchors that carry their gradient."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import is_forward_grad_enabled, register_pytree_node
from ..formats import FORMATS, QuantizedTensor
from ..formats.base import as_integers


class QuantizedRows:
    """Activations that are already quantized, to pass as the `x` of `linear`.

    `rmsnorm_quantize` and `linear(..., quantize_output=True)` return these. Gradients pass straight through
    them. The class is registered as a pytree, so it may pass between modules under FSDP2.

    The rows must not be returned from a checkpoint with `use_reentrant=True`, or from an autograd Function,
    since either cuts off their gradient. Using such rows while gradients are enabled raises `ValueError`.

    Args:
        parts: the codes, the block scales and, for NVFP4, the global scales. They are laid out as the
            quantizer ops lay out a single group of rows.
        shape: the shape of the values, `[..., K]`.
        anchor: a tensor of `shape` that takes no memory, and receives the gradient on behalf of the quantized
            values. It is None if no gradient is needed.
        recipe: "nvfp4" or "mxfp8". This is the format of the rows, and the recipe that `linear` must be
            given.

    Attributes:
        parts, shape, anchor, recipe: the arguments of the same names.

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
        """The name of the recipe that the rows were quantized for."""
        return self._recipe

    def dequantize(self) -> Tensor:
        """Returns the values as a BF16 tensor of `shape`, through which gradients still flow."""
        values = tensor_of_rows(self).dequantize().view(self.shape)
        return values if self.anchor is None else values + self.anchor.bfloat16()


def _is_inside_function() -> bool:
    """Whether the `forward` of an autograd Function is running, as it is in a reentrant checkpoint.

    Only such a `forward` and inference mode turn off both reverse-mode and forward-mode gradients.
    """
    return not (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or is_forward_grad_enabled()
        or torch.is_inference_mode_enabled()
    )


def _flatten(rows: QuantizedRows) -> tuple[list[Any], Any]:
    """Flattens the rows for pytree. The parts become integer views, since FSDP would cast floats."""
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


# Wrappers such as FSDP use pytree to find the tensors in a module's output, and attach backward hooks to
# them.
register_pytree_node(QuantizedRows, _flatten, _unflatten, serialized_type_name="prime_kernels.QuantizedRows")


def tensor_of_rows(rows: QuantizedRows) -> QuantizedTensor:
    if rows._is_cut and torch.is_grad_enabled():
        raise ValueError(
            "QuantizedRows must not leave a reentrant checkpoint or an autograd Function, which cuts their "
            "gradient: pass use_reentrant=False to the checkpoint"
        )
    return QuantizedTensor(FORMATS[rows.recipe], *rows.parts)


def as_matrix(x: Tensor) -> Tensor:
    return x if x.ndim == 2 else x.reshape(-1, x.shape[-1])


def with_shape(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Undoes `as_matrix`, with no needless view: Inductor can fail on a view of data-dependent size."""
    return matrix if len(shape) == 2 else matrix.view(shape)


def new_anchor(matrix: Tensor, width: int) -> Tensor:
    """Returns an anchor: a single zero, expanded to as many rows as `matrix` has, and `width` columns.

    `expand_as` avoids reading the number of rows, on which Inductor can fail if it is data-dependent.
    """
    return matrix.new_zeros((), dtype=torch.bfloat16).expand_as(matrix[:, :1]).expand(-1, width)


class Anchor(torch.autograd.Function):
    """Replaces a tensor by an anchor in autograd's graph, so that the tensor's memory can be freed."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        return new_anchor(values, values.shape[1])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient
