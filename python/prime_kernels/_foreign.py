"""Another library's experts in our terms: which activation they have, and how their gate's rows lie."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu


class Activation(NamedTuple):
    name: str
    # Whether the rows of the gate and of the other half alternate.
    interleaved: bool = False


def _clamped(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7, 7) + 1)


Function = Callable[[Tensor, Tensor], Tensor]
_GATED: dict[str, Function] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "swiglu_clamped": _clamped,
    "geglu": lambda gate, up: gelu(gate) * up,
    "geglu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
}
_UNGATED: dict[str, Function] = {"relu2": lambda _, up: relu(up).square()}


@torch.no_grad()
def identify(function: Function, gated: bool) -> str | None:
    """Models define their own, so its values tell. It takes the gate, if there is one, and the other half."""
    # Every pair of values, from small ones to those past any clamp.
    sizes = torch.logspace(-2, 5, 44, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid([torch.cat([-sizes, sizes])] * 2, indexing="ij")
    got = function(gate.clone(), up.clone())
    for name, ours in (_GATED if gated else _UNGATED).items():
        want = ours(gate, up)
        if got.shape == want.shape and ((got - want).abs() <= 1e-5 * (want.abs() + up.abs() + 1)).all():
            return name
    return None


def halves(interleaved: Tensor) -> tuple[Tensor, Tensor]:
    """The gate's rows and the others, which alternate in gpt-oss."""
    return interleaved[:, ::2], interleaved[:, 1::2]


def gate_first(interleaved: Tensor) -> Tensor:
    return torch.cat(halves(interleaved), 1)


def unknown_activation(what: str, gated: bool) -> ValueError:
    names = ", ".join(_GATED if gated else _UNGATED)
    return ValueError(f"{what} is none of the activations that moe has for it: {names}")
