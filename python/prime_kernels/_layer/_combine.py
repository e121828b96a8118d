"""The layer's last stage: each token's routed rows, plus their bias, summed under its routing weights."""

import torch
from torch import Tensor

from .._library import native_op
from ._experts import sum_groups
from ._route import Routing


def combine(
    routing: Routing, rows: Tensor, bias: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    if routing.positions is None and bias is None:
        return rows
    positions = _in_place(rows, routing.offsets) if routing.positions is None else routing.positions
    return _combine(rows, positions, routing.offsets, bias, weights)


def _in_place(rows: Tensor, offsets: Tensor) -> Tensor:
    """Positions that move no row. Padding has none, unless wrong offsets have made it NaN."""
    own = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)[:, None]
    return own.where((own < offsets[-1]) | rows[:, :1].isnan(), -1)


def grad_weights(routing: Routing, gradient: Tensor, dots: Tensor, bias: Tensor | None) -> Tensor:
    return _sum_dots(dots, routing.positions, routing.offsets, bias, gradient)


def grad_bias(routing: Routing, gradient: Tensor, row_weights: Tensor) -> Tensor:
    return sum_groups(row_weights.to(gradient.dtype), gradient, routing.offsets, routing.tokens)


@native_op()
def _combine(
    rows: Tensor, positions: Tensor, offsets: Tensor, bias: Tensor | None, weights: Tensor | None
) -> Tensor:
    return rows.new_empty(positions.shape[0], rows.shape[1])


@native_op()
def _sum_dots(
    dots: Tensor, positions: Tensor, offsets: Tensor, bias: Tensor | None, gradient: Tensor
) -> Tensor:
    return dots.new_empty(positions.shape)
