"""Finds which of our activations an experts module has, and how its weights lie."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ExpertLayout, identify_activation
from ._host import gate_of


def layout_of(module: Any) -> ExpertLayout:
    """The compiler cannot identify the activation, and reads what an eager call left on the module."""
    if not (torch.compiler.is_compiling() and hasattr(module, "_prime_layout")):
        _refresh(module)
    return ExpertLayout(*module._prime_layout)


@torch.compiler.disable(
    reason="prime_kernels must see the experts run once before they can be compiled whole"
)  # type: ignore[untyped-decorator]
def _refresh(module: Any) -> None:
    function = getattr(module, "act_fn", None)
    # A soft cap is an attribute of a module inside the function.
    owners = [module, *(function.modules() if isinstance(function, torch.nn.Module) else ())]
    numbers = [value for owner in owners for value in vars(owner).values() if type(value) in (int, float)]
    causes = numbers, function, getattr(gate_of(module), "__func__", gate_of(module))
    if getattr(module, "_prime_layout_causes", None) != causes:
        module._prime_layout, module._prime_layout_causes = tuple(_identify(module)), causes


def _identify(module: Any) -> ExpertLayout:
    def gated(axis: int, gate: Tensor, up: Tensor) -> Tensor:
        return gate_of(module)(torch.stack([gate, up], axis).flatten(-2))

    function = getattr(module, "act_fn", None)
    name = (
        f"{type(module).__name__}.{'_apply_gate' if module.has_gate else 'act_fn'}, with act_fn={function!r},"
    )
    if isinstance(function, torch.nn.Module) and function.state_dict():
        raise ValueError(f"{name} is none of the activations that moe has, since it has parameters to learn")
    if not module.has_gate:
        activation = identify_activation(lambda _, up: module.act_fn(up), False, name)
        return ExpertLayout(activation, module.is_transposed)
    with suppress(ValueError):
        return ExpertLayout(identify_activation(partial(gated, -2)), module.is_transposed)
    return ExpertLayout(
        identify_activation(partial(gated, -1), name=name), module.is_transposed, interleaved=True
    )
