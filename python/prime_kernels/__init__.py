"""NVFP4 kernels for Mixture-of-Experts models. Importing this registers `torch.ops.prime_rl.*`."""

from . import _native, nvfp4_moe
from ._registry import KERNELS, backend, is_available, is_built, load, spec, status, unavailable_reason

__version__ = _native.VERSION
__all__ = [
    "KERNELS",
    "backend",
    "is_available",
    "is_built",
    "load",
    "nvfp4_moe",
    "spec",
    "status",
    "unavailable_reason",
]
