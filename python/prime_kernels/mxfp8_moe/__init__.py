"""The MXFP8 quantizers, grouped GEMM and all-to-all transport of a Mixture-of-Experts layer.

docs/api.md#mxfp8_moe shows how to quantize weights once for many calls.
"""

from .._runtime.checks import unsupported_shape_reason
from ..formats.mxfp8 import MXFP8Tensor
from ..layers.grouped_gemm import TOKEN_GROUP_ALIGNMENT
from ._gemm import grouped_gemm
from ._quantize import dequantize_rows, quantize_rows, quantize_weights
from ._transport import all_to_all_combine, all_to_all_dispatch

__all__ = [
    "TOKEN_GROUP_ALIGNMENT",
    "MXFP8Tensor",
    "all_to_all_combine",
    "all_to_all_dispatch",
    "dequantize_rows",
    "grouped_gemm",
    "quantize_rows",
    "quantize_weights",
    "unsupported_shape_reason",
]
