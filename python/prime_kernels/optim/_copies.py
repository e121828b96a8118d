"""The quantized copies of the weights, which a step writes."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import fp8
from .._runtime.torch_private import buffers_of, local_shard, version_of
from ..formats import MXFP8, QuantizedTensor
from ..formats.frozen import QuantizedExperts, quantize_experts

KINDS = (None, "fp8", "mxfp8")

# A step's scale is fixed before its weights are known. With the usual betas a weight moves by at most 7.3
# times the rate, and E4M3 loses little to a range that is twice too large.
_MOST_RATES = 10
_SCALE_PER_RANGE = 2 / torch.finfo(torch.float8_e4m3fn).max
_LEAST_RANGE = 1e-30


class FP8Copy(NamedTuple):
    """E4M3 `data` times `scale` is the weight, whose largest magnitude is `amax`.

    Example:
        >>> weight = torch.ones(8, 32, requires_grad=True)
        >>> optim.AdamW([weight], weight_copy="fp8").copy_of(weight).amax
        tensor(1.)
    """

    data: Tensor
    scale: Tensor
    amax: Tensor


Copy = FP8Copy | QuantizedExperts


class Watch:
    """Knows whether a parameter has been written since its copy of one kind was."""

    def __init__(self, param: Tensor, kind: str) -> None:
        self.param, self.kind = param, kind
        self._buffers: list[Any] = []
        self._parts: tuple[Tensor, ...] = ()
        self.mark_current()

    def new_copy(self) -> Copy:
        copy = _make_copy(local_shard(self.param).detach(), self.kind)
        if isinstance(copy, QuantizedExperts):
            copy.register_forward_pre_hook(self._before_use)
            copy.register_state_dict_pre_hook(self._before_use)
        return copy

    def parts_of(self, copy: Copy) -> tuple[Tensor, ...]:
        """`_parts_of`, kept while the buffers stay: its views would triple a step's host time."""
        if isinstance(copy, FP8Copy) or torch.compiler.is_compiling():
            return _parts_of(copy)
        buffers = list(buffers_of(copy).values())
        if not (self._buffers and all(map(operator.is_, buffers, self._buffers))):
            self._buffers, self._parts = buffers, _parts_of(copy)
        return self._parts

    def catch_up(self, copy: Copy, distrusts_shards: bool = False) -> None:
        # Nothing counts a write to the shard of a detached DTensor, as `dcp.load` makes into a `state_dict`.
        if (distrusts_shards and local_shard(self.param) is not self.param) or self.seen != self._stamp():
            fresh = _make_copy(local_shard(self.param).detach(), self.kind)
            torch._foreach_copy_(list(_parts_of(copy)), list(_parts_of(fresh)))
            self.mark_current()

    def mark_current(self) -> None:
        self.seen = self._stamp()

    def _stamp(self) -> tuple[int, ...]:
        # A DTensor and its shard count their writes apart, and assigning to `.data` counts in neither.
        shard = local_shard(self.param)
        return version_of(self.param), version_of(shard), shard.data_ptr()

    def _before_use(self, copy: QuantizedExperts, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self.catch_up(copy)


def _make_copy(weight: Tensor, kind: str) -> Copy:
    if kind == "mxfp8" and weight.numel() == 0:
        shapes = MXFP8.weight_shapes(weight.shape[:-2].numel(), *weight.shape[-2:])
        return QuantizedExperts(QuantizedTensor(MXFP8, *MXFP8.empty(weight, shapes)))
    if kind == "mxfp8":
        return quantize_experts(weight.bfloat16().reshape(-1, *weight.shape[-2:]), kind, forward_only=True)
    amax = fp8.cast(weight, torch.float8_e4m3fn, return_amax=True)[1]
    scale = (amax + _LEAST_RANGE) * _SCALE_PER_RANGE
    return FP8Copy(fp8.cast(weight, torch.float8_e4m3fn, scale=1 / scale), scale, amax)


def _parts_of(copy: Copy) -> tuple[Tensor, ...]:
    """The codes, the scales, and FP8's amax."""
    return copy if isinstance(copy, FP8Copy) else (copy.codes, copy.block_scales)


def prepare_scales(scales: list[Tensor], amaxes: list[Tensor], rate: Tensor | float) -> None:
    """Sets FP8's scales for the coming step, and clears each amax."""
    torch._foreach_copy_(scales, amaxes)
    margin = rate * _MOST_RATES + _LEAST_RANGE
    # Given one tensor, torch would read it on the host.
    torch._foreach_add_(scales, [margin] * len(scales))  # type: ignore[list-item]
    torch._foreach_mul_(scales, _SCALE_PER_RANGE)
    torch._foreach_zero_(amaxes)
