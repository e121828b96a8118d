"""The quantized copies of the weights.

A step writes each copy as it updates the weight. If other code changes a weight, the copy catches up through
the fingerprints of formats/refresh.py.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._runtime.library import opaque_op
from .._runtime.torch_private import buffers_of, local_shard, version_of
from ..formats import MXFP8, QuantizedTensor
from ..formats.frozen import QuantizedExperts
from ..formats.refresh import finding_changes, new_fingerprints, refresh_weight, salt_of
from ..recipe import Recipe, for_rust

KINDS = (None, "fp8", "mxfp8")

# An FP8 copy's scale must be chosen before the step has computed the new weights. With betas of 0.9 and
# 0.999, a step moves a weight by at most 7.3 times the learning rate, which `_MOST_RATES` rounds up. For a
# margin, the scale covers twice the range `amax + _MOST_RATES * lr`, which costs E4M3 little precision.
_MOST_RATES = 10
_SCALE_PER_RANGE = 2 / torch.finfo(torch.float8_e4m3fn).max
# Keeps the scale positive when the weights and the learning rate are all zero.
_LEAST_RANGE = 1e-30
_MXFP8 = for_rust(Recipe("mxfp8"))


class FP8Copy(NamedTuple):
    """The FP8 copy of a parameter, as `AdamW.copy_of` returns it, for use with `fp8.matmul`.

    These are plain tensors, so nothing checks that they are current when they are read. Call `copy_of` again
    for each pass, in case something other than a step has changed the parameter.

    Attributes:
        data: the E4M3 codes, in the parameter's shape.
        scale: an FP32 scalar. `data * scale` is the parameter, up to rounding.
        amax: an FP32 scalar, the largest magnitude in the parameter.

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
    """A parameter's copy of one kind, with the fingerprint of the values that the copy was made from."""

    def __init__(self, param: Tensor, kind: str) -> None:
        self.param, self.kind = param, kind
        self._param_version = 0
        # A later step could not write tensors that were made under inference mode.
        with torch.inference_mode(False):
            self.fingerprint = new_fingerprints([shard := local_shard(param)])
            self.copy = _empty_copy(shard.detach(), kind)
            self._buffers: list[Any] = []
            self._parts = self.parts()
        if isinstance(self.copy, QuantizedExperts):
            self.copy.register_forward_hook(self._before_use)
            self.copy.register_state_dict_pre_hook(self._before_saving)

    def parts(self) -> tuple[Tensor, ...]:
        """Returns the copy's codes and scales, and for FP8 its amax.

        An MXFP8 copy's parts are views of its buffers. They are kept until the buffers are replaced, because
        making new views in each step would triple the step's host time.
        """
        if isinstance(self.copy, FP8Copy):
            return self.copy
        if torch.compiler.is_compiling():
            return self.copy.codes, self.copy.block_scales
        buffers = list(buffers_of(self.copy).values())
        if not (self._buffers and all(map(operator.is_, buffers, self._buffers))):
            with torch.inference_mode(False):
                self._buffers, self._parts = buffers, (self.copy.codes, self.copy.block_scales)
        return self._parts

    def shard(self) -> Tensor:
        """Returns this rank's shard of the parameter.

        A write to a DTensor does not bump the version counter of its local shard. So if the DTensor's own
        counter has moved, this also clears the fingerprint, which forces a refill.
        """
        shard = local_shard(self.param)
        if (
            shard is not self.param
            and not torch.compiler.is_compiling()
            and self._param_version != version_of(self.param)
        ):
            self._param_version = version_of(self.param)
            self.fingerprint.zero_()
        return shard

    def refresh_mxfp8(self, copies_scales: bool = False) -> list[Tensor]:
        """Refills the MXFP8 copy if it is stale. With `copies_scales`, returns a clone of its scales."""
        if (shard := self.shard()).numel() == 0 or self.parts()[0].device != shard.device:
            return []
        weights, flags = [shard[None] if shard.ndim == 2 else shard], (True, False, True, copies_scales)
        return refresh_weight(
            weights, list(self.parts()), [], self.fingerprint, [shard], None, _MXFP8, *flags
        )[1:]

    def _before_use(self, copy: QuantizedExperts, arguments: object, buffers: list[Tensor]) -> list[Tensor]:
        """The copy's forward hook, which runs when a layer asks the copy for its buffers.

        Under the compiler, the layer gets a clone of the scales, which orders its GEMM after the refill.
        """
        scales = self.refresh_mxfp8(copies_scales=torch.compiler.is_compiling())
        return [buffers[0], scales[0]] if scales else buffers

    def _before_saving(self, *_: object) -> None:
        self.refresh_mxfp8()


