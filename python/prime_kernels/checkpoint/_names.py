"""The names that ModelOpt and compressed-tensors give to a layer's quantized experts."""

import operator
import re
import reprlib
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from .._runtime.checks import MAX_EXPERTS


class Convention(NamedTuple):
    """How a library names and stores the tensors of an NVFP4 weight.

    `CONVENTIONS` maps "modelopt" and "compressed-tensors" to theirs. Both call the block scales
    "weight_scale".

    Args:
        codes: the last part of the name of the packed codes.
        global_scale: the last part of the name of the global scale.
        global_shape: the shape of the stored global scale.
        divides: True if the weights are divided by the stored global scale, and False if they are multiplied
            by it.

    Example:
        >>> checkpoint.CONVENTIONS["modelopt"].global_scale
        'weight_scale_2'
    """

    codes: str
    global_scale: str
    global_shape: tuple[int, ...]
    divides: bool


CONVENTIONS = {
    "modelopt": Convention("weight", "weight_scale_2", (), divides=False),
    "compressed-tensors": Convention("weight_packed", "weight_global_scale", (1,), divides=True),
}
"""Maps "modelopt" and "compressed-tensors" to the `Convention` by which each library stores NVFP4."""

# The names that `load_experts` reads after a layer's prefix, in three layouts. `WEIGHT` is one expert's
# tensor ("0.up_proj.weight"). `STACKED_WEIGHT` holds one projection of all experts ("up_proj.weight").
# `FUSED_WEIGHT` also holds all experts, with the gate and up projections in one tensor ("gate_up_proj").
_PARTS = r"(?:weight(?:_packed|_scale|_scale_2|_scale_inv|_global_scale)?|scale)"
WEIGHT = re.compile(rf"(\d+)\.(?:(?:gate|up|down)_proj|w[123])\.{_PARTS}")
STACKED_WEIGHT = re.compile(rf"(?:gate|up|down)_proj\.{_PARTS}")
FUSED_WEIGHT = re.compile(r"(?:gate_up|up|down)_proj(?:_weight_scale(?:_2)?|_scale_inv|_blocks|_scales)?")
NAMED = {"gate": "gate_proj", "up": "up_proj", "down": "down_proj"}
NUMBERED = {"gate": "w1", "up": "w3", "down": "w2"}


def projections_of(names: Iterable[str]) -> dict[str, str]:
    """Returns `NUMBERED` if the layer calls its projections w1, w2 and w3, and otherwise `NAMED`."""
    found = {name.split(".")[1] for name in names if WEIGHT.fullmatch(name)}
    return NUMBERED if found and found <= set(NUMBERED.values()) else NAMED


def convention_of(names: Iterable[str]) -> Convention:
    divides = any(name.endswith(("weight_packed", "weight_global_scale")) for name in names)
    return CONVENTIONS["compressed-tensors" if divides else "modelopt"]


def expert_of(name: str) -> float | None:
    """Returns the expert's number at the start of `name`, or None if there is no number.

    The result is a float, because a stray key may have more digits than `int` will parse.
    """
    found = re.match(r"(\d+)\.", name)
    return float(found[1]) if found else None


def check_not_smoothed(prefix: str, names: Iterable[str]) -> None:
    """Refuses weights that expect the activations to be multiplied by AWQ's `pre_quant_scale` first."""
    if smoothed := [name for name in names if name.endswith("pre_quant_scale")]:
        raise ValueError(
            f"{prefix}{smoothed[0]} scales the activations, which moe does not do: "
            "quantize the original model with `python -m prime_kernels quantize`"
        )


def checked_prefix(prefix: str) -> str:
    """Returns the prefix with a final dot."""
    if not isinstance(prefix, str) or not prefix.strip("."):
        raise ValueError(f"prefix must be a name such as 'model.layers.0.mlp.experts', but got {prefix!r}")
    return prefix.removesuffix(".") + "."


def checked_experts(experts: Sequence[int] | None) -> list[int] | None:
    if experts is None:
        return None
    try:
        numbers = [operator.index(number) for number in islice(experts, MAX_EXPERTS + 1)]
    except TypeError:
        raise TypeError(f"experts must be a sequence of ints, but got {reprlib.repr(experts)}") from None
    if not 1 <= len(numbers) <= MAX_EXPERTS or min(numbers) < 0:
        raise ValueError(
            f"experts must hold from 1 to {MAX_EXPERTS} numbers, and none below 0, "
            f"but got {reprlib.repr(experts)}"
        )
    return numbers
