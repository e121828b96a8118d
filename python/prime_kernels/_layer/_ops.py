"""The layer's steps as ops: their schemas, and the outputs that they have under tracing.

An operand is a list: BF16 values, or codes with their scales. `tokens` gives each routed row's source.
"""

import torch
from torch import Tensor

from .. import _scale_layout
from .._library import native_op
from ..mxfp8_moe import _ops as mxfp8_ops

# For each activation, the inputs to each output.
ACTIVATIONS = {"swiglu": 2, "swiglu_clamped": 2, "geglu": 2, "geglu_tanh": 2, "relu2": 1}
_DOT_VALUES = 64


def _rows(like: Tensor, width: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return like.new_empty(like.shape[0], width, dtype=dtype)


@native_op()
def _sort_slots(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shapes = (num_experts,), (topk_ids.numel(),), (topk_ids.numel(),), topk_ids.shape
    offsets, slots, tokens, positions = (topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
    return offsets, slots, tokens, positions


@native_op()
def _multiply(matrix: list[Tensor], weight: list[Tensor], offsets: Tensor, exact: bool) -> Tensor:
    return _rows(matrix[0], weight[0].shape[2])


@native_op()
def _gather_activate(
    matrix: list[Tensor],
    weight: list[Tensor],
    offsets: Tensor,
    tokens: Tensor,
    bias: Tensor | None,
    activation: str,
    exact: bool,
    keep_hidden: bool,
) -> list[Tensor]:
    columns = weight[0].shape[2]
    return [
        _rows(tokens, width) for width in (columns // ACTIVATIONS[activation], columns)[: 1 + keep_hidden]
    ]


@native_op()
def _gather_differentiate(
    matrix: list[Tensor],
    weight: list[Tensor],
    offsets: Tensor,
    tokens: Tensor,
    bias: Tensor | None,
    activation: str,
    exact: bool,
    hidden: Tensor,
    used: Tensor | None,
    row_weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    width = hidden.shape[1] // ACTIVATIONS[activation]
    dots = _rows(tokens, (width + _DOT_VALUES - 1) // _DOT_VALUES, torch.float32)
    return _rows(tokens, hidden.shape[1]), _rows(tokens, width), dots


@native_op()
def _gathered_weight_gradient(
    gradient: Tensor, matrix: Tensor, offsets: Tensor, tokens: Tensor, gathers_matrix: bool
) -> Tensor:
    return gradient.new_empty(offsets.numel(), gradient.shape[1], matrix.shape[1])


@native_op()
def _quantize_gathered_columns(matrix: Tensor, offsets: Tensor, tokens: Tensor, exact: bool) -> list[Tensor]:
    width, padded = matrix.shape[1], _scale_layout.grouped_rows(tokens.numel(), offsets.numel())
    return mxfp8_ops.empty_quantized(matrix, mxfp8_ops.matrix_shapes(width, width, padded))


@native_op()
def _combine(
    rows: Tensor, positions: Tensor, offsets: Tensor, bias: Tensor | None, weights: Tensor | None
) -> Tensor:
    return _rows(positions, rows.shape[1])


@native_op()
def _sum_dots(
    dots: Tensor, positions: Tensor, offsets: Tensor, bias: Tensor | None, gradient: Tensor
) -> Tensor:
    return dots.new_empty(positions.shape)
