"""The layer's first and last stages: sorting each token's choices by expert, and summing their results."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime.library import native_op


class Routing(NamedTuple):
    """Says where each token's choices lie among the rows that the GEMMs see.

    Slot `t * top_k + j` is choice `j` of token `t`. The routed rows are the slots, sorted by expert. For
    `grouped_experts`, whose rows arrive sorted, only `offsets` is set.
    """

    offsets: Tensor
    # Each routed row's slot and token. Both are -1 past the last expert's rows.
    slots: Tensor | None = None
    tokens: Tensor | None = None
    # Each slot's row, as `[T, top_k]`. It is negative if the slot has no row.
    positions: Tensor | None = None

    def combine(self, rows: Tensor, bias: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Adds the expert's bias to each routed row, and sums each token's rows under its routing weights."""
        positions = self.positions
        if positions is None:
            if bias is None:
                return rows
            # The rows arrived sorted, so `_combine` only adds the bias, and each row's position is its own
            # index. Padding rows get -1, so that they stay zero. If wrong offsets made the GEMM fill its
            # output with NaN, those rows keep their positions, so that the NaN reaches the result.
            numbers = torch.arange(rows.shape[0], dtype=torch.int32, device=rows.device)[:, None]
            positions = numbers.where((numbers < self.offsets[-1]) | rows[:, :1].isnan(), -1)
        return _combine(rows, positions, self.offsets, bias, weights)

    def grad_weights(self, gradient: Tensor, dots: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the gradient of the routing weights, from the partial dot products of `differentiate`.

        If the second projection has a `bias`, its dot product with the output's `gradient` is added.
        """
        return _sum_dots(dots, self.positions, self.offsets, bias, gradient)


def route(topk_ids: Tensor, experts: int) -> Routing:
    return Routing(*_sort_slots(topk_ids, experts))


@native_op()
def _sort_slots(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shapes = (num_experts,), (topk_ids.numel(),), (topk_ids.numel(),), topk_ids.shape
    offsets, slots, tokens, positions = (topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
    return offsets, slots, tokens, positions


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
