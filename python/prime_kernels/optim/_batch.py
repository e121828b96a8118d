"""A batch holds the parameters that one call of `adamw_step`, or of torch's `adamw`, updates.

Making a batch checks its tensors. Nothing changes until the batch is run.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from .._runtime.torch_private import local_shard
from . import _ops
from ._copies import Watch, prepare_scales
from ._group import KERNEL_DTYPES

MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
# The difference between the seeds with which neighbouring parameters are rounded stochastically. It is odd,
# so no two parameters get the same 32-bit seed.
_SEED_STRIDE = 0x9E3779B9


class Entry(NamedTuple):
    """One parameter of a batch, with everything that its update reads and writes."""

    param: Tensor
    # The parameter's index among all of the optimizer's parameters.
    position: int
    gradient: Tensor
    state: dict[str, Tensor]
    # The parameter's quantized copy, if it has one.
    watch: Watch | None


def takes_kernel(group: Any, param: Tensor) -> bool:
    """Returns whether our kernel updates `param`. If not, torch's implementation does."""
    return param.dtype in KERNEL_DTYPES and not group["differentiable"]


def checked_gradient(param: Any, gradient: Any) -> Tensor:
    """Checks a gradient, and returns it with the parameter's placements, in the parameter's dtype or FP32."""
    if gradient.layout != torch.strided:
        raise TypeError(f"params must have dense gradients, but got a {gradient.layout} one")
    if not param.is_contiguous() and any(
        size > 1 and stride == 0 for size, stride in zip(param.shape, param.stride(), strict=True)
    ):
        raise ValueError(
            "params must have their own memory for each value, but got an expanded tensor: clone it first"
        )
    placements = getattr(param, "placements", None), getattr(gradient, "placements", None)
    if placements[0] != placements[1]:
        if None in placements:
            raise TypeError(
                f"params must be DTensors if their gradients are, "
                f"but got a {type(param).__name__} with a {type(gradient).__name__}"
            )
        gradient = gradient.redistribute(param.device_mesh, param.placements)
    if gradient.dtype != param.dtype:
        gradient = gradient.to(torch.float32 if param.dtype in KERNEL_DTYPES else param.dtype)
    return gradient


def whole_state(group: Any, param: Tensor, old: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a copy of the state `old`, with missing tensors as zeros and the moments in the right dtype."""
    state, is_ours = dict(old), takes_kernel(group, param)
    if "step" not in state:
        on_device = is_ours or group["capturable"]
        state["step"] = torch.zeros((), dtype=torch.float32, device=param.device if on_device else "cpu")
    dtype = group["moment_dtype"] if is_ours else param.dtype
    for name in MOMENTS[: 2 + bool(group["amsgrad"])]:
        if name not in state:
            state[name] = torch.zeros_like(param, dtype=dtype)
        elif state[name].dtype != dtype:
            state[name] = state[name].to(dtype)
    return state


class Batch:
    """Parameters that share a group, a device, a dtype, a gradient dtype and a kind of quantized copy."""

    def __init__(self, group: Any, entries: list[Entry]) -> None:
        self.group, self.entries = group, entries
        self.is_ours = takes_kernel(group, entries[0].param)
        names = MOMENTS[: 2 + bool(group["amsgrad"])]
        # The lists of tensors, in the order of the arguments of `adamw_step`.
        self.lists = [
            [entry.param for entry in entries],
            [entry.gradient for entry in entries],
            *([entry.state[name] for entry in entries] if name in names else [] for name in MOMENTS),
            [entry.state["step"] for entry in entries],
        ]
        if self.is_ours:
            parts = [entry.watch.parts() for entry in entries if entry.watch]
            self.lists = [[local_shard(tensor) for tensor in tensors] for tensors in self.lists]
            # Append the copies' codes, scales and amaxes. An MXFP8 copy has no amax.
            self.lists += [[copy[index] for copy in parts if index < len(copy)] for index in range(3)]
            _ops.check_adamw_step(self.lists)

    def run(self) -> None:
        if self.is_ours:
            self._run_kernel()
        else:
            self._run_torchs()

    def _run_kernel(self) -> None:
        group, (*_, steps, _, scales, amaxes) = self.group, self.lists
        rate = group["lr"]
        # If `lr` is a tensor on the parameters' device, the kernel reads it there, with no host sync.
        is_beside = isinstance(rate, Tensor) and rate.device == steps[0].device
        rate_tensor, rate = (rate.float().reshape(()), 0.0) if is_beside else (None, float(rate))
        if amaxes:
            prepare_scales(scales, amaxes, rate if rate_tensor is None else rate_tensor)
        torch._foreach_add_(steps, 1)
        numbers = map(float, (*group["betas"], group["eps"], group["weight_decay"]))
        seeds = None
        if group["stochastic_rounding"] and torch.bfloat16 in (
            self.entries[0].param.dtype,
            group["moment_dtype"],
        ):
            seed = group["seed"] ^ group["seed"] >> 32
            seeds = [(seed + entry.position * _SEED_STRIDE) % 2**32 for entry in self.entries]
        _ops.adamw_step(*self.lists, rate_tensor, rate, *numbers, bool(group["maximize"]), seeds)
        # The op has bumped the version counters of the local shards, but a DTensor has a separate counter.
        torch.autograd.graph.increment_version([entry.param for entry in self.entries])

    def _run_torchs(self) -> None:
        names = "lr", "eps", "weight_decay", "amsgrad", "maximize", "capturable", "differentiable"
        (beta1, beta2), options = self.group["betas"], {name: self.group[name] for name in names}
        is_complex = self.entries[0].param.is_complex()
        params, gradients, means, squares, max_squares, steps = self.lists
        with torch.set_grad_enabled(options["differentiable"]):
            adamw(
                params,
                gradients,
                means,
                squares,
                max_squares,
                steps,
                has_complex=is_complex,
                beta1=beta1,
                beta2=beta2,
                **options,
            )
