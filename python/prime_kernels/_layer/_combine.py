"""The layer's last stage: each token's routed rows, plus their bias, summed under its routing weights."""

from torch import Tensor

from .._library import native_op
from ._experts import sum_groups
from ._route import Routing


def combine(
    routing: Routing, rows: Tensor, bias: Tensor | None = None, weights: Tensor | None = None
) -> Tensor:
    return _combine(rows, routing.positions, routing.offsets, bias, weights)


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
