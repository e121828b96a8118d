"""`grouped_experts`, behind the interface that later versions of Prime-RL call."""

import sys

import torch
from torch import Tensor

from . import _checks, _native
from ._activations import ClampedSwiGLU, checked_limit
from ._checks import (
    autocast_input,
    check_dtype,
    check_flag,
    check_int,
    check_like,
    check_tensor,
    checked_weight,
)
from ._layer import check_projections, grouped_experts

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
    """The experts on rows `x [M, K]` that are sorted by expert, forward and backward.

    The activation is `silu(min(gate, swiglu_limit)) * clamp(up, -swiglu_limit, swiglu_limit)`. With no
    `up_proj`, `gate_proj` is `[E, 2I, K]`, the gate's rows first. `fp8` runs MXFP8.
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
    recipe = "mxfp8" if fp8 else "bf16"
    return grouped_experts(x, gate_up, down_proj, offs, recipe=recipe, activation=activation)


def unsupported_shape_reason(hidden: int, intermediate: int, fp8: bool = False) -> str | None:
    """Why a layer of these widths cannot run, or None. It is the same with `fp8`."""
    return _checks.unsupported_shape_reason(hidden, intermediate)


def set_num_sms(count: int | None) -> None:
    """Caps the multiprocessors that the wide GEMMs take, for this process. None lifts the cap."""
    if count is not None:
        check_int("count", count)
        if count < _LEAST_SMS:
            raise ValueError(f"count must be None or at least {_LEAST_SMS}, but got {count}")
        count = min(count, sys.maxsize)
    _native.cap_multiprocessors(count)
