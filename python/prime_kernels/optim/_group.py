"""The optimizer's parameter groups, and the checks of their options."""

from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import Tensor

from .._runtime.checks import check_choice, check_flag, check_int, check_weight_shape, wrong_shape
from .._runtime.torch_private import local_shard
from ._copies import KINDS

# The options that torch's AdamW lacks, with their defaults.
OWN_OPTIONS = {"moment_dtype": torch.float32, "weight_copy": None, "stochastic_rounding": True, "seed": 0}
KERNEL_DTYPES = torch.float32, torch.bfloat16, torch.float16


class Group(MutableMapping[str, Any]):
    """Wraps the user's dict of a group. `OWN_OPTIONS` can be read and set, but iteration skips them.

    `torch.distributed.checkpoint` requires a checkpoint to have every key that a group lists, and a
    checkpoint of torch's AdamW has none of our options.
    """

    def __init__(self, options: MutableMapping[str, Any]) -> None:
        self.options: MutableMapping[str, Any] = options.options if isinstance(options, Group) else options

    def __getitem__(self, name: str) -> Any:
        return self.options[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self.options[name] = value

    def __delitem__(self, name: str) -> None:
        del self.options[name]

    def __iter__(self) -> Iterator[str]:
        return (name for name in self.options if name not in OWN_OPTIONS)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(self.options)

    def __or__(self, other: dict[str, Any]) -> dict[str, Any]:
        return {**self.options, **other}

    def copy(self) -> dict[str, Any]:
        return dict(self.options)


def kind_of_copy(group: Any, param: Tensor) -> str | None:
    return group["weight_copy"] if param.ndim > 1 else None


def check_group(group: Any, reads_gpu: bool) -> None:
    """Checks a group's options, and that its parameters suit its `weight_copy`.

    An option such as `lr` may be a tensor on a GPU. Its value is checked only if `reads_gpu` is set, because
    reading it in every step would make the host wait.
    """
    if len(group["betas"]) != 2 or not all(0 <= _number("betas", beta) < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers, at least 0 and under 1, but got {group['betas']}")
    for name in ("lr", "eps", "weight_decay"):
        value = group[name]
        if isinstance(value, Tensor) and value.numel() == 1 and not (reads_gpu or value.is_cpu):
            continue
        if not 0 <= _number(name, value) < float("inf"):
            raise ValueError(f"{name} must be finite and not negative, but got {value}")
    check_choice("moment_dtype", group["moment_dtype"], (torch.float32, torch.bfloat16))
    check_choice("weight_copy", group["weight_copy"], KINDS)
    check_flag("stochastic_rounding", group["stochastic_rounding"])
    check_int("seed", group["seed"])
    for param in group["params"] if group["weight_copy"] else ():
        _check_copy(param, kind_of_copy(group, param))


def _number(name: str, value: Any) -> float:
    if isinstance(value, Tensor) and value.numel() != 1:
        raise wrong_shape(name, value.shape, "have one value")
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, but got {value!r}")
    return float(value.detach() if isinstance(value, Tensor) else value)


def _check_copy(param: Tensor, kind: str | None) -> None:
    if kind and param.dtype not in KERNEL_DTYPES:
        raise TypeError(
            f"each parameter with a weight_copy must be FP32, BF16 or FP16, but got {param.dtype}"
        )
    if kind == "mxfp8":
        name, shape = "each parameter with an MXFP8 copy", local_shard(param).shape
        if len(shape) > 3:
            raise wrong_shape(name, shape, "have shape [N, K] or [E, N, K]")
        if shape.numel() > 0:
            check_weight_shape(name, shape, ("E", "N", "K")[-len(shape) :])
