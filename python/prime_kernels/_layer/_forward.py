"""The layer's forward pass, on operands that are already quantized."""

from typing import NamedTuple

from torch import Tensor

from . import _ops
from ._recipe import Parts, Recipe, transposed


class Routing(NamedTuple):
    """Slot `t * top_k + j` is choice `j` of token `t`. The routed rows are the slots, sorted by expert."""

    offsets: Tensor
    # For each routed row; -1 past the last expert's.
    slots: Tensor
    tokens: Tensor
    # Each slot's row, `[T, top_k]`; negative if it has none.
    positions: Tensor


def route(topk_ids: Tensor, experts: int) -> Routing:
    return Routing(*_ops._sort_slots(topk_ids, experts))


def forward(
    recipe: Recipe,
    activation: str,
    routing: Routing,
    x: Parts,
    gate_up: Parts,
    down: Parts,
    topk_weights: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    training: bool = False,
) -> tuple[Tensor, Parts, Parts]:
    """The output. In training also the hidden values, and any quantized activations for the backward."""
    offsets, exact = routing.offsets, recipe.exact
    activated, *hidden = _ops._gather_activate(
        list(x), transposed(gate_up), offsets, routing.tokens, gate_up_bias, activation, exact, training
    )
    used = recipe.quantize_rows(activated, offsets)
    # Each large tensor is freed before the next is made.
    del activated
    rows = _ops._multiply(list(used), transposed(down), offsets, exact)
    if not (training and recipe.saves_packed and len(used) > 1):
        used = ()
    return _ops._combine(rows, routing.positions, offsets, down_bias, topk_weights), hidden, used
