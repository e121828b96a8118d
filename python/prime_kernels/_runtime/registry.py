"""Reports which kernels this build holds, and on which devices they can run.

A *kernel* here is one entry of the manifest, kernels.toml: a family of ops with its module, such as
"nvfp4_moe". A *back end* is the implementation of the ops for one kind of device.
"""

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
"""The names of the kernels, which `load`, `is_available` and the registry's other functions accept."""


def spec(name: str) -> _native.KernelSpec:
    """Returns the description of a kernel, which here means a family of ops such as "nvfp4_moe".

    Args:
        name: one of `KERNELS`.

    Returns:
        An object with the kernel's `name`, its `description`, the names of its `ops`, and the GPU
        architectures that it can be built for as `archs`. The method `supports((major, minor))` says whether
        it can be built for that compute capability.

    Raises:
        KeyError: `name` is not in `KERNELS`.

    Example:
        >>> spec("nvfp4_moe").supports((9, 0))
        True
    """
    if name not in _SPECS:
        raise KeyError(f"unknown kernel {name!r}: the kernels are {', '.join(KERNELS)}")
    return _SPECS[name]


def is_built(name: str) -> bool:
    """Returns whether this build includes a kernel, even if only for the CPU.

    Args:
        name: one of `KERNELS`. Any other name raises `KeyError`.

    Example:
        >>> is_built("nvfp4_moe")
        True
    """
    return _native.built_archs(spec(name).name) is not None


def backend(device: Device = None) -> str:
    """Returns the name of the back end, the implementation of the kernels, that runs on a device.

    Args:
        device: a `torch.device`, its name, or a GPU's index. None means the current GPU, or the CPU if there
            is no GPU.

    Returns:
        "cpu", "sm90" on Hopper, or "sm80", the portable back end for any GPU from Ampere on. Blackwell has
        "sm100", "sm110" and "sm120", which have run in an interpreter but not on the chip.

    Raises:
        RuntimeError: no back end can run on the device. The message gives the cause and the remedy.
        ValueError: the variable `PRIME_KERNELS_BACKEND` names a back end that this GPU or build lacks.

    Example:
        >>> backend("cpu")
        'cpu'
    """
    return _backend(next(filter(is_built, KERNELS)), device)


def unavailable_reason(name: str, device: Device = None) -> str | None:
    """Says why a kernel cannot run on a device.

    Args:
        name: one of `KERNELS`. Any other name raises `KeyError`.
        device: the device, as `backend` takes it.

    Returns:
        None if the kernel can run, or else a sentence with the cause and the remedy.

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
    """Returns whether a kernel can run on a device. If it cannot, `unavailable_reason` says why.

    Args:
        name: one of `KERNELS`. Any other name raises `KeyError`.
        device: the device, as `backend` takes it.

    Example:
        >>> is_available("nvfp4_moe", "cpu")
        True
    """
    return unavailable_reason(name, device) is None


def status(device: Device = None) -> dict[str, str]:
    """Reports which of the kernels can run on a device.

    Args:
        device: the device, as `backend` takes it.

    Returns:
        A dict that maps each name in `KERNELS` to "available", or to the reason why that kernel cannot run.

    Example:
        >>> status("cpu")["nvfp4_moe"]
        'available'
    """
    return {name: unavailable_reason(name, device) or "available" for name in KERNELS}


def load(name: str, device: Device = None) -> ModuleType:
    """Checks that a kernel can run on a device, and returns its module, `prime_kernels.<name>`.

    Args:
        name: one of `KERNELS`.
        device: the device, as `backend` takes it.

    Raises:
        KeyError: `name` is not in `KERNELS`.
        RuntimeError: the kernel cannot run on the device. The message gives the cause and the remedy.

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
        # Users set this variable when they intend to fork, and a forked child cannot use CUDA if its parent
        # has started the driver. So a separate process queries the driver for us.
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
    """Runs probe.py. For each kernel, returns `["", back end]` or `[exception's class name, message]`."""
    command = sys.executable, "-I", str(Path(__file__).with_name("probe.py")), _native.__file__, str(ordinal)
    child = subprocess.run(command, env=dict(environment), capture_output=True, text=True, check=False)
    if child.returncode != 0:
        raise RuntimeError(
            f"The child process that queries the CUDA driver exited with status {child.returncode}: "
            f"{child.stderr}"
        )
    return json.loads(child.stdout)
