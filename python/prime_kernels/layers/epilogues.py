"""The expert layer's two GEMMs with a fused epilogue: one applies the activation, the other its derivative.

In both ops, `inner` and `outer` are the two tensors of `Gemm.low_rank`.
"""

from typing import Any

import torch
from torch import Tensor

from .._runtime.library import native_op
from ..activations import inputs_of
from ..formats import FORMATS, MXFP8, QuantizedTensor
from ..formats.bf16 import bf16
from .autograd import State
from .gemm import Gemm, Operand, weight_columns

# The derivative's epilogue writes one partial dot product for each run of this many columns.
_DOT_VALUES = 64


def activate(
    gemm: Gemm, bias: Tensor | None, activation: str, keeps_hidden: bool, quantizes: bool
) -> tuple[Any, Tensor | None]:
    """Runs the first GEMM and the activation. Returns the activations, and `hidden` under `keeps_hidden`.

    The activations are a BF16 tensor. Under `quantizes`, they are a `QuantizedTensor` in the format of the
    GEMM's A, which must be MXFP8 or block FP8. Only a `Gemm` with `is_activated` can read that result.
    """
    a, _, offsets, tokens, exact, low_rank, _, _ = gemm
    options = bias, activation, exact, keeps_hidden, quantizes
    parts = _gather_activate(*gemm.operands(), offsets, tokens, *options, *low_rank)
    activated = QuantizedTensor(a.format, parts[0], parts[1]) if quantizes else parts[0]
    return activated, parts[-1] if keeps_hidden else None


def differentiate(
    gemm: Gemm,
    bias: Tensor | None,
    activation: str,
    hidden: Tensor,
    activated: Tensor | None,
    row_weights: Tensor,
    to_mxfp8: bool,
) -> tuple[State, Operand, Tensor]:
    """Runs the input gradient of the second projection, and backpropagates its result through the activation.

    `hidden` is the first GEMM's result, and `row_weights` has each routed row's routing weight. `activated`
    is the second projection's input. If it is None, the epilogue recomputes that input from `hidden`. Under
    `to_mxfp8`, the first two results are in MXFP8 instead of BF16.

    Returns:
        - The second projection's input times `row_weights`, under the keys that `Projection.backward` reads.
        - The gradient of `hidden`.
        - Partial dot products of each row's activations with their gradient, which `Routing.grad_weights`
          sums into the gradient of the routing weights.
    """
    _, _, offsets, tokens, exact, low_rank, is_along_k, _ = gemm
    options = bias, activation, exact, hidden, activated, row_weights, to_mxfp8
    parts = _gather_differentiate(*gemm.operands(), is_along_k, offsets, tokens, *options, *low_rank)
    if not to_mxfp8:
        return {"x": bf16(parts[0]), "lora_x": parts[0]}, Operand(parts[1]), parts[2]
    columns, rows = QuantizedTensor(MXFP8, parts[2], parts[3]), QuantizedTensor(MXFP8, parts[4], parts[5])
    return {"x_columns": QuantizedTensor(MXFP8, parts[0], parts[1])}, Operand(None, rows, columns), parts[6]


def _rows(like: Tensor, width: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return like.new_empty(like.shape[0], width, dtype=dtype)


@native_op()
def _gather_activate(
    matrix_format: str,
    matrix: list[Tensor],
    weight_format: str,
    weight: list[Tensor],
    offsets: Tensor,
    tokens: Tensor | None,
    bias: Tensor | None,
    activation: str,
    exact: bool,
    keeps_hidden: bool,
    quantizes: bool,
    inner: Tensor | None = None,
    outer: Tensor | None = None,
) -> list[Tensor]:
    rows, columns = matrix[0] if tokens is None else tokens, weight_columns(weight_format, weight)
    width, hidden = columns // inputs_of(activation), [_rows(rows, columns)] * keeps_hidden
    if not quantizes:
        return [_rows(rows, width), *hidden]
    format = FORMATS[matrix_format]
    return [*format.empty(rows, format.rows_shapes(rows.shape[0], width, offsets.numel())), *hidden]


@native_op()
def _gather_differentiate(
    matrix_format: str,
    matrix: list[Tensor],
    weight_format: str,
    weight: list[Tensor],
    blocks_along_k: bool,
    offsets: Tensor,
    tokens: Tensor | None,
    bias: Tensor | None,
    activation: str,
    exact: bool,
    hidden: Tensor,
    used: Tensor | None,
    row_weights: Tensor,
    to_mxfp8: bool,
    inner: Tensor | None = None,
    outer: Tensor | None = None,
) -> list[Tensor]:
    """The op behind `differentiate`, whose `activated` is `used` here."""
    width = hidden.shape[1] // inputs_of(activation)
    weighted, grad_hidden = _rows(hidden, width), _rows(hidden, hidden.shape[1])
    dots = _rows(hidden, (width + _DOT_VALUES - 1) // _DOT_VALUES, torch.float32)
    if not to_mxfp8:
        return [weighted, grad_hidden, dots]
    columns = (
        MXFP8.columns_shapes(rows.shape[0], rows.shape[1], offsets.numel())
        for rows in (weighted, grad_hidden)
    )
    shapes = *columns, MXFP8.rows_shapes(hidden.shape[0], hidden.shape[1], offsets.numel())
    return [*(part for pair in shapes for part in MXFP8.empty(hidden, pair)), dots]
