"""The layer's first stage: which routed row each of a token's choices becomes."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._library import native_op


class Routing(NamedTuple):
    """Slot `t * top_k + j` is choice `j` of token `t`. The routed rows are the slots, sorted by expert.

    Rows that come sorted have only their offsets.
    """

    offsets: Tensor
    # Each routed row's slot and token; -1 past the last expert's rows.
    slots: Tensor | None = None
    tokens: Tensor | None = None
    # Each slot's row, `[T, top_k]`; negative if it has none.
    positions: Tensor | None = None


def route(topk_ids: Tensor, experts: int) -> Routing:
    return Routing(*_sort_slots(topk_ids, experts))


@native_op()
def _sort_slots(topk_ids: Tensor, num_experts: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    shapes = (num_experts,), (topk_ids.numel(),), (topk_ids.numel(),), topk_ids.shape
    offsets, slots, tokens, positions = (topk_ids.new_empty(shape, dtype=torch.int32) for shape in shapes)
    return offsets, slots, tokens, positions
