"""The padded routing buffers and the swizzled scales that Prime-RL hands to the layer."""

import torch
from torch import Tensor

from .._runtime.checks import check_dtype, check_int, check_is_tensor, wrong_shape
from .._runtime.library import native_op, opaque_op
from ..formats import MXFP8, scale_layout
from ..formats.scale_layout import round_up

BLOCK_M = 128
MXFP8_SCALE_BLOCK = MXFP8.block[1]


def moe_align(
    topk_ids: Tensor, num_experts: int, block_m: int = BLOCK_M, bpc: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Lists the slots `t * top_k + j` expert by expert, each padded with -1 to a multiple of `block_m * bpc`.

    Args:
        topk_ids: `[T, top_k]`, each below `num_experts`.

    Returns:
        That list, the expert of each `block_m` entries, and the padded total.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> flash_moe.moe_align(torch.tensor([[1], [0], [1]], dtype=torch.int32), 2, block_m=2)[0].tolist()
        [1, -1, 0, 2, -1, -1]
    """
    check_is_tensor("topk_ids", topk_ids)
    for name, value in (("num_experts", num_experts), ("block_m", block_m), ("bpc", bpc)):
        check_int(name, value)
    return _moe_align(topk_ids, num_experts, block_m, bpc)


def pack_scales_blocked(scales: Tensor) -> Tensor:
    """Swizzles row-major E8M0 scales `[..., N, K/32]`, and pads them with zeros.

    Returns:
        `[..., up(N, 128) * up(K/32, 4)]`, where `up` rounds up to a multiple.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

    Example:
        >>> flash_moe.pack_scales_blocked(torch.zeros(2, 8, 2, dtype=torch.uint8)).shape
        torch.Size([2, 512])
    """
    check_dtype("scales", scales, MXFP8.scale_dtype, torch.uint8)
    if scales.ndim < 2:
        raise wrong_shape("scales", scales.shape, "have shape [..., N, K/32]")
    return _swizzle_scales(scales, scales.shape[-2]).flatten(-2)


# Inductor cannot compile a kernel that reads E8M0.
@opaque_op()
def _swizzle_scales(scales: Tensor, least_rows: int) -> Tensor:
    """In the shape of the padded matrix."""
    return scale_layout.swizzle(scales, least_rows).view(MXFP8.scale_dtype)


@native_op(name="moe_align")
def _moe_align(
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
