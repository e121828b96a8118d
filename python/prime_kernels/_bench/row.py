"""`Row`, which describes one comparison of the benchmark, and `Timing`, which is its result on one case."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from .._runtime.registry import backend, is_built


@dataclass(frozen=True)
class Timing:
    """Our time and the baseline's in microseconds, and a figure of ours, `rate`, that is given in `unit`."""

    ours_us: float
    against_us: float
    rate: float
    unit: str
    # The time of each kernel in our call, and the most memory that the call adds. Only the rows that compare
    # `moe` with compiled torch have these.
    kernels_us: dict[str, float] | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Row:
    name: str
    # The name in `KERNELS` that the build must hold.
    kernel: str
    # The baseline's label in the report.
    against: str
    measure: Callable[[Any], Timing]
    backends: tuple[str, ...] = ("sm80", "sm90", "sm100", "sm110", "sm120")
    # The package that the baseline needs.
    package: str = "torch"
    # The cases that the row is measured on: the projections "up" and "down", a whole "layer", or "dense".
    parts: tuple[str, ...] = ("up", "down")
    # For a row that times few tokens, the numbers of tokens to measure, in place of `Model.tokens`.
    tokens: tuple[int, ...] = ()
    # Whether the row runs only when it is named, because it needs a build with the emulators.
    is_optional: bool = False

    def runs_on(self, device: torch.device) -> bool:
        return (
            is_built(self.kernel) and backend(device) in self.backends and find_spec(self.package) is not None
        )
