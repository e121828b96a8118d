"""Identifies an experts module's activation and the layout of its weights."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ExpertLayout, identify_activation
from ._host import gate_of


def layout_of(module: Any) -> ExpertLayout:
    """Returns the module's activation and weight layout, which are cached on the module.

    Identifying an activation means running it on a grid of values, which `torch.compile` cannot trace.
    Compiled code therefore uses the result of the last eager call.
    """
    if not (torch.compiler.is_compiling() and hasattr(module, "_prime_layout")):
        _refresh(module)
    return ExpertLayout(*module._prime_layout)


@torch.compiler.disable(
    reason="prime_kernels must see the experts run once eagerly before they can compile with fullgraph=True"
)  # type: ignore[untyped-decorator]
def _refresh(module: Any) -> None:
    """Identifies the layout again if the activation, or any number that it might read, has changed."""
    function = getattr(module, "act_fn", None)
    # An activation's parameter, such as a soft cap, may be an attribute of a submodule of `act_fn`.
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
    # Try the gate and up values as two halves first, and then as alternating columns, as gpt-oss has them.
    with suppress(ValueError):
        return ExpertLayout(identify_activation(partial(gated, -2)), module.is_transposed)
    return ExpertLayout(
        identify_activation(partial(gated, -1), name=name), module.is_transposed, interleaved=True
    )
