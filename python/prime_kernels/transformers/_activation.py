"""Which of our activations a module's is. Models define their own, so it is told by its values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu


class Activation(NamedTuple):
    name: str
    # Whether the rows of the gate and of the other half alternate.
    interleaved: bool


def _clamped(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


_GATED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "swiglu_clamped": _clamped,
    "geglu": lambda gate, up: gelu(gate) * up,
    "geglu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
}


def find_activation(module: Any) -> Activation:
    """The compiler cannot look for it, and relies on what an eager call has left on the module."""
    if not (torch.compiler.is_compiling() and hasattr(module, "_prime_activation")):
        _refresh(module)
    return Activation(*module._prime_activation)


@torch.compiler.disable(
    reason="prime_kernels must see the experts run once before they can be compiled whole"
)  # type: ignore[untyped-decorator]
def _refresh(module: Any) -> None:
    numbers = [value for value in vars(module).values() if type(value) in (int, float)]
    causes = numbers, getattr(module, "act_fn", None), vars(module).get("_apply_gate")
    if getattr(module, "_prime_activation_causes", None) != causes:
        module._prime_activation, module._prime_activation_causes = tuple(_identify(module)), causes


@torch.no_grad()
def _identify(module: Any) -> Activation:
    function = getattr(module, "act_fn", None)
    is_learned = isinstance(function, torch.nn.Module) and bool(function.state_dict())
    # Every pair of values, from small ones to those past any clamp.
    sizes = torch.logspace(-2, 5, 44, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid([torch.cat([-sizes, sizes])] * 2, indexing="ij")

    def matches(got: Tensor, want: Tensor) -> bool:
        return got.shape == want.shape and bool(
            ((got - want).abs() <= 1e-5 * (want.abs() + up.abs() + 1)).all()
        )

    if module.has_gate and not is_learned:
        for interleaved in (False, True):
            got = module._apply_gate(torch.stack([gate, up], -1 if interleaved else -2).flatten(-2))
            for name, ours in _GATED.items():
                if matches(got, ours(gate, up)):
                    return Activation(name, interleaved)
    elif not is_learned and matches(module.act_fn(gate), relu(gate).square()):
        return Activation("relu2", False)
    own = f"{type(module).__name__}.{'_apply_gate' if module.has_gate else 'act_fn'}"
    ours_named = ", ".join(_GATED) if module.has_gate else "relu2"
    raise ValueError(
        f"{own}, with act_fn={function!r}, is none of the activations that moe has for it: {ours_named}"
    )
