"""NVFP4 and MXFP8 kernels for Mixture-of-Experts models. Importing registers `torch.ops.prime_rl.*`."""

from pathlib import Path

from . import _native, dense, flash_moe, fp8, moe_experts, mxfp8_moe, nvfp4_moe, optim
from ._activations import ClampedSwiGLU, SoftCappedSwiGLU
from ._checkpoint import load_experts, save_experts
from ._formats.options import FourOverSix
from ._frozen import QuantizedExperts, quantize_experts
from ._layer import grouped_experts, moe
from ._recipe import RECIPES
from ._registry import KERNELS, backend, is_available, is_built, load, spec, status, unavailable_reason
from .dense import QuantizedRows, linear, quantize_weight, rmsnorm_quantize

__version__ = _native.VERSION
# The forward GEMMs of a training step, by `op.name()`, for a policy of selective checkpointing to save.
GEMM_OPS = frozenset(
    f"prime_rl::{name}"
    for name in (
        "_gather_activate",
        "_linear",
        "_multiply",
        "grouped_mxfp8_gemm",
        "grouped_nvfp4_gemm",
        "grouped_nvfp4_weight_only_gemm",
    )
)
__all__ = [
    "GEMM_OPS",
    "KERNELS",
    "RECIPES",
    "ClampedSwiGLU",
    "FourOverSix",
    "QuantizedExperts",
    "QuantizedRows",
    "SoftCappedSwiGLU",
    "backend",
    "dense",
    "flash_moe",
    "fp8",
    "get_include",
    "grouped_experts",
    "is_available",
    "is_built",
    "linear",
    "load",
    "load_experts",
    "moe",
    "moe_experts",
    "mxfp8_moe",
    "nvfp4_moe",
    "optim",
    "quantize_experts",
    "quantize_weight",
    "rmsnorm_quantize",
    "save_experts",
    "spec",
    "status",
    "unavailable_reason",
]


def get_include() -> str:
    """The folder to give nvcc, for headers such as `<prime_kernels/e2m1.cuh>`."""
    return str(Path(__file__).parent / "include")
