"""One linear map under a recipe: its forward product, what it saves, and its two gradients.

The grouped GEMMs, the dense layer and both halves of the expert layer are built from this. Gradients pass
straight through the quantizers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._checks import check_beside
from ._first_order import save_with_tether
from ._formats import ActivationFormat, Bf16, Format, GradientFormat, LowRank, Operand, product
from ._recipe import Recipe
from ._tracing import is_dynamic_slice


class Weight(NamedTuple):
    """Weights of `shape` `[E, N, K]`, in whichever forms exist. Frozen ones have no original."""

    shape: tuple[int, ...]
    original: Tensor | None
    # Quantized along K for the forward product, and along N for the input gradient.
    rows: Operand | None = None
    columns: Operand | None = None
    # Where two parameters hold the original, this has the second half of each expert's rows.
    up: Tensor | None = None

    @staticmethod
    def checked(
        name: str, format: Format, rows: Operand, columns: Operand | None, x_name: str, x: Tensor
    ) -> "Weight":
        """From forms that a user gave, which must lie beside `x`."""
        shape = format.check_weight(name, rows, columns)
        check_beside(name, rows.data, x_name, x)
        return Weight(shape, None, rows, columns)

    def unquantized(self) -> Operand | None:
        return None if self.original is None else Operand(Bf16.name, self.original, up=self.up)

    def along_k(self, recipe: Recipe) -> Operand:
        if self.rows is not None:
            return self.rows
        assert self.original is not None
        return recipe.forward.b.quantize_weight(self.original, self.up)

    def with_forms(self, recipe: Recipe) -> "Weight":
        """With every form that the forward and the input gradient read."""
        rows, columns = self._from_one_read(recipe)
        if columns is None and recipe.input_gradient.b.name != Bf16.name:
            columns = weight_along_n(recipe, to_save(recipe, self.unquantized(), rows))
        return self._replace(rows=rows, columns=columns)

    def for_training(self, recipe: Recipe, saves: bool) -> tuple[Operand, Operand | None]:
        """The forward's operand, and if it `saves`, what the input gradient needs.

        A form along N that would take a read of its own waits for the backward pass.
        """
        if not saves:
            return self.along_k(recipe), None
        rows, columns = self._from_one_read(recipe)
        return rows, to_save(recipe, self.unquantized(), rows, columns)

    def _from_one_read(self, recipe: Recipe) -> tuple[Operand, Operand | None]:
        if self.original is None or self.rows is not None or self.columns is not None:
            return self.along_k(recipe), self.columns
        return recipe.forward.b.quantize_weight_both(self.original, self.up)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """A forward-mode tangent counts: autograd then refuses it, where the bare ops would drop it."""
    is_recording, has_tangents = torch.is_grad_enabled(), forward_ad._current_level >= 0
    for tensor in tensors:
        if tensor is not None and (
            (is_recording and tensor.requires_grad)
            or (has_tangents and forward_ad.unpack_dual(tensor).tangent is not None)
        ):
            return True
    return False


def forward(recipe: Recipe, x: Operand, weight: Operand, offsets: Tensor, added: LowRank = ()) -> Tensor:
    if added:
        return product(x, weight, True, offsets, recipe.forward.b.exact, added)
    return recipe.forward.b.multiply(x, weight, offsets)


def quantize_input(
    recipe: Recipe, x: Tensor, offsets: Tensor | None, saves: bool
) -> tuple[Operand, Operand | None]:
    """The forward's operand, and if it `saves`, what the weight gradient needs."""
    # The form along columns pads its rows, and from that Inductor cannot find a slice's size.
    if saves and recipe.forward.a.name == recipe.weight_gradient.b.name and not is_dynamic_slice(x):
        return recipe.weight_gradient.b.quantize_both(x, offsets)
    rows = recipe.forward.a.quantize_rows(x, offsets)
    return rows, to_save(recipe, Operand(Bf16.name, x), rows) if saves else None


def to_save(
    recipe: Recipe, original: Operand | None, rows: Operand, columns: Operand | None = None
) -> Operand:
    """The one form of an operand that the other operand's gradient starts from."""
    if columns is not None:
        return columns
    return rows if original is None or recipe.saves_quantized else original


def save(
    ctx: Any, operands: Sequence[Operand | None], tensors: Sequence[Tensor | None], like: Tensor
) -> Tensor | None:
    """Autograd has to see every tensor, for its hooks and its checks of versions. Returns the tether."""
    ctx.tags = [None if operand is None else (operand.format, operand.along_columns) for operand in operands]
    parts = [
        part
        for operand in operands
        if operand is not None
        for part in (operand.data, operand.scales, operand.global_scales, operand.up)
    ]
    return save_with_tether(ctx, like, *parts, *tensors)


def restore(ctx: Any, tensors: list[Any]) -> tuple[list[Any], list[Any]]:
    """The two lists that `save` took. It empties `tensors`, so that each can be freed once it is used."""
    saved = list(tensors)
    tensors.clear()
    operands: list[Operand | None] = []
    for tag in ctx.tags:
        operands.append(
            None if tag is None else Operand(tag[0], saved[0], saved[1], saved[2], tag[1], up=saved[3])
        )
        saved = saved if tag is None else saved[4:]
    return operands, saved


def backward(
    recipe: Recipe,
    inputs: list[Any],
    offsets: Tensor,
    tokens: Tensor | None = None,
    combine: Callable[[Tensor], Tensor] | None = None,
    in_halves: bool = False,
    is_dense: bool = False,
    added: LowRank = (),
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of `x` and of the weight `[E, N, K]`. Each is None unless the other's operand was saved.

    `inputs` are the output's gradient and those two operands. It empties the list, so that each large tensor
    is freed before the next is made. If `tokens` gathered the rows of `x`, `combine` sums the gradients of
    each token's rows, `added` among them. The two flags are `GradientFormat.weight_gradient`'s.
    """
    gradient, x, weight = inputs
    inputs.clear()
    rows, columns = _quantize_gradient(
        gradient,
        offsets,
        None if weight is None else recipe.input_gradient.a,
        None if x is None else recipe.weight_gradient.a,
    )
    del gradient
    grad_x = grad_weight = None
    if weight is not None and rows is not None:
        grad_x = recipe.input_gradient.b.input_gradient(rows, weight_along_n(recipe, weight), offsets, added)
        del rows, weight
        grad_x = grad_x if combine is None else combine(grad_x)
    if x is not None and columns is not None:
        format = recipe.weight_gradient.b
        if not x.along_columns:
            x = format.requantize_rows(x, offsets, tokens)
        grad_weight = format.weight_gradient(columns, x, offsets, in_halves, is_dense)
    return grad_x, grad_weight


def weight_along_n(recipe: Recipe, saved: Operand) -> Operand:
    """The input gradient's B, from whichever form of the weight was saved."""
    return saved if saved.along_columns else recipe.input_gradient.b.requantize_weight(saved)


def _quantize_gradient(
    gradient: Tensor | tuple[Operand, Operand],
    offsets: Tensor,
    rows: ActivationFormat | None,
    columns: GradientFormat | None,
) -> tuple[Operand | None, Operand | None]:
    # An epilogue may have made both forms.
    if not isinstance(gradient, Tensor):
        return gradient
    if rows is not None and columns is not None and rows.name == columns.name:
        return columns.quantize_both(gradient, offsets)
    return (
        None if rows is None else rows.quantize_rows(gradient, offsets),
        None if columns is None else columns.quantize_columns(gradient, offsets),
    )
