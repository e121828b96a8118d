"""The optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._checks import check_choice, check_flag, check_number, check_weight_shape, wrong_shape
from . import _ops
from ._copies import KINDS, Copy, make_copy, parts_of, prepare_scales

Group = dict[str, Any]

_WEIGHT_DTYPES = torch.float32, torch.bfloat16, torch.float16
_MOMENTS = "exp_avg", "exp_avg_sq", "max_exp_avg_sq"


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with its arguments and its `state_dict`, in one pass over many tensors.

    Args:
        moment_dtype: FP32 or BF16.
        weight_copy: "fp8" or "mxfp8", to also write each parameter of two or more axes in that format. See
            `copy_of`.
        foreach, capturable, fused: accepted, and change nothing: every step is fused and can be captured.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        moment_dtype: torch.dtype = torch.float32,
        weight_copy: str | None = None,
    ) -> None:
        if differentiable:
            raise ValueError("differentiable must be False, as a step has no gradient, but got True")
        # Each with the version of the parameter that it stands for.
        self._copies: dict[Tensor, tuple[Copy, int]] = {}
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        super().__init__(
            params,
            defaults | {"maximize": maximize, "moment_dtype": moment_dtype, "weight_copy": weight_copy},
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_copies", {})

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            _check_group(self.param_groups[-1])
        except (TypeError, ValueError):
            self.param_groups.pop()
            raise

    def copy_of(self, param: Tensor) -> Copy:
        """An `FP8Copy`, or what `quantize_experts` gives for "mxfp8". Each step rewrites it in place."""
        groups = [group for group in self.param_groups if any(own is param for own in group["params"])]
        if not (kind := groups and _kind_of_copy(groups[0], param)):
            raise ValueError(
                "param must have two or more axes, in a group with a weight_copy, but got another"
            )
        return self._current_copy(param, kind)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Nothing changes until all has been checked.
        for group, batches in [(group, _checked_batches(group)) for group in self.param_groups]:
            for (device, _, kind), params in batches.items():
                self._update(group, params, device, kind)
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own_groups, loaded = self.param_groups, []
        with self.register_load_state_dict_pre_hook(lambda _, state: loaded.append(state)):
            super().load_state_dict(state_dict)
        for group, own, saved in zip(self.param_groups, own_groups, loaded[0]["param_groups"], strict=True):
            # Torch's own AdamW saves none of our options.
            group.update(own | group)
            for param, key in zip(group["params"], saved["params"], strict=True):
                # Torch has cast each to its parameter's dtype.
                for name, value in loaded[0]["state"].get(key, {}).items():
                    dtype = group["moment_dtype"] if name in _MOMENTS else torch.float32
                    self.state[param][name] = torch.as_tensor(value).to(param.device, dtype, copy=True)

    def _update(self, group: Group, params: list[Tensor], device: torch.device, kind: str | None) -> None:
        names = _MOMENTS[: 2 + group["amsgrad"]]
        states = [self.state[param] for param in params]
        for param, state in zip(params, states, strict=True):
            if "step" not in state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
            for name in names:
                if name not in state:
                    state[name] = torch.zeros_like(param, dtype=group["moment_dtype"])
        moments = [[_local(state[name]) for state in states] if name in names else [] for name in _MOMENTS]
        steps = [state["step"] for state in states]

        rate = group["lr"]
        rate_tensor = rate.float().reshape(()) if isinstance(rate, Tensor) and rate.device == device else None
        rate = float(rate) if rate_tensor is None else 0.0
        copies = [self._current_copy(param, kind) for param in params] if kind else []
        parts = [parts_of(copy) for copy in copies]
        codes, scales, amaxes = ([own[i] for own in parts if i < len(own)] for i in range(3))
        if amaxes:
            prepare_scales(scales, amaxes, rate if rate_tensor is None else rate_tensor)

        torch._foreach_add_(steps, 1)
        tensors = [_local(param) for param in params], [_local(param.grad) for param in params]
        options = *map(float, group["betas"]), group["eps"], group["weight_decay"], group["maximize"]
        _ops.adamw_step(*tensors, *moments, steps, codes, scales, amaxes, rate_tensor, rate, *options)
        # The op has done so for all but a DTensor.
        torch.autograd.graph.increment_version(params)
        for param, copy in zip(params, copies, strict=False):
            self._copies[param] = copy, param._version

    def _current_copy(self, param: Tensor, kind: str) -> Copy:
        """Catches up if something other than a step has written the parameter."""
        copy, version = self._copies.get(param, (None, None))
        if copy is None or version != param._version:
            fresh = make_copy(_local(param.detach()), kind)
            if copy is None or type(copy) is not type(fresh):
                copy = fresh
            else:
                torch._foreach_copy_(list(parts_of(copy)), list(parts_of(fresh)))
            self._copies[param] = copy, param._version
        return copy


def _local(tensor: Any) -> Tensor:
    """A DTensor's shard."""
    return getattr(tensor, "_local_tensor", tensor)


def _kind_of_copy(group: Group, param: Tensor) -> str | None:
    return group["weight_copy"] if param.ndim > 1 else None


def _check_options(group: Group) -> None:
    if isinstance(rate := group["lr"], Tensor) and rate.numel() != 1:
        raise wrong_shape("lr", rate.shape, "have one value")
    for name in ("eps", "weight_decay") if isinstance(rate, Tensor) else ("lr", "eps", "weight_decay"):
        check_number(name, group[name])
        if not 0 <= group[name] < float("inf"):
            raise ValueError(f"{name} must be finite and not negative, but got {group[name]}")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers, at least 0 and under 1, but got {group['betas']}")
    check_flag("amsgrad", group["amsgrad"])
    check_flag("maximize", group["maximize"])
    check_choice("moment_dtype", group["moment_dtype"], (torch.float32, torch.bfloat16))
    check_choice("weight_copy", group["weight_copy"], KINDS)


def _check_group(group: Group) -> None:
    _check_options(group)
    for param in group["params"]:
        if _kind_of_copy(group, param) == "mxfp8":
            name, shape = "each parameter with an MXFP8 copy", _local(param).shape
            if len(shape) > 3:
                raise wrong_shape(name, shape, "have shape [N, K] or [E, N, K]")
            check_weight_shape(name, shape, ("E", "N", "K")[-len(shape) :])


def _checked_batches(group: Group) -> dict[tuple[torch.device, torch.dtype, str | None], list[Tensor]]:
    """The parameters that have a gradient, by what one launch must have in common."""
    _check_options(group)
    batches = defaultdict(list)
    for param in group["params"]:
        if (gradient := param.grad) is None:
            continue
        if (
            param.dtype not in _WEIGHT_DTYPES
            or gradient.dtype != param.dtype
            or gradient.layout != torch.strided
        ):
            raise TypeError(
                "params must be FP32, BF16 or FP16, with dense gradients of the same dtype, but got one of "
                f"{param.dtype} with a {gradient.layout} gradient of {gradient.dtype}"
            )
        placements = getattr(param, "placements", None), getattr(gradient, "placements", None)
        if placements[0] != placements[1]:
            raise ValueError(
                f"params must be placed as their gradients are, but got {placements[0]} and {placements[1]}"
            )
        batches[param.device, param.dtype, _kind_of_copy(group, param)].append(param)
    return batches
