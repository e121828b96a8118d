"""`grouped_experts`, behind the interface that later versions of Prime-RL call."""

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

# What callers pad each group to. We take any size.
TOKEN_GROUP_ALIGNMENT = 8
# A persistent kernel runs in clusters of this many.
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
    """Runs the experts on rows that are sorted by expert.

    Args:
        x: `[M, K]` in BF16.
        gate_proj, up_proj: each `[E, I, K]`. With no `up_proj`, `gate_proj` is `[E, 2I, K]`, the gate's rows
            first.
        down_proj: `[E, K, I]`.
        num_tokens_per_expert: `[E]` in int32 or int64.
        swiglu_limit: the activation is `silu(min(gate, limit)) * clamp(up, -limit, limit)`.
        fp8: runs the recipe "fp8_block" in place of BF16.

    Returns:
        `[M, K]`, which is differentiable in `x` and the weights.

    Raises:
        ValueError, TypeError: an argument has the wrong shape, dtype, device or value.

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
    # Clamped, so that a wrong count cannot wrap around to a right offset.
    offs = counts.clamp(-1, 2**31 - 1).cumsum(0).clamp(max=2**31 - 1).int()
    gate_up = gate_proj if up_proj is None else (gate_proj, up_proj)
    recipe = "fp8_block" if fp8 else "bf16"
    return grouped_experts(x, gate_up, down_proj, offs, recipe=recipe, activation=activation)


def unsupported_shape_reason(hidden: int, intermediate: int, fp8: bool = False) -> str | None:
    """Returns why a layer of these widths cannot run, or None. `fp8` changes nothing.

    Example:
        >>> moe_experts.unsupported_shape_reason(2048, 768) is None
        True
    """
    return checks.unsupported_shape_reason(hidden, intermediate)


def set_num_sms(count: int | None) -> None:
    """Caps the SMs that the wide GEMMs take, for this process. No bit of a result changes.

    Args:
        count: at least 2, or None to lift the cap. A smaller number raises `ValueError`.

    Example:
        >>> moe_experts.set_num_sms(None)
    """
    if count is not None:
        check_int("count", count)
        if count < _LEAST_SMS:
            raise ValueError(f"count must be None or at least {_LEAST_SMS}, but got {count}")
        count = min(count, sys.maxsize)
    _native.cap_multiprocessors(count)
