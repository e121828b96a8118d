"""The quantized copies of the weights, which a step writes."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import fp8
from .._frozen import QuantizedExperts, quantize_experts

KINDS = (None, "fp8", "mxfp8")

# A step's scale is fixed before its weights are known. With the usual betas a weight moves by at most 7.3
# times the rate, and E4M3 loses little to a range that is twice too large.
_MOST_RATES = 10
_SCALE_PER_RANGE = 2 / torch.finfo(torch.float8_e4m3fn).max
_LEAST_RANGE = 1e-30


class FP8Copy(NamedTuple):
    """E4M3 `data` times `scale` is the weight, whose largest magnitude is `amax`."""

    data: Tensor
    scale: Tensor
    amax: Tensor


Copy = FP8Copy | QuantizedExperts


def make_copy(weight: Tensor, kind: str) -> Copy:
    if kind == "mxfp8":
        return quantize_experts(weight.bfloat16().reshape(-1, *weight.shape[-2:]), kind, forward_only=True)
    amax = fp8.cast(weight, torch.float8_e4m3fn, return_amax=True)[1]
    scale = (amax + _LEAST_RANGE) * _SCALE_PER_RANGE
    return FP8Copy(fp8.cast(weight, torch.float8_e4m3fn, scale=1 / scale), scale, amax)


def parts_of(copy: Copy) -> tuple[Tensor, ...]:
    """The codes, the scales, and FP8's amax."""
    return copy if isinstance(copy, FP8Copy) else (copy.get_buffer("codes"), copy.get_buffer("block_scales"))


def prepare_scales(scales: list[Tensor], amaxes: list[Tensor], rate: Tensor | float) -> None:
    """Sets FP8's scales for the coming step, and clears each amax."""
    torch._foreach_copy_(scales, amaxes)
    margin = rate * _MOST_RATES + _LEAST_RANGE
    # Given one tensor, torch would read it on the host.
    torch._foreach_add_(scales, [margin] * len(scales))  # type: ignore[list-item]
    torch._foreach_mul_(scales, _SCALE_PER_RANGE)
    torch._foreach_zero_(amaxes)
