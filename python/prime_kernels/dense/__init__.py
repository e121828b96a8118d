"""A linear layer in NVFP4 or MXFP8, and the RMSNorm that quantizes its input."""

from ..layers.dense import linear, quantize_weight
from ..layers.norm import rmsnorm_quantize
from ..layers.rows import QuantizedRows

__all__ = ["QuantizedRows", "linear", "quantize_weight", "rmsnorm_quantize"]
