"""Builds the padded routing buffers and the swizzled scales that the functions of `flash_moe` take."""

import torch
from torch import Tensor

from .._runtime.checks import check_dtype, check_int, check_is_tensor, wrong_shape
from .._runtime.library import native_op, opaque_op
from ..formats import MXFP8, scale_layout
from ..formats.scale_layout import round_up

BLOCK_M = 128
"""The default of `block_m`: how many entries of the sorted list share one entry of `expert_ids`."""
MXFP8_SCALE_BLOCK = MXFP8.block[1]
"""How many MXFP8 values share one scale."""


def moe_align(
    topk_ids: Tensor, num_experts: int, block_m: int = BLOCK_M, bpc: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts the routing by expert, into the padded buffers that `fused_moe_bf16` and `fused_moe_mxfp8` take.

    Choice `j` of token `t` is called slot `t * top_k + j`. The sorted list has the slots of expert 0 in
    rising order, then those of expert 1, and so on. Each expert's part is padded with -1 to a multiple of
    `P = block_m * bpc` entries.

    Args:
        topk_ids: each token's experts, `[T, top_k]` in int32 or int64. An id of -1 or `num_experts` means no
            expert, and its slot is left out.
        num_experts: the number of experts, `E`, from 1 to 1024.
        block_m: how many entries of the list share one entry of `expert_ids`.
        bpc: each expert's part is a multiple of this many blocks of `block_m` entries. `P` may be at most
            65536.

    Returns:
        Three int32 tensors, `(sorted_token_ids, expert_ids, num_tokens_post_padded)`. The first is the list,
        filled up with -1 to a length of `T * top_k + E * (P - 1)`, rounded up to a multiple of `P`. The
        second has the expert of each `block_m` entries, or `E - 1` past the last expert's part. The third has
        shape `[1]`, and holds the total length of the experts' padded parts.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. An id that is out of
            range raises only on the CPU. On a GPU, it sets `num_tokens_post_padded` to -1, and the fused
            layer then gives NaN for every token.

    Example:
        >>> flash_moe.moe_align(torch.tensor([[1], [0], [1]], dtype=torch.int32), 2, block_m=2)[0].tolist()
        [1, -1, 0, 2, -1, -1]
    """
    check_is_tensor("topk_ids", topk_ids)
    for name, value in (("num_experts", num_experts), ("block_m", block_m), ("bpc", bpc)):
        check_int(name, value)
    return _moe_align(topk_ids, num_experts, block_m, bpc)


def pack_scales_blocked(scales: Tensor) -> Tensor:
    """Rearranges the row-major scales of MXFP8 weights into the swizzled layout that the GEMMs read.

    That layout has tiles of 128 rows by 4 scales, which are padded with zeros. docs/numerics.md defines it.

    Args:
        scales: `[..., N, K/32]`, in `float8_e8m0fnu` or as uint8.

    Returns:
        `[..., up(N, 128) * up(K/32, 4)]` in `float8_e8m0fnu`, where `up(x, m)` rounds `x` up to a multiple of
        `m`.

    Raises:
        ValueError, TypeError: `scales` has fewer than two axes, or the wrong dtype.

    Example:
        >>> flash_moe.pack_scales_blocked(torch.zeros(2, 8, 2, dtype=torch.uint8)).shape
        torch.Size([2, 512])
    """
    check_dtype("scales", scales, MXFP8.scale_dtype, torch.uint8)
    if scales.ndim < 2:
        raise wrong_shape("scales", scales.shape, "have shape [..., N, K/32]")
    return _swizzle_scales(scales, scales.shape[-2]).flatten(-2)


# This is an opaque op because Inductor cannot compile a kernel that reads E8M0.
@opaque_op()
def _swizzle_scales(scales: Tensor, least_rows: int) -> Tensor:
    """Returns the swizzled scales in the shape of the padded matrix, which has at least `least_rows` rows."""
    return scale_layout.swizzle(scales, least_rows).view(MXFP8.scale_dtype)


@native_op(name="moe_align")
def _moe_align(
    topk_ids: Tensor, num_experts: int, block_m: int = 128, bpc: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    rows = round_up(topk_ids.numel() + num_experts * (block_m * bpc - 1), block_m * bpc)
    slots, experts, padded_total = (
        topk_ids.new_empty(size, dtype=torch.int32) for size in (rows, rows // block_m, 1)
    )
    return slots, experts, padded_total


@native_op()
def _unsort_slots(
    sorted_token_ids: Tensor,
    expert_ids: Tensor,
    num_tokens_post_padded: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    block_m: int,
) -> Tensor:
    """Inverts `moe_align`, and returns each slot's expert as `[T, top_k]`."""
    return sorted_token_ids.new_empty(topk_weights.shape)
