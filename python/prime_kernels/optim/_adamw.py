"""The `AdamW` class, which keeps the state and sorts the parameters into batches for each step."""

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

# The key of a `state_dict` under which each group's `OWN_OPTIONS` are saved, if they are not the defaults.
_OPTIONS_KEY = "prime_options"


class AdamW(torch.optim.Optimizer):
    """A fused replacement for `torch.optim.AdamW`, with the same arguments and the same `state_dict`.

    The results match torch's up to rounding. The arithmetic is FP32, and each tensor is rounded once. Our
    kernel updates FP32, BF16 and FP16 parameters, whose gradients must be dense and may have any float dtype.
    FP64 and complex parameters go through torch's own implementation, with moments in the parameter's dtype.

    For a DTensor, the local shard is updated. A gradient whose placements differ from its parameter's is
    redistributed first. The last four options below can also be set for each parameter group.

    Args:
        params, lr, betas, eps, weight_decay, amsgrad, maximize: as in torch. `lr` may be a tensor.
        foreach, capturable, fused: accepted in any combination, and change nothing in our kernel, which is
            always fused and can always be captured in a CUDA graph. For the parameters that torch's
            implementation updates, `capturable` is passed on.
        differentiable: sends every parameter through torch's own implementation.
        moment_dtype: the dtype of the moments, FP32 or BF16, whatever the parameter's dtype is.
        weight_copy: "fp8" or "mxfp8" makes each step also write a copy, in that format, of each parameter
            that has two or more axes. `copy_of` returns the copy. Such a parameter must be FP32, BF16 or
            FP16. For "mxfp8", it is `[N, K]` or `[E, N, K]`, with `K` a multiple of 32 and `N` a multiple of
            8.
        stochastic_rounding: rounds BF16 weights and moments up or down at random, without bias, so that small
            updates add up. False rounds them to nearest.
        seed: the seed of the stochastic rounding. All replicas of a parameter must have the same seed.

    Raises:
        ValueError, TypeError: an option has a wrong value, or does not suit a parameter.
        RuntimeError: both `fused` and `differentiable` are set, which torch refuses too.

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
            raise RuntimeError("fused and differentiable must not both be True, as in torch.optim.AdamW")
        # The quantized copies, by parameter and then by kind. A copy is kept even after its group's
        # `weight_copy` changes, because the user may still hold it.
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
            # The compiler assumes that `param_groups` holds plain dicts, but ours holds `Group`s. Compiled
            # code therefore reads the same list under this second name.
            self._traced_groups = value

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_copies", {})
        # An optimizer that an earlier release saved lacks these keys.
        absent = {"foreach": None, "capturable": False, "fused": None, "decoupled_weight_decay": True}
        self.defaults = absent | OWN_OPTIONS | self.defaults
        groups: list[Any] = [Group(self.defaults | Group(group).copy()) for group in self.param_groups]
        self.param_groups = groups

    def add_param_group(self, param_group: Any) -> None:
        """Adds a group, as in torch. If one of its options is wrong, this raises and adds nothing."""
        group: Any = Group(param_group) if isinstance(param_group, dict | Group) else None
        super().add_param_group(param_group if group is None else group.options)
        # Torch has filled in the defaults and appended the plain dict. Replace it by the checked `Group`.
        self.param_groups.pop()
        check_group(group, reads_gpu=True)
        self.param_groups.append(group)

    def copy_of(self, param: Tensor) -> Copy:
        """Returns the quantized copy of a parameter, brought up to date. Each step rewrites it in place.

        Returns:
            An `FP8Copy` if the group's `weight_copy` is "fp8". For "mxfp8", a `QuantizedExperts` that `moe`
            and `linear` take, with the bytes of
            `quantize_experts(param.bfloat16(), "mxfp8", forward_only=True)`. A parameter `[N, K]` counts as
            one expert. The copy of a DTensor holds only this rank's shard.

        Raises:
            ValueError: `param` has fewer than two axes, or is not in a group that has a `weight_copy`.
        """
        groups = [group for group in self.param_groups if any(listed is param for listed in group["params"])]
        if not (kind := groups and kind_of_copy(groups[0], param)):
            raise ValueError(
                "param has no quantized copy: it must have two or more axes, and be in a group with a "
                "weight_copy"
            )
        refresh([watch := self._watch(param, kind)])
        return watch.copy

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient, and returns the result of `closure`, if given.

        A parameter that is listed twice is updated twice, as in torch.

        Raises:
            ValueError, TypeError: an option or a tensor is wrong. For example, a gradient is sparse, or two
                tensors partly overlap. The step checks every tensor before it changes any.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._update()
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Returns the state in the format of `torch.optim.AdamW`.

        If a group's `moment_dtype`, `weight_copy`, `stochastic_rounding` or `seed` differs from its default,
        the state has one more key, "prime_options", with the options that differ. The quantized copies are
        not saved.
        """
        state = super().state_dict()
        options = [
            {name: group[name] for name, default in OWN_OPTIONS.items() if group[name] != default}
            for group in self.param_groups
        ]
        return state | {_OPTIONS_KEY: options} if any(options) else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads a state of this class or of `torch.optim.AdamW`, and brings the quantized copies up to date.

        The moments take the group's `moment_dtype`, not the parameter's dtype. An option that the state does
        not name keeps its present value.
        """
        old_groups, loaded = self.param_groups, []
        # This hook runs last, so it records the state as the user's own hooks have left it.
        with self.register_load_state_dict_pre_hook(lambda _, state: loaded.append(state)):
            super().load_state_dict(state_dict)
        saved_options = loaded[0].get(_OPTIONS_KEY, [{}] * len(old_groups))
        for group, old, saved, options in zip(
            self.param_groups, old_groups, loaded[0]["param_groups"], saved_options, strict=True
        ):
            # An option that the state does not name keeps its present value. A state of release 0.1.0 has our
            # options in its groups, and lists `weight_copy=None` too. That None must not turn a copy off.
            named = {
                name: value for name, value in saved.items() if (name, value is None) != ("weight_copy", True)
            }
            group.update(
                {name: value for name, value in Group(old).copy().items() if name not in named} | options
            )
            for param, key in zip(group["params"], saved["params"], strict=True):
                # Torch has cast the moments to the parameter's dtype, which may have rounded them. Take them
                # from the saved state again.
                for name, value in (
                    loaded[0]["state"].get(key, {}).items() if takes_kernel(group, param) else ()
                ):
                    dtype = group["moment_dtype"] if name in MOMENTS else torch.float32
                    self.state[param][name] = torch.as_tensor(value).to(param.device, dtype, copy=True)
        refresh(self._watches())

    def _update(self) -> None:
        # Making a batch checks it. Make all the batches before running any, so that an error changes nothing.
        batches, first = [], 0
        for group in self._traced_groups if torch.compiler.is_compiling() else self.param_groups:
            batches += self._batches(getattr(group, "options", group), first)
            first += len(group["params"])
        entries = [entry for batch in batches if batch.is_ours for entry in batch.entries]
        written = list(dict.fromkeys(entry.watch for entry in entries if entry.watch))
        # The step derives an FP8 copy's scale from the copy's amax. Refresh the copy first, in case other
        # code has changed the weight since that amax was taken.
        refresh([watch for watch in written if watch.kind == "fp8"])
        for batch in batches:
            for entry in batch.entries:
                self.state[entry.param].update(entry.state)
            batch.run()
        mark_current(written)
        # Refresh the copies that the step did not write, such as those of a group's former `weight_copy`.
        if len(watches := self._watches()) > len(written):
            refresh(list(dict.fromkeys(watches).keys() - written))

    def _batches(self, group: Any, first: int) -> list[Batch]:
        """Sorts a group's parameters into checked batches. `first` counts the earlier groups' parameters."""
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
            # As in torch, a parameter that is listed twice, or tied to another, is updated twice. The count
            # is part of the key, so the two updates fall into different batches and run one after the other.
            memory = _memory_of(param)
            repeats[memory] = repeats.get(memory, 0) + 1
            key = repeats[memory], param.device, param.dtype, gradient.dtype, kind
            batches[key].append(Entry(param, position, gradient, states[param], watch))
        return [Batch(group, entries) for entries in batches.values()]

    def _watch(self, param: Tensor, kind: str) -> Watch:
        """Returns the `Watch` of the parameter's copy of this kind, and makes one if its device has none."""
        watches = self._copies.setdefault(param, {})
        if kind not in watches or watches[kind].parts()[0].device != param.device:
            refresh([watch := Watch(param, kind)])
            watches[kind] = watch
        return watches[kind]

    def _watches(self) -> list[Watch]:
        return [watch for watches in self._copies.values() for watch in watches.values()]


def _memory_of(param: Tensor) -> object:
    """Returns a key that tied parameters share: the data's address, or `id(param)` if there is no address."""
    shard = local_shard(param)
    is_real = type(shard) in (Tensor, torch.nn.Parameter) and not torch.compiler.is_compiling()
    return (is_real and shard.data_ptr()) or id(param)
