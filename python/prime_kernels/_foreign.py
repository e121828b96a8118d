"""Another library's experts in our terms: which activation they have, and how their gate's rows lie."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from ._activations import Activation as Activation
from ._activations import ClampedSwiGLU, SoftCappedSwiGLU


class Gating(NamedTuple):
    activation: Activation
    # Whether the rows of the gate and of the other half alternate.
    interleaved: bool = False


Function = Callable[[Tensor, Tensor], Tensor]
_GATED: dict[str, Function] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
    "geglu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
}
_UNGATED: dict[str, Function] = {"relu2": lambda _, up: relu(up).square()}
# Probes: one past any limit, and a gate that no limit holds down.
_HUGE, _BELOW = 2.0**40, -1.0
# The first outweighs the rounding of an offset in FP32. The second is too small for a cap to bend.
_STEPS = 0.5, 2.0**-12


@torch.no_grad()
def identify(function: Function, gated: bool) -> Activation | None:
    """Models define their own, so its values tell. It takes the gate, if there is one, and the other half."""
    # Every pair of values, from small ones to those past any clamp.
    sizes = torch.logspace(-2, 5, 44, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid([torch.cat([-sizes, sizes])] * 2, indexing="ij")
    got = function(gate.clone(), up.clone())
    if got.shape != gate.shape:
        return None
    fits = (fit for step in _STEPS for fit in _fits(function, step))
    for activation in chain(_GATED, fits) if gated else _UNGATED:
        want = _evaluate(activation, gate, up)
        if ((got - want).abs() <= 1e-5 * (want.abs() + up.abs() + 1)).all():
            return activation
    return None


def _fits(function: Function, step: float) -> Iterator[Activation]:
    """Reads the parameters off a function that is one factor of the gate times one of the other half."""
    gates, ups = [_BELOW, _HUGE], [0.0, step, _HUGE]
    inputs = (torch.tensor(own, dtype=torch.float64, device="cpu") for own in (gates, ups))
    values = function(*(own.clone() for own in torch.meshgrid(*inputs, indexing="ij"))).double()
    opened = (values[:, 1] - values[:, 0]) / step
    shift, largest = values[1, 0] / opened[1], values[1, 2] / opened[1]
    found = (opened[0] / _BELOW).logit() / _BELOW, shift, largest - shift, opened[1]
    slope, offset, limit, cap = (float(f"{own:.6g}") if abs(own) < _HUGE / 2 else math.inf for own in found)
    if limit > 0 and math.isfinite(slope + offset):
        yield from (ClampedSwiGLU(limit, slope, offset, after_silu) for after_silu in (False, True))
    if limit > 0 and cap > 0:
        yield SoftCappedSwiGLU(cap, limit)


def _evaluate(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    if isinstance(activation, str):
        return (_GATED | _UNGATED)[activation](gate, up)
    if isinstance(activation, SoftCappedSwiGLU):
        return _capped(gate, activation.gate_cap) * gate.sigmoid() * _capped(up, activation.up_cap)
    limit = activation.limit
    gate = gate if activation.after_silu else gate.clamp(max=limit)
    opened = (gate * (activation.slope * gate).sigmoid()).clamp(max=limit)
    return opened * (up.clamp(-limit, limit) + activation.offset)


def _capped(values: Tensor, cap: float) -> Tensor:
    return values if cap == math.inf else cap * (values / cap).tanh()


def halves(interleaved: Tensor) -> tuple[Tensor, Tensor]:
    """The gate's rows and the others, which alternate in gpt-oss."""
    return interleaved[:, ::2], interleaved[:, 1::2]


def gate_first(interleaved: Tensor) -> Tensor:
    return torch.cat(halves(interleaved), 1)


def unknown_activation(what: str, gated: bool) -> ValueError:
    names = ", ".join([*_GATED, "ClampedSwiGLU", "SoftCappedSwiGLU"] if gated else _UNGATED)
    return ValueError(f"{what} is none of the activations that moe has for it: {names}")
