"""NVFP4 and MXFP8 kernels for Mixture-of-Experts models. Importing registers `torch.ops.prime_rl.*`."""

from . import _native, mxfp8_moe, nvfp4_moe
from ._registry import KERNELS, backend, is_available, is_built, load, spec, status, unavailable_reason

__version__ = _native.VERSION
__all__ = [
    "KERNELS",
    "backend",
    "is_available",
    "is_built",
    "load",
    "mxfp8_moe",
    "nvfp4_moe",
    "spec",
    "status",
    "unavailable_reason",
]
