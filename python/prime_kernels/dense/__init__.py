"""A linear layer in NVFP4 or MXFP8, and the RMSNorm that quantizes its input."""

from ._linear import linear, quantize_weight
from ._norm import rmsnorm_quantize
from ._rows import QuantizedRows

__all__ = ["QuantizedRows", "linear", "quantize_weight", "rmsnorm_quantize"]
