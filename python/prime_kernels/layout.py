"""Describes another library's experts in our terms: their activation, and how their weights lie."""

import math
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from .activations import Activation, ClampedSwiGLU, SoftCappedSwiGLU
from .formats.frozen import FROZEN


class ExpertLayout(NamedTuple):
    """How a host library stores a layer's experts. Our own layout is `[E, N, K]`, with the gate's rows first.

    Args:
        activation: what `moe` takes as its `activation`.
        transposed: whether the host's weights are `[E, K, N]`.
        interleaved: whether the gate's rows alternate with the other half's, as in gpt-oss.

    Example:
        >>> layout = ExpertLayout("swiglu_clamped", transposed=True, interleaved=True)
        >>> x, gate_up, down = (torch.randn(s).bfloat16() for s in ((5, 64), (4, 64, 64), (4, 32, 64)))
        >>> weights, ids = torch.randn(5, 4).softmax(-1).topk(2)
        >>> moe(x, topk_ids=ids, topk_weights=weights, **layout.arguments(gate_up, down)).shape
        torch.Size([5, 64])
    """

    activation: Activation = "swiglu"
    transposed: bool = False
    interleaved: bool = False

    def arguments(
        self,
        gate_up: Any,
        down: Any,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        gate_up_lora: tuple[Tensor, Tensor] | None = None,
        down_lora: tuple[Tensor, Tensor] | None = None,
    ) -> dict[str, Any]:
        """Returns the keyword arguments of `moe` and `grouped_experts` for the host's tensors.

        No weight is copied here. A frozen weight is in our layout already, and passes through. A LoRA pair
        has the shapes that `moe` takes, with the rows of `b` in the host's order.
        """
        if self.transposed:
            gate_up, down = (
                weight if isinstance(weight, FROZEN) else weight.mT for weight in (gate_up, down)
            )
        if self.interleaved:
            gate_up = gate_up if isinstance(gate_up, FROZEN) else (gate_up[:, ::2], gate_up[:, 1::2])
            gate_up_bias = None if gate_up_bias is None else self.gate_first(gate_up_bias)
            gate_up_lora = (
                None if gate_up_lora is None else (gate_up_lora[0], self.gate_first(gate_up_lora[1]))
            )
        weights = {"gate_up": gate_up, "down": down, "gate_up_bias": gate_up_bias, "down_bias": down_bias}
        return weights | {"gate_up_lora": gate_up_lora, "down_lora": down_lora, "activation": self.activation}

    def gate_first(self, rows: Tensor) -> Tensor:
        """Returns a tensor `[E, 2I, ...]` of the first projection with the gate's rows first."""
        return torch.cat([rows[:, ::2], rows[:, 1::2]], 1) if self.interleaved else rows

    def to_ours(self, weight: Tensor, is_gate_up: bool) -> Tensor:
        """Returns one of the host's two weights in our layout, as `quantize_experts` takes it."""
        weight = weight.mT if self.transposed else weight
        return self.gate_first(weight) if is_gate_up else weight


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
def identify_activation(function: Function, gated: bool = True, name: str = "function") -> Activation:
    """Identifies a model's activation by evaluating it on a grid.

    Args:
        function: takes the gate and the other half, as FP64 tensors on the CPU.
        gated: if False, the function must ignore its first argument.
        name: what an error calls the function.

    Returns:
        What `moe` takes as its `activation`.

    Raises:
        ValueError: the function equals none of our activations, under any parameters.

    Example:
        >>> identify_activation(lambda gate, up: torch.nn.functional.silu(gate) * up)
        'swiglu'
    """
    # Every pair of values, from small ones to those past any clamp.
    sizes = torch.logspace(-2, 5, 44, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid([torch.cat([-sizes, sizes])] * 2, indexing="ij")
    got = function(gate.clone(), up.clone())
    fits = (fit for step in _STEPS for fit in _fits(function, step))
    for activation in () if got.shape != gate.shape else chain(_GATED, fits) if gated else _UNGATED:
        want = _evaluate(activation, gate, up)
        if ((got - want).abs() <= 1e-5 * (want.abs() + up.abs() + 1)).all():
            return activation
    names = ", ".join([*_GATED, "ClampedSwiGLU", "SoftCappedSwiGLU"] if gated else _UNGATED)
    raise ValueError(f"{name} is none of the activations that moe has for it: {names}")


def _fits(function: Function, step: float) -> Iterator[Activation]:
    """Reads the parameters off a function that is one factor of the gate times one of the other half."""
    gates, ups = [_BELOW, _HUGE], [0.0, step, _HUGE]
    inputs = (torch.tensor(probes, dtype=torch.float64, device="cpu") for probes in (gates, ups))
    values = function(*(grid.clone() for grid in torch.meshgrid(*inputs, indexing="ij"))).double()
    opened = (values[:, 1] - values[:, 0]) / step
    shift, largest = values[1, 0] / opened[1], values[1, 2] / opened[1]
    found = (opened[0] / _BELOW).logit() / _BELOW, shift, largest - shift, opened[1]
    slope, offset, limit, cap = (
        float(f"{value:.6g}") if abs(value) < _HUGE / 2 else math.inf for value in found
    )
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
