"""Which kernels this build holds, and where they can run."""

import functools
import importlib
import json
import os
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import torch

from . import _native

Device = torch.device | str | int | None

_SPECS = {entry.name: entry for entry in _native.specs()}
KERNELS: tuple[str, ...] = tuple(_SPECS)


def spec(name: str) -> _native.KernelSpec:
    """The kernel's entry in the manifest."""
    if name not in _SPECS:
        raise KeyError(f"unknown kernel {name!r}: the kernels are {', '.join(KERNELS)}")
    return _SPECS[name]


def is_built(name: str) -> bool:
    """Whether this build holds the kernel, for the CPU at least."""
    return _native.built_archs(spec(name).name) is not None


def backend(device: Device = None) -> str:
    """The back end that runs on `device`, such as "cpu" or "sm90". Raises with the reason if none does."""
    return _backend(next(filter(is_built, KERNELS)), device)


def unavailable_reason(name: str, device: Device = None) -> str | None:
    """None if the kernel can run on `device`, else one sentence with the cause and the cure."""
    try:
        _backend(spec(name).name, device)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def is_available(name: str, device: Device = None) -> bool:
    return unavailable_reason(name, device) is None


def status(device: Device = None) -> dict[str, str]:
    """For each kernel, "available" or the reason why it is not."""
    return {name: unavailable_reason(name, device) or "available" for name in KERNELS}


def load(name: str, device: Device = None) -> ModuleType:
    """The module `prime_kernels.<name>`, once it is known to run on `device`."""
    if reason := unavailable_reason(name, device):
        raise RuntimeError(reason)
    return importlib.import_module(f"{__package__}.{name}")


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _backend(kernel: str, device: Device) -> str:
    if device is None:
        device = default_device()
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return _native.backend(kernel, None)
    if device.type != "cuda":
        raise RuntimeError(f"There is no back end for {device.type} devices: use an NVIDIA GPU or the CPU.")
    # Asking torch for its current device would start CUDA.
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    ordinal = current if device.index is None else device.index
    if os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK") == "1" and not torch.cuda.is_initialized():
        # The user means to fork, and a child cannot use a driver that its parent has started.
        error, name = _ask_another_process(ordinal, frozenset(os.environ.items()))[kernel]
        if error:
            raise ValueError(name) if error == "ValueError" else RuntimeError(name)
    else:
        name = _native.backend(kernel, ordinal)
    if not torch.cuda.is_available():
        raise RuntimeError(
            f"Torch {torch.__version__} cannot use this GPU: install a CUDA build that suits the driver."
        )
    return name


@functools.cache
def _ask_another_process(ordinal: int, environment: frozenset[tuple[str, str]]) -> dict[str, list[str]]:
    """For each kernel, the kind of error if any, and its message or the back end."""
    command = sys.executable, "-I", str(Path(__file__).with_name("_probe.py")), _native.__file__, str(ordinal)
    child = subprocess.run(command, env=dict(environment), capture_output=True, text=True, check=False)
    if child.returncode != 0:
        raise RuntimeError(f"The process that asks the driver ended with {child.returncode}: {child.stderr}")
    return json.loads(child.stdout)
