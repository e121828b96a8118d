"""What a row of the benchmark is."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch

from .._registry import KERNELS, backend, is_built
from .shapes import Model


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
    # A rollout's sizes, in place of the training size.
    tokens: tuple[int, ...] = ()

    def covers(self, device: torch.device, part: str, tokens: int, model: Model) -> bool:
        return part in self.parts and tokens in (self.tokens or (model.tokens,)) and self._runs_on(device)

    def _runs_on(self, device: torch.device) -> bool:
        # Any other row's name starts with its format. Every kernel has the BF16 ops.
        prefix = "flash" if "layer" in self.parts else self.name.partition("_")[0].replace("decode", "nvfp4")
        kernel = f"{prefix}_moe"
        built = kernel not in KERNELS or is_built(kernel)
        return built and backend(device) in self.backends and find_spec(self.package) is not None
