"""The ops on padded routing buffers: their schemas, and the outputs that they have under tracing."""

import torch
from torch import Tensor

from .._library import native_op
from .._scale_layout import round_up


@native_op()
def moe_align(
    topk_ids: Tensor, num_experts: int, block_m: int = 128, bpc: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    rows = round_up(topk_ids.numel() + num_experts * (block_m * bpc - 1), block_m * bpc)
    slots, experts, used = (
        topk_ids.new_empty(size, dtype=torch.int32) for size in (rows, rows // block_m, 1)
    )
    return slots, experts, used


@native_op()
def _unsort_slots(
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    block_m: int,
) -> Tensor:
    return sorted_token_ids.new_empty(topk_weights.shape)
