"""The three GEMMs of a linear map, on operands in any format."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.library import native_op
from ..formats import BF16, FORMATS, QuantizedTensor
from ..formats.base import GradientFormat
from ..formats.bf16 import bf16
from ..recipe import Recipe
from .nesting import nestable

# The narrowest matrix that a GEMM takes.
_LEAST_WIDTH = 8
_PLAIN = Recipe("bf16")


@nestable
class Operand(NamedTuple):
    """One matrix, or one stack of weights, in whichever of its forms exist."""

    original: QuantizedTensor | None = None
    # Quantized along its rows for a product by weights, and along its columns for a gradient.
    rows: QuantizedTensor | None = None
    columns: QuantizedTensor | None = None
    # A gather that is still to be done: routed row `r` is row `tokens[r]` of `original` and of `rows`.
    tokens: Tensor | None = None

    def for_gradient(self, recipe: Recipe) -> "Operand":
        """Keeps the one form that the other operand's gradient starts from."""
        if self.columns is not None:
            return Operand(columns=self.columns)
        if self.original is None or recipe.saves_quantized:
            return Operand(rows=self.rows, tokens=self.tokens)
        return Operand(self.original, tokens=self.tokens)


class Gemm(NamedTuple):
    """A product of rows by weights that has not run yet, so that its caller can give it an epilogue."""

    a: QuantizedTensor
    b: QuantizedTensor
    offsets: Tensor
    tokens: Tensor | None = None
    exact: bool = False
    # LoRA's hidden rows `[M, r]` and a matrix `[E, N, r]`, whose product the GEMM adds to its own.
    low_rank: tuple[Tensor, Tensor] | tuple[()] = ()
    # Whether the sum runs along the last axis of `b`, as in a forward product.
    is_along_k: bool = True

    def operands(self) -> tuple[str, list[Tensor], str, list[Tensor]]:
        """Returns both operands as an internal op takes them, with the weights as `[E, K, N]`."""
        b = self.b.parts
        if self.is_along_k:
            b = [part.mT for part in b] if self.b.up is not None else [b[0].mT, *b[1:]]
        return self.a.format.name, self.a.parts, self.b.format.name, b

    def run(self) -> Tensor:
        if self.is_along_k and self.tokens is None and not self.low_rank:
            result = self.b.format.multiply(self.a, self.b, self.offsets, self.exact)
            if result is not None:
                return result
        return _multiply(
            *self.operands(), self.is_along_k, self.offsets, self.exact, self.tokens, *self.low_rank
        )


def weight_gradient(
    gradient: Operand,
    x: Operand,
    offsets: Tensor,
    format: GradientFormat = BF16,
    recipe: Recipe = _PLAIN,
    in_halves: bool = False,
    is_dense: bool = False,
) -> Tensor:
    """Returns `[E, N, K]`, or `[2, E, N / 2, K]` if `in_halves`.

    A gradient that `is_dense` has all its rows in one group, and may split them.
    """
    a, b = _along_columns(gradient, offsets, format, recipe), _along_columns(x, offsets, format, recipe)
    tokens = None if format.stores_transposed else gradient.tokens if x.tokens is None else x.tokens
    if tokens is None and not in_halves and not is_dense:
        return format.weight_gradient(a, b, offsets, recipe.exact)
    flags = tokens is not None and x.tokens is not None, recipe.exact, in_halves, is_dense
    return _weight_gradient(format.name, a.parts, b.parts, offsets, tokens, *flags)


def _along_columns(
    operand: Operand, offsets: Tensor, format: GradientFormat, recipe: Recipe
) -> QuantizedTensor:
    original, rows, columns, tokens = operand
    if columns is not None:
        return columns
    source = rows if original is None or (rows is not None and format.transposes(rows, recipe)) else original
    assert source is not None
    return format.requantize_rows(source, recipe, offsets, tokens)


def bias_gradient(gradient: Operand, row_weights: Tensor, offsets: Tensor) -> Tensor:
    """Returns, for each group, the sum of its rows times their weights."""
    spread = row_weights.bfloat16()[:, None].expand(-1, _LEAST_WIDTH)
    return weight_gradient(Operand(bf16(spread)), gradient, offsets)[:, 0]


def weight_columns(format: str, weight: list[Tensor]) -> int:
    """Returns, for a fake, the N of weights that `Gemm.operands` gave as `[E, K, N]`."""
    return weight[0].shape[2] * (len(weight) if format == BF16.name else 1)


@native_op()
def _multiply(
    matrix_format: str,
    matrix: list[Tensor],
    weight_format: str,
    weight: list[Tensor],
    blocks_along_k: bool,
    offsets: Tensor,
    exact: bool,
    tokens: Tensor | None,
    inner: Tensor | None = None,
    outer: Tensor | None = None,
) -> Tensor:
    stored_width = weight[0].shape[2] * FORMATS[weight_format].packing
    columns = weight_columns(weight_format, weight) if blocks_along_k else stored_width
    return matrix[0].new_empty(
        (matrix[0] if tokens is None else tokens).shape[0], columns, dtype=torch.bfloat16
    )


@native_op()
def _weight_gradient(
    format: str,
    gradient: list[Tensor],
    matrix: list[Tensor],
    offsets: Tensor,
    tokens: Tensor | None,
    gathers_matrix: bool,
    exact: bool,
    in_halves: bool,
    is_dense: bool,
) -> Tensor:
    # Quantized operands are stored transposed.
    n, k = (parts[0].shape[format == BF16.name] for parts in (gradient, matrix))
    shape = (2, offsets.numel(), n // 2, k) if in_halves else (offsets.numel(), n, k)
    return gradient[0].new_empty(shape, dtype=torch.bfloat16)
