"""NVFP4 and MXFP8 kernels for Mixture-of-Experts models. Importing registers `torch.ops.prime_rl.*`."""

from . import _native, flash_moe, mxfp8_moe, nvfp4_moe
from ._checkpoint import load_experts, save_experts
from ._layer import QuantizedExperts, moe, quantize_experts
from ._registry import KERNELS, backend, is_available, is_built, load, spec, status, unavailable_reason

__version__ = _native.VERSION
__all__ = [
    "KERNELS",
    "QuantizedExperts",
    "backend",
    "flash_moe",
    "is_available",
    "is_built",
    "load",
    "load_experts",
    "moe",
    "mxfp8_moe",
    "nvfp4_moe",
    "quantize_experts",
    "save_experts",
    "spec",
    "status",
    "unavailable_reason",
]
