"""What a row of the benchmark is."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from .._registry import KERNELS, backend, is_built


@dataclass(frozen=True)
class Timing:
    ours_us: float
    against_us: float
    rate: float
    unit: str
    kernels_us: dict[str, float] | None = None


@dataclass(frozen=True)
class Row:
    name: str
    against: str
    measure: Callable[[Any], Timing]
    backends: tuple[str, ...] = ("sm80", "sm90", "sm100", "sm110", "sm120")
    # What the yardstick imports.
    package: str = "torch"
    # What it is measured on.
    parts: tuple[str, ...] = ("up", "down")

    def runs_on(self, device: torch.device) -> bool:
        # A row's name starts with its format, or is a layer's. Every kernel has the BF16 ops.
        kernel = f"{self.name.partition('_')[0].replace('layer', 'flash')}_moe"
        built = kernel not in KERNELS or is_built(kernel)
        return built and backend(device) in self.backends and find_spec(self.package) is not None
