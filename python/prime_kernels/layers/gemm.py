"""The three GEMMs of a linear map (forward, input gradient, weight gradient), on operands in any format."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.library import native_op
from ..formats import BF16, FORMATS, QuantizedTensor
from ..formats.bf16 import bf16
from ..recipe import Recipe
from .autograd import State
from .nesting import nestable

# The narrowest matrix that a GEMM takes.
_LEAST_WIDTH = 8


@nestable
class Operand(NamedTuple):
    """One matrix, or one stack of weights, in whichever of its forms exist."""

    original: Tensor | None = None
    # The matrix quantized along its rows, and along its columns. Of activations and gradients, the forward
    # and the input gradient read `rows`, and the weight gradient reads `columns`. Of weights, the forward
    # reads `rows`, and the input gradient reads `columns`.
    rows: QuantizedTensor | None = None
    columns: QuantizedTensor | None = None
    # If set, the rows have yet to be gathered: routed row `r` is row `tokens[r]` of `original` and `rows`.
    tokens: Tensor | None = None

    def for_gradient(self, recipe: Recipe, keeps_rows: bool = False) -> State:
        """Picks the form of this input to save for the weight gradient, keyed for `Projection.backward`.

        `keeps_rows` picks the quantized rows even if the recipe would otherwise save the original.
        """
        original, rows, columns, _ = self
        if columns is not None:
            return {"x_columns": columns}
        return {"x": rows if original is None or keeps_rows or recipe.saves_quantized else bf16(original)}


class Gemm(NamedTuple):
    """A grouped product of rows `a` by weights `b` that has not run yet, so that it can get an epilogue."""

    a: QuantizedTensor
    b: QuantizedTensor
    offsets: Tensor
    # If set, the GEMM gathers its rows: row `r` of the result is computed from row `tokens[r]` of `a`.
    tokens: Tensor | None = None
    exact: bool = False
    # LoRA's low-rank activations `[M, r]` and its second matrix `[E, N, r]`. The GEMM adds their product to
    # its result. The ops call these two tensors `inner` and `outer`.
    low_rank: tuple[Tensor, Tensor] | tuple[()] = ()
    # Whether the sum runs along the last axis of `b`, as in a forward product. It is False for a BF16 input
    # gradient, which reads the forward's `[E, N, K]` weights and sums along N.
    is_along_k: bool = True
    # Whether `a` is what the first GEMM's epilogue quantized. For four-bit weights, Hopper lays those codes
    # out in another order.
    is_activated: bool = False

    def operands(self) -> tuple[str, list[Tensor], str, list[Tensor]]:
        """Returns each operand's format and parts as the ops take them.

        Under `is_along_k`, the codes of the weights are passed as the transposed view `[E, K, N]`.
        """
        a, b = self.a, self.b
        parts = b.parts
        if self.is_along_k:
            parts[0] = b.codes.mT
            if b.up is not None:
                parts[1] = b.up.mT
        return a.format.name, a.parts, b.format.name, parts

    def run(self) -> Tensor:
        a, b, offsets, tokens, exact, low_rank, is_along_k, is_activated = self
        # A product with no gather and no LoRA term goes through its format's public op, if the format has
        # one, because a checkpointing policy can name that op.
        if is_along_k and tokens is None and not low_rank:
            result = b.format.multiply(a, b, offsets, exact)
            if result is not None:
                return result
        return _multiply(
            *self.operands(), is_along_k, offsets, exact, tokens, *(low_rank or (None, None)), is_activated
        )


def weight_gradient(
    gradient: QuantizedTensor,
    x: QuantizedTensor,
    offsets: Tensor,
    gradient_tokens: Tensor | None = None,
    x_tokens: Tensor | None = None,
    exact: bool = False,
    in_halves: bool = False,
    is_dense: bool = False,
) -> Tensor:
    """Computes `gradient.T @ x` for each group, from both operands' forms along columns.

    Returns `[E, N, K]`, or under `in_halves` the gate's and the up projection's gradients as
    `[2, E, N / 2, K]`. One BF16 operand may come with tokens, by which the GEMM gathers its rows. MXFP8
    operands were gathered when they were quantized, so their tokens are ignored. `is_dense` says that one
    group has all the rows, which lets the GEMM split its sum over them.
    """
    format: Any = gradient.format
    tokens = None if format.stores_transposed else gradient_tokens if x_tokens is None else x_tokens
    if tokens is None and not in_halves and not is_dense:
        return format.weight_gradient(gradient, x, offsets, exact)
    gathers_x = tokens is not None and x_tokens is not None
    return _weight_gradient(
        format.name, gradient.parts, x.parts, offsets, tokens, gathers_x, exact, in_halves, is_dense
    )


def bias_gradient(gradient: Tensor, row_weights: Tensor, offsets: Tensor, tokens: Tensor | None) -> Tensor:
    """Returns, for each group, the sum of its rows of `gradient` times their `row_weights`.

    The sum runs as a weight gradient, whose other operand is `row_weights` in `_LEAST_WIDTH` equal columns.
    """
    spread = row_weights.bfloat16()[:, None].expand(-1, _LEAST_WIDTH)
    return weight_gradient(bf16(spread), bf16(gradient), offsets, x_tokens=tokens)[:, 0]


def weight_columns(format: str, weight: list[Tensor]) -> int:
    """Returns N for weights that `Gemm.operands` gave as `[E, K, N]`. BF16 weights may be in two halves."""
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
    is_activated: bool = False,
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
    # BF16 operands are `[M, N]` and `[M, K]`. Quantized ones are stored transposed, so their width is axis 0.
    n, k = (parts[0].shape[format == BF16.name] for parts in (gradient, matrix))
    shape = (2, offsets.numel(), n // 2, k) if in_halves else (offsets.numel(), n, k)
    return gradient[0].new_empty(shape, dtype=torch.bfloat16)
