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

from .. import _native

Device = torch.device | str | int | None

_SPECS = {entry.name: entry for entry in _native.specs()}
KERNELS: tuple[str, ...] = tuple(_SPECS)


def spec(name: str) -> _native.KernelSpec:
    """Returns a kernel's entry in the manifest: its `name`, `description`, `ops`, `archs` and `supports`.

    Args:
        name: one of `KERNELS`. Any other name raises `KeyError`, here and in the functions below.

    Example:
        >>> spec("nvfp4_moe").supports((9, 0))
        True
    """
    if name not in _SPECS:
        raise KeyError(f"unknown kernel {name!r}: the kernels are {', '.join(KERNELS)}")
    return _SPECS[name]


def is_built(name: str) -> bool:
    """Returns whether this build holds the kernel `name`, for the CPU at least.

    Example:
        >>> is_built("nvfp4_moe")
        True
    """
    return _native.built_archs(spec(name).name) is not None


def backend(device: Device = None) -> str:
    """Returns the name of the back end that runs on a device, such as "cpu" or "sm90".

    Args:
        device: None is the current GPU, or the CPU where there is none.

    Raises:
        RuntimeError: no back end runs there. The message gives the cause and the cure.

    Example:
        >>> backend("cpu")
        'cpu'
    """
    return _backend(next(filter(is_built, KERNELS)), device)


def unavailable_reason(name: str, device: Device = None) -> str | None:
    """Returns None if the kernel `name` can run on `device`, or else a sentence with the cause and the cure.

    Example:
        >>> unavailable_reason("nvfp4_moe", "meta")
        'There is no back end for meta devices: use an NVIDIA GPU or the CPU.'
    """
    try:
        _backend(spec(name).name, device)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def is_available(name: str, device: Device = None) -> bool:
    """Returns whether the kernel `name` can run on `device`.

    Example:
        >>> is_available("nvfp4_moe", "cpu")
        True
    """
    return unavailable_reason(name, device) is None


def status(device: Device = None) -> dict[str, str]:
    """Returns, for each kernel, "available" or the reason why the kernel cannot run on `device`.

    Example:
        >>> status("cpu")["nvfp4_moe"]
        'available'
    """
    return {name: unavailable_reason(name, device) or "available" for name in KERNELS}


def load(name: str, device: Device = None) -> ModuleType:
    """Returns the module `prime_kernels.<name>`, once the kernel is known to run on `device`.

    Raises:
        RuntimeError: the kernel cannot run there. The message gives the cause and the cure.

    Example:
        >>> load("nvfp4_moe", "cpu").TOKEN_GROUP_ALIGNMENT
        32
    """
    if reason := unavailable_reason(name, device):
        raise RuntimeError(reason)
    return importlib.import_module(f"prime_kernels.{name}")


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
    command = sys.executable, "-I", str(Path(__file__).with_name("probe.py")), _native.__file__, str(ordinal)
    child = subprocess.run(command, env=dict(environment), capture_output=True, text=True, check=False)
    if child.returncode != 0:
        raise RuntimeError(f"The process that asks the driver ended with {child.returncode}: {child.stderr}")
    return json.loads(child.stdout)