def refresh(watches: Sequence[Watch]) -> None:
    """Refills each copy whose parameter has changed since the copy was written."""
    for watch in watches:
        if watch.kind == "mxfp8":
            watch.refresh_mxfp8()
    for group in _by_device([watch for watch in watches if watch.kind == "fp8"]):
        codes, scales, amaxes = map(list, zip(*[watch.parts() for watch in group], strict=True))
        shards = [watch.shard() for watch in group]
        _refresh_fp8_copies(shards, [watch.fingerprint for watch in group], codes, scales, amaxes)


def mark_current(watches: Sequence[Watch]) -> None:
    """Updates the fingerprints of copies that a step has just written, so that they count as current."""
    for group in _by_device(watches):
        _mark_copies_current([watch.shard() for watch in group], [watch.fingerprint for watch in group])


def _by_device(watches: Sequence[Watch]) -> list[list[Watch]]:
    """Groups copies by device. Leaves out any copy whose parameter has since moved to another device."""
    groups: dict[torch.device, list[Watch]] = {}
    for watch in watches:
        if watch.fingerprint.device == watch.param.device:
            groups.setdefault(watch.param.device, []).append(watch)
    return list(groups.values())


@opaque_op(fake=lambda *_: None, mutates=("fingerprints", "codes", "scales", "amaxes"))
def _refresh_fp8_copies(
    params: list[Tensor],
    fingerprints: list[Tensor],
    codes: list[Tensor],
    scales: list[Tensor],
    amaxes: list[Tensor],
) -> None:
    with finding_changes(params, list(map(salt_of, params)), fingerprints) as (_, changed):
        copies = list(zip(params, codes, scales, amaxes, strict=True))
        _native.recast_fp8_copies(changed, copies, _LEAST_RANGE, _SCALE_PER_RANGE)


@opaque_op(fake=lambda *_: None, mutates=("fingerprints",))
def _mark_copies_current(params: list[Tensor], fingerprints: list[Tensor]) -> None:
    with finding_changes(params, list(map(salt_of, params)), fingerprints):
        pass


def _empty_copy(weight: Tensor, kind: str) -> Copy:
    if kind == "mxfp8":
        shapes = MXFP8.weight_shapes(weight.shape[:-2].numel(), *weight.shape[-2:])
        return QuantizedExperts(QuantizedTensor(MXFP8, *MXFP8.empty(weight, shapes)))
    scale, amax = (weight.new_empty((), dtype=torch.float32) for _ in range(2))
    return FP8Copy(weight.new_empty(weight.shape, dtype=torch.float8_e4m3fn), scale, amax)


def prepare_scales(scales: list[Tensor], amaxes: list[Tensor], rate: Tensor | float) -> None:
    """Sets the FP8 copies' scales for the coming step, and clears each amax for the kernel to raise."""
    torch._foreach_copy_(scales, amaxes)
    margin = rate * _MOST_RATES + _LEAST_RANGE
    # Pass a list. Given a single tensor, torch would read its value on the host, which waits for the GPU.
    torch._foreach_add_(scales, [margin] * len(scales))  # type: ignore[list-item]
    torch._foreach_mul_(scales, _SCALE_PER_RANGE)
    torch._foreach_zero_(amaxes)
