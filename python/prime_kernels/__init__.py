"""NVFP4, MXFP8 and block FP8 kernels for Mixture-of-Experts models.

Importing the package registers the ops in `torch.ops.prime_rl`, and starts no CUDA context.
"""

from pathlib import Path

from . import _native, checkpoint, dense, flash_moe, formats, fp8, moe_experts, mxfp8_moe, nvfp4_moe, optim
from ._runtime.checks import unsupported_shape_reason
from ._runtime.registry import (
    KERNELS,
    backend,
    is_available,
    is_built,
    load,
    spec,
    status,
    unavailable_reason,
)
from .activations import ClampedSwiGLU, SoftCappedSwiGLU
from .checkpoint import load_experts, save_experts
from .dense import QuantizedRows, linear, quantize_weight, rmsnorm_quantize
from .formats.frozen import QuantizedExperts, quantize_experts
from .fsdp import quantize_shards
from .layers.experts import grouped_experts, moe
from .layers.flops import register_formulas as _register_formulas
from .layout import ExpertLayout, identify_activation
from .module import Experts
from .recipe import RECIPES, FourOverSix, ModelRecipe, Recipe, model_recipe

_register_formulas()

__version__ = _native.VERSION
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
"""The names, as `op.name()` gives them, of the ops that run the forward GEMMs of a training step. A policy
for selective activation checkpointing can save the results of these ops instead of recomputing them."""
__all__ = [
    "GEMM_OPS",
    "KERNELS",
    "RECIPES",
    "ClampedSwiGLU",
    "ExpertLayout",
    "Experts",
    "FourOverSix",
    "ModelRecipe",
    "QuantizedExperts",
    "QuantizedRows",
    "Recipe",
    "SoftCappedSwiGLU",
    "backend",
    "checkpoint",
    "dense",
    "flash_moe",
    "formats",
    "fp8",
    "get_include",
    "grouped_experts",
    "identify_activation",
    "is_available",
    "is_built",
    "linear",
    "load",
    "load_experts",
    "model_recipe",
    "moe",
    "moe_experts",
    "mxfp8_moe",
    "nvfp4_moe",
    "optim",
    "quantize_experts",
    "quantize_shards",
    "quantize_weight",
    "rmsnorm_quantize",
    "save_experts",
    "spec",
    "status",
    "unavailable_reason",
    "unsupported_shape_reason",
]


def get_include() -> str:
    """Returns the folder of the package's CUDA headers, for use in kernels of your own.

    Pass the folder to nvcc with `-I`, and include a header as `<prime_kernels/e2m1.cuh>`.

    Example:
        >>> get_include().endswith("include")
        True
    """
    return str(Path(__file__).parent / "include")
