"""Describes the experts of a host library in our terms: their activation, and the layout of their weights."""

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
    """How another library, the host, stores a layer's experts, and which activation they have.

    `moe` takes each weight as `[E, N, K]`: experts, output features, input features. In `gate_up`, all rows
    of the gate projection come before those of the up projection. An `ExpertLayout` converts the host's
    tensors to that layout.

    Args:
        activation: the experts' activation, as `moe` takes it.
        transposed: whether the host's weights are `[E, K, N]`.
        interleaved: whether the output features of `gate_up` alternate between gate and up, starting with the
            gate, as in gpt-oss.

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
        """Converts the host's tensors to keyword arguments for `moe` or `grouped_experts`.

        The weights are passed on as views, so this method copies none of them, and their gradients reach the
        host's parameters.

        Args:
            gate_up, down: the weights, in the host's layout. Frozen (already quantized) weights pass through
                unchanged, because their codes are always stored in our layout.
            gate_up_bias, down_bias: the biases, `[E, 2I]` in the host's order and `[E, K]`, or None.
            gate_up_lora, down_lora: LoRA pairs `(a, b)` in the shapes that `moe` takes, or None. The rows of
                `b` are in the host's order.

        Returns:
            A dict with those six arguments and "activation". If the layout is interleaved and `gate_up` is
            not frozen, its entry is the pair of views `(gate, up)`.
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
        """Reorders a tensor `[E, 2I, ...]` from the host's order, so that the gate's rows come first.

        The result is a copy if the layout is interleaved, and `rows` itself otherwise.
        """
        return torch.cat([rows[:, ::2], rows[:, 1::2]], 1) if self.interleaved else rows

    def to_ours(self, weight: Tensor, is_gate_up: bool) -> Tensor:
        """Returns one of the host's weights as `[E, N, K]` in our layout, as `quantize_experts` takes it.

        Args:
            weight: the host's `gate_up` or `down`.
            is_gate_up: True for `gate_up`, which is the only weight that can be interleaved.
        """
        weight = weight.mT if self.transposed else weight
        return self.gate_first(weight) if is_gate_up else weight


Function = Callable[[Tensor, Tensor], Tensor]
_GATED: dict[str, Function] = {
    "swiglu": lambda gate, up: silu(gate) * up,
    "geglu": lambda gate, up: gelu(gate) * up,
    "geglu_tanh": lambda gate, up: gelu(gate, approximate="tanh") * up,
}
_UNGATED: dict[str, Function] = {
    "relu2": lambda _, up: relu(up).square(),
    "gelu": lambda _, up: gelu(up),
    "gelu_tanh": lambda _, up: gelu(up, approximate="tanh"),
}
# The inputs at which `_fits` probes a function: a value beyond any limit, and a gate that no limit clamps.
_HUGE, _BELOW = 2.0**40, -1.0
# The steps in `up` by which `_fits` measures a derivative. The large step still works if the function rounds
# `up + offset` to FP32. The small one is for soft caps, which are linear only near zero.
_STEPS = 0.5, 2.0**-12


@torch.no_grad()
def identify_activation(function: Function, gated: bool = True, name: str = "function") -> Activation:
    """Identifies a model's activation by evaluating it on a grid.

    Models define their activations in code of their own, so a name does not tell which function one is. This
    compares the values with those of each activation that `moe` has, and recovers the parameters of a
    `ClampedSwiGLU` or a `SoftCappedSwiGLU`.

    Args:
        function: computes the activation elementwise, as `function(gate, up)`. Both arguments are FP64
            tensors on the CPU, of one shape.
        gated: pass False for experts that have no gate. `function` must then ignore its first argument.
        name: the name by which an error message refers to the function.

    Returns:
        The value to pass as the `activation` of `moe`: a name, a `ClampedSwiGLU` or a `SoftCappedSwiGLU`.

    Raises:
        ValueError: the function matches none of those activations, under any parameters.

    Example:
        >>> identify_activation(lambda gate, up: torch.nn.functional.silu(gate) * up)
        'swiglu'
    """
    # The grid has both signs of each input, from small magnitudes to those beyond any clamp.
    sizes = torch.logspace(-2, 5, 44, dtype=torch.float64, device="cpu")
    gate, up = torch.meshgrid([torch.cat([-sizes, sizes])] * 2, indexing="ij")
    got = function(gate.clone(), up.clone())
    fits = (fit for step in _STEPS for fit in _fits(function, step))
    for activation in () if got.shape != gate.shape else chain(_GATED, fits) if gated else _UNGATED:
        want = _evaluate(activation, gate, up)
        if ((got - want).abs() <= 1e-5 * (want.abs() + up.abs() + 1)).all():
            return activation
    names = ", ".join([*_GATED, "ClampedSwiGLU", "SoftCappedSwiGLU"] if gated else _UNGATED)
    raise ValueError(f"{name} is none of the activations that moe supports for such experts: {names}")


def _fits(function: Function, step: float) -> Iterator[Activation]:
    """Yields the activations with parameters that `function` might be, for the caller to check on its grid.

    Each such activation is a factor that depends on the gate, times a factor that depends on `up`. The second
    factor has a derivative of 1 at zero, so the function's derivative in `up` there is the gate's factor.
    That factor gives the slope at a negative gate, and the cap at a huge one. The factor of `up` gives the
    offset at zero, and the limit plus the offset at a huge value.
    """
    gates, ups = [_BELOW, _HUGE], [0.0, step, _HUGE]
    inputs = (torch.tensor(probes, dtype=torch.float64, device="cpu") for probes in (gates, ups))
    values = function(*(grid.clone() for grid in torch.meshgrid(*inputs, indexing="ij"))).double()
    gate_factors = (values[:, 1] - values[:, 0]) / step
    up_at_zero, up_at_huge = values[1, 0] / gate_factors[1], values[1, 2] / gate_factors[1]
    found = (gate_factors[0] / _BELOW).logit() / _BELOW, up_at_zero, up_at_huge - up_at_zero, gate_factors[1]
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
    gate_factor = (gate * (activation.slope * gate).sigmoid()).clamp(max=limit)
    return gate_factor * (up.clamp(-limit, limit) + activation.offset)


def _capped(values: Tensor, cap: float) -> Tensor:
    return values if cap == math.inf else cap * (values / cap).tanh()
