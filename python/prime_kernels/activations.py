"""The activation functions of the expert layer.

An op takes its activation as a *tag*: a string of the name and then any parameters, separated by spaces.
"""

import math
from dataclasses import dataclass, field

import torch

from ._runtime.checks import check_flag, check_number


@dataclass(frozen=True)
class ClampedSwiGLU:
    """SwiGLU with clamped inputs, to pass as the `activation` of `moe`.

    It computes `g * sigmoid(slope * g) * (clamp(up, -limit, limit) + offset)`, where `g = min(gate, limit)`.

    Args:
        limit: the bound of both clamps. Infinity turns them off.
        slope: the factor inside the sigmoid.
        offset: a constant that is added to the clamped `up`.
        after_silu: if True, the gate's clamp comes after the SiLU, so that the gate's factor is
            `min(gate * sigmoid(slope * gate), limit)`.

    Raises:
        ValueError: `limit` is not positive, or `slope` or `offset` is not finite.
        TypeError: a parameter is not a number, or `after_silu` is not a bool.

    Example:
        >>> gpt_oss = ClampedSwiGLU(7.0, slope=1.702, offset=1.0)
    """

    limit: float
    slope: float = 1.0
    offset: float = 0.0
    after_silu: bool = False
    # The parameters travel in a string, which stays a constant under `torch.compile`. The compiler would make
    # a number symbolic if it differed between layers.
    tag: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_flag("after_silu", self.after_silu)
        limit = checked_limit("limit", self.limit)
        # The tag has three limits: on the gate, on the SiLU of the gate, and on `up`.
        limits = f"inf {limit}" if self.after_silu else f"{limit} inf"
        slope, offset = _checked_finite("slope", self.slope), _checked_finite("offset", self.offset)
        object.__setattr__(self, "tag", f"clamped {limits} {limit} {slope} {offset}")


@dataclass(frozen=True)
class SoftCappedSwiGLU:
    """SwiGLU whose inputs are capped smoothly by tanh, to pass as the `activation` of `moe`.

    It computes `cap(gate, gate_cap) * sigmoid(gate) * cap(up, up_cap)`, where `cap(x, c) = c * tanh(x / c)`.

    Args:
        gate_cap, up_cap: the caps of the gate and of `up`. Infinity means no cap.

    Raises:
        ValueError: a cap is not positive.
        TypeError: a cap is not a number.

    Example:
        >>> activation = SoftCappedSwiGLU(4.0, 25.0)
    """

    gate_cap: float
    up_cap: float = math.inf
    tag: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        gate_cap, up_cap = checked_limit("gate_cap", self.gate_cap), checked_limit("up_cap", self.up_cap)
        object.__setattr__(self, "tag", f"capped {gate_cap} {up_cap}")


Activation = str | ClampedSwiGLU | SoftCappedSwiGLU
_FP32 = torch.finfo(torch.float32)
_LEAST, _LARGEST = _FP32.tiny, _FP32.max


def _constant(name: str, value: float) -> float:
    """Returns a number as a plain float. Under `torch.compile`, this specializes the graph on its value."""
    check_number(name, value)
    if torch.compiler.is_compiling():
        value = torch.fx.experimental.symbolic_shapes.guard_scalar(value)
    return float(value)


def checked_limit(name: str, value: float) -> float:
    if not (value := _constant(name, value)) >= _LEAST:
        raise ValueError(f"{name} must be positive, or inf for none, but got {value}")
    return value


def _checked_finite(name: str, value: float) -> float:
    if not abs(value := _constant(name, value)) <= _LARGEST:
        raise ValueError(f"{name} must be finite, but got {value}")
    return value


_TAGS = {
    "swiglu": "swiglu",
    "swiglu_clamped": ClampedSwiGLU(7.0, 1.702, 1.0).tag,
    "geglu": "geglu",
    "geglu_tanh": "geglu_tanh",
    "relu2": "relu2",
    "gelu": "gelu",
    "gelu_tanh": "gelu_tanh",
}
_UNGATED = "relu2", "gelu", "gelu_tanh"


def checked_tag(activation: Activation) -> str:
    if isinstance(activation, str):
        if activation in _TAGS:
            return _TAGS[activation]
    elif isinstance(activation, (ClampedSwiGLU, SoftCappedSwiGLU)):
        return activation.tag
    raise ValueError(
        f"activation must be one of {', '.join(map(repr, _TAGS))}, a ClampedSwiGLU or a SoftCappedSwiGLU, "
        f"but got {activation!r}"
    )


def inputs_of(tag: str) -> int:
    """Returns how many columns of the first GEMM make one activated value: 2 with a gate, and 1 without."""
    return 1 if tag in _UNGATED else 2
