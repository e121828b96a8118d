"""What a row of the benchmark is."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from .._runtime.registry import backend, is_built


@dataclass(frozen=True)
class Timing:
    ours_us: float
    against_us: float
    rate: float
    unit: str
    kernels_us: dict[str, float] | None = None
    peak_bytes: int | None = None


@dataclass(frozen=True)
class Row:
    name: str
    kernel: str
    against: str
    measure: Callable[[Any], Timing]
    backends: tuple[str, ...] = ("sm80", "sm90", "sm100", "sm110", "sm120")
    # What the yardstick imports.
    package: str = "torch"
    # What it is measured on.
    parts: tuple[str, ...] = ("up", "down")
    # A rollout's sizes, in place of the model's own.
    tokens: tuple[int, ...] = ()
    # Whether it runs only when it is named, as it needs a build with the emulators.
    is_optional: bool = False

    def runs_on(self, device: torch.device) -> bool:
        return (
            is_built(self.kernel) and backend(device) in self.backends and find_spec(self.package) is not None
        )
