"""The NVFP4 quantizers and grouped GEMM of a Mixture-of-Experts layer.

docs/api.md#nvfp4_moe compares the backward modes, and shows how to quantize weights once for many calls.
"""

from .._runtime.checks import unsupported_shape_reason
from ..formats.nvfp4 import NVFP4Tensor
from ..layers.grouped_gemm import TOKEN_GROUP_ALIGNMENT
from ._quantize import quantize_activations, quantize_weights
from .grouped_gemm import QuantizedExpertWeight, grouped_gemm, quantize_expert_weight

__all__ = [
    "TOKEN_GROUP_ALIGNMENT",
    "NVFP4Tensor",
    "QuantizedExpertWeight",
    "grouped_gemm",
    "quantize_activations",
    "quantize_expert_weight",
    "quantize_weights",
    "unsupported_shape_reason",
]
