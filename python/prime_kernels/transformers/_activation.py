"""Which of our activations a module has, and how its gate's rows lie."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._foreign import Gating, identify, unknown_activation


def find_activation(module: Any) -> Gating:
    """The compiler cannot look for it, and relies on what an eager call has left on the module."""
    if not (torch.compiler.is_compiling() and hasattr(module, "_prime_activation")):
        _refresh(module)
    return Gating(*module._prime_activation)


@torch.compiler.disable(
    reason="prime_kernels must see the experts run once before they can be compiled whole"
)  # type: ignore[untyped-decorator]
def _refresh(module: Any) -> None:
    function = getattr(module, "act_fn", None)
    # A soft cap is an attribute of a module inside the function.
    owners = [module, *(function.modules() if isinstance(function, torch.nn.Module) else ())]
    numbers = [value for owner in owners for value in vars(owner).values() if type(value) in (int, float)]
    causes = numbers, function, vars(module).get("_apply_gate")
    if getattr(module, "_prime_activation_causes", None) != causes:
        module._prime_activation, module._prime_activation_causes = tuple(_identify(module)), causes


def _identify(module: Any) -> Gating:
    def gated(axis: int, gate: Tensor, up: Tensor) -> Tensor:
        return module._apply_gate(torch.stack([gate, up], axis).flatten(-2))

    function = getattr(module, "act_fn", None)
    is_learned = isinstance(function, torch.nn.Module) and bool(function.state_dict())
    if module.has_gate and not is_learned:
        for interleaved in (False, True):
            if found := identify(partial(gated, -1 if interleaved else -2), True):
                return Gating(found, interleaved)
    elif not is_learned and (found := identify(lambda _, up: module.act_fn(up), False)):
        return Gating(found, False)
    own = f"{type(module).__name__}.{'_apply_gate' if module.has_gate else 'act_fn'}"
    raise unknown_activation(f"{own}, with act_fn={function!r},", module.has_gate)
