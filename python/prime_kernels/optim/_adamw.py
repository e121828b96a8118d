"""The optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from .._runtime.torch_private import local_shard
from ._batch import MOMENTS, Batch, Entry, checked_gradient, takes_kernel, whole_state
from ._copies import Copy, Watch, mark_current, refresh
from ._group import OWN_OPTIONS, Group, check_group, kind_of_copy

# In a `state_dict`: for each group, those of our own options that are not at their defaults.
_OPTIONS_KEY = "prime_options"


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW`, with its arguments and its `state_dict`, in one pass over many tensors.

    Args:
        moment_dtype: FP32 or BF16.
        weight_copy: "fp8" or "mxfp8", to also write each parameter of two or more axes in that format. See
            `copy_of`.
        stochastic_rounding: rounds BF16 weights and moments without bias, so that small updates add up. False
            rounds them to nearest.
        seed: for that rounding. Replicas of a parameter must have the same.
        foreach, capturable, fused: accepted, and change nothing: every step is fused and can be captured.

    Raises:
        ValueError, TypeError: an option has a wrong value, or does not suit a parameter.

    Example:
        >>> weight = torch.ones(4, requires_grad=True)
        >>> weight.sum().backward()
        >>> optim.AdamW([weight], lr=0.5, weight_decay=0).step()
        >>> round(weight[0].item(), 3)
        0.5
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
        stochastic_rounding: bool = True,
        seed: int = 0,
    ) -> None:
        if fused and differentiable:
            raise RuntimeError("fused must not be True when differentiable is, as in torch")
        # Every copy that was ever made, by parameter and kind: the user may hold it.
        self._copies: dict[Tensor, dict[str, Watch]] = {}
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
            "moment_dtype": moment_dtype,
            "weight_copy": weight_copy,
            "stochastic_rounding": stochastic_rounding,
            "seed": seed,
        }
        check_group(defaults | {"params": []}, reads_gpu=True)
        super().__init__(params, defaults)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "param_groups":
            # Under its own name, the compiler would take the list for one of plain dicts.
            self._traced_groups = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_copies", {})
        # What an earlier release saved lacks these.
        absent = {"foreach": None, "capturable": False, "fused": None, "decoupled_weight_decay": True}
        self.defaults = absent | OWN_OPTIONS | self.defaults
        groups: list[Any] = [Group(self.defaults | Group(group).copy()) for group in self.param_groups]
        self.param_groups = groups

    def add_param_group(self, param_group: Any) -> None:
        group: Any = Group(param_group) if isinstance(param_group, dict | Group) else None
        super().add_param_group(param_group if group is None else group.options)
        self.param_groups.pop()
        check_group(group, reads_gpu=True)
        self.param_groups.append(group)

    def copy_of(self, param: Tensor) -> Copy:
        """An `FP8Copy`, or what `quantize_experts` gives for "mxfp8". Each step rewrites it in place."""
        groups = [group for group in self.param_groups if any(listed is param for listed in group["params"])]
        if not (kind := groups and kind_of_copy(groups[0], param)):
            raise ValueError(
                "param must have two or more axes, in a group with a weight_copy, but got another"
            )
        refresh([watch := self._watch(param, kind)])
        return watch.copy

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update()
        return loss

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        options = [
            {name: group[name] for name, default in OWN_OPTIONS.items() if group[name] != default}
            for group in self.param_groups
        ]
        return state | {_OPTIONS_KEY: options} if any(options) else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        old_groups, loaded = self.param_groups, []
        with self.register_load_state_dict_pre_hook(lambda _, state: loaded.append(state)):
            super().load_state_dict(state_dict)
        saved_options = loaded[0].get(_OPTIONS_KEY, [{}] * len(old_groups))
        for group, old, saved, options in zip(
            self.param_groups, old_groups, loaded[0]["param_groups"], saved_options, strict=True
        ):
            # What the state does not name stays. Version 1 has our options in the group, even no copy.
            named = {
                name: value for name, value in saved.items() if (name, value is None) != ("weight_copy", True)
            }
            group.update(
                {name: value for name, value in Group(old).copy().items() if name not in named} | options
            )
            for param, key in zip(group["params"], saved["params"], strict=True):
                # Torch has cast each to its parameter's dtype.
                for name, value in (
                    loaded[0]["state"].get(key, {}).items() if takes_kernel(group, param) else ()
                ):
                    dtype = group["moment_dtype"] if name in MOMENTS else torch.float32
                    self.state[param][name] = torch.as_tensor(value).to(param.device, dtype, copy=True)
        refresh(self._watches())

    def _update(self) -> None:
        # Nothing changes until all has been checked.
        batches, first = [], 0
        for group in self._traced_groups if torch.compiler.is_compiling() else self.param_groups:
            batches += self._batches(getattr(group, "options", group), first)
            first += len(group["params"])
        entries = [entry for batch in batches if batch.is_ours for entry in batch.entries]
        written = list(dict.fromkeys(entry.watch for entry in entries if entry.watch))
        # The scale of an FP8 copy comes from its last amax, which must be that of the weight as it is now.
        refresh([watch for watch in written if watch.kind == "fp8"])
        for batch in batches:
            for entry in batch.entries:
                self.state[entry.param].update(entry.state)
            batch.run()
        mark_current(written)
        # No kernel wrote these, such as the copies of a group's former kind.
        if len(watches := self._watches()) > len(written):
            refresh(list(dict.fromkeys(watches).keys() - written))

    def _batches(self, group: Any, first: int) -> list[Batch]:
        check_group(group, reads_gpu=False)
        batches, states = defaultdict(list), {}
        repeats: dict[object, int] = {}
        for position, param in enumerate(group["params"], first):
            if param.grad is None:
                continue
            with torch.set_grad_enabled(group["differentiable"]):
                gradient = checked_gradient(param, param.grad)
            if param not in states:
                states[param] = whole_state(group, param, self.state.get(param, {}))
            kind = kind_of_copy(group, param) if local_shard(param).numel() else None
            watch = self._watch(param, kind) if kind else None
            # A parameter that is listed twice, or tied to another, is updated twice: in turn, as torch does.
            memory = _memory_of(param)
            repeats[memory] = repeats.get(memory, 0) + 1
            key = repeats[memory], param.device, param.dtype, gradient.dtype, kind
            batches[key].append(Entry(param, position, gradient, states[param], watch))
        return [Batch(group, entries) for entries in batches.values()]

    def _watch(self, param: Tensor, kind: str) -> Watch:
        watches = self._copies.setdefault(param, {})
        if kind not in watches or watches[kind].parts()[0].device != param.device:
            refresh([watch := Watch(param, kind)])
            watches[kind] = watch
        return watches[kind]

    def _watches(self) -> list[Watch]:
        return [watch for watches in self._copies.values() for watch in watches.values()]


def _memory_of(param: Tensor) -> object:
    """Its address, or itself where it has none."""
    shard = local_shard(param)
    is_real = type(shard) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return (is_real and shard.data_ptr()) or id(param)
