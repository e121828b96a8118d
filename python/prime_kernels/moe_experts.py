"""`grouped_experts` behind the interface of the kernel that Prime-RL loads by the name "moe_experts"."""

import sys

import torch
from torch import Tensor

from . import _native
from ._runtime import checks
from ._runtime.checks import (
    autocast_input,
    check_dtype,
    check_flag,
    check_int,
    check_like,
    check_tensor,
    checked_weight,
)
from .activations import ClampedSwiGLU, checked_limit
from .layers.experts import grouped_experts
from .layers.weights import check_projections

__all__ = ["TOKEN_GROUP_ALIGNMENT", "moe_experts", "set_num_sms", "unsupported_shape_reason"]

TOKEN_GROUP_ALIGNMENT = 8
"""The multiple to which callers pad each expert's rows. Our kernels accept any number of rows."""
# Hopper's persistent GEMM runs in clusters of two thread blocks, so it needs at least two SMs.
_LEAST_SMS = 2


def moe_experts(
    x: Tensor,
    gate_proj: Tensor,
    up_proj: Tensor | None,
    down_proj: Tensor,
    num_tokens_per_expert: Tensor,
    swiglu_limit: float,
    fp8: bool = False,
) -> Tensor:
    """Runs SwiGLU experts on rows that are already sorted by expert.

    This is `grouped_experts` with the activation `ClampedSwiGLU(swiglu_limit)`, and with row counts in place
    of offsets. `K` and `I` are multiples of 32.

    Args:
        x: the rows, `[M, K]` in BF16.
        gate_proj, up_proj: the gate and up weights, each `[E, I, K]` in BF16. If `up_proj` is None,
            `gate_proj` holds both as `[E, 2I, K]`, with the gate's rows first.
        down_proj: the down weights, `[E, K, I]` in BF16.
        num_tokens_per_expert: the number of rows of each expert, `[E]` in int32 or int64, on the device of
            `x`. Rows past their total are padding, and give zeros.
        swiglu_limit: the `limit` in `silu(min(gate, limit)) * clamp(up, -limit, limit)`. It must be positive,
            and infinity turns the clamps off.
        fp8: if True, the recipe is "fp8_block" instead of "bf16".

    Returns:
        `[M, K]` in BF16, which is differentiable in `x` and the weights.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value. Counts that are
            negative or add up to more than `M` raise only on the CPU. On a GPU, they make the output NaN.

    Example:
        >>> x, gate_up, down = (torch.randn(s).bfloat16() for s in ((5, 64), (2, 64, 64), (2, 64, 32)))
        >>> moe_experts.moe_experts(x, gate_up, None, down, torch.tensor([2, 3]), 7.0).shape
        torch.Size([5, 64])
    """
    check_flag("fp8", fp8)
    activation = ClampedSwiGLU(checked_limit("swiglu_limit", swiglu_limit))
    x, up_proj = autocast_input(x), autocast_input(up_proj)
    check_tensor("x", x, torch.bfloat16, ("M", "K"))
    gate_proj = checked_weight("gate_proj", gate_proj, ("E", "N", "K"))
    down_proj = checked_weight("down_proj", down_proj, ("E", "N", "K"))
    if up_proj is not None:
        check_like("up_proj", up_proj, torch.bfloat16, gate_proj.shape, x)
    (experts, rows, width), counts = gate_proj.shape, num_tokens_per_expert
    first = experts, rows if up_proj is None else 2 * rows, width
    check_projections(x, ("gate_proj", first), ("down_proj", down_proj.shape), "swiglu")
    check_dtype("num_tokens_per_expert", counts, torch.int32, torch.int64)
    check_like("num_tokens_per_expert", counts, counts.dtype, (experts,), x)
    # The clamps keep a wrong count from overflowing into an offset that looks valid.
    offs = counts.clamp(-1, 2**31 - 1).cumsum(0).clamp(max=2**31 - 1).int()
    gate_up = gate_proj if up_proj is None else (gate_proj, up_proj)
    recipe = "fp8_block" if fp8 else "bf16"
    try:
        return grouped_experts(x, gate_up, down_proj, offs, recipe=recipe, activation=activation)
    except ValueError as error:
        # The CPU's ops check the offsets, which the caller never saw.
        if not str(error).startswith("offsets "):
            raise
        raise ValueError(
            f"num_tokens_per_expert must hold no negative count, and add up to at most the {len(x)} rows of "
            f"x, but got counts from {int(counts.min())} to {int(counts.max())}, {int(counts.sum())} in all"
        ) from None


def unsupported_shape_reason(hidden: int, intermediate: int, fp8: bool = False) -> str | None:
    """Says whether `moe_experts` can run a layer of these widths.

    Args:
        hidden, intermediate: the model's width `K`, and the width `I` inside an expert.
        fp8: ignored, since both recipes accept the same widths.

    Returns:
        None if the widths are supported, or else a sentence that says why they are not.

    Example:
        >>> moe_experts.unsupported_shape_reason(2048, 768) is None
        True
    """
    return checks.unsupported_shape_reason(hidden, intermediate)


def set_num_sms(count: int | None) -> None:
    """Limits how many SMs the persistent wide GEMMs occupy, for the whole process.

    The wide GEMMs are the kernels for many rows an expert, which training uses. A limit leaves SMs free for
    other kernels, such as NCCL's, and changes no bit of any result.

    Args:
        count: the most SMs to occupy, at least 2. None removes the limit.

    Raises:
        ValueError, TypeError: `count` is below 2, or is neither an int nor None.

    Example:
        >>> moe_experts.set_num_sms(None)
    """
    if count is not None:
        check_int("count", count)
        if count < _LEAST_SMS:
            raise ValueError(f"count must be None or at least {_LEAST_SMS}, but got {count}")
        count = min(count, sys.maxsize)
    _native.cap_multiprocessors(count)
