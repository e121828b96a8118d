"""The padded routing buffers."""

from torch import Tensor

from .._checks import check_int, check_is_tensor
from . import _ops

BLOCK_M = 128


def moe_align(
    topk_ids: Tensor, num_experts: int, block_m: int = BLOCK_M, bpc: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Lists the slots `t * top_k + j` expert by expert, each padded with -1 to a multiple of `block_m * bpc`.

    Returns that list, the expert of each `block_m` entries, and the padded total.
    """
    check_is_tensor("topk_ids", topk_ids)
    for name, value in (("num_experts", num_experts), ("block_m", block_m), ("bpc", bpc)):
        check_int(name, value)
    return _ops.moe_align(topk_ids, num_experts, block_m, bpc)
